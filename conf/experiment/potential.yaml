# @package _global_
# A small potential for Cu-Au alloys that ASE's EMT labels: about a minute on two cores.
defaults:
  - override /model: se_a
  - override /loss: ener
  - override /data: emt
  - override /optimizer: adam
  - override /schedule: exp

# Only keys that every atomistic model has.
model:
  rcut: 4.5
  neuron: [8, 16, 32]
  type_one_side: true
  fitting:
    neuron: [32, 32]
schedule:
  start_lr: 2e-2
training:
  epochs: 24
  batch_size: 4
validation:
  every_steps: 100
