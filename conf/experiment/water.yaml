# @package _global_
# DeePMD-kit's stock water example, also for model=dpa3. Give data.train and data.val.
defaults:
  - /sizes: water
  - _self_
  - override /model: se_a
  - override /loss: ener
  - override /data: atoms
  - override /optimizer: adam
  - override /schedule: exp

model:
  type_map: [O, H]
training:
  steps: 100000
  batch_size: 1
validation:
  every_steps: 1000
