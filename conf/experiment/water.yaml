# @package _global_
# DeePMD-kit's stock water example. Give data.train and data.val.
defaults:
  - override /model: se_a
  - override /loss: ener
  - override /data: atoms
  - override /optimizer: adam
  - override /schedule: exp

# Only keys that every atomistic model has.
model:
  type_map: [O, H]
  sel: [46, 92]
  neuron: [25, 50, 100]
  axis_neuron: 16
  type_one_side: true
  fitting:
    neuron: [240, 240, 240]
training:
  steps: 100000
  batch_size: 1
validation:
  every_steps: 1000
