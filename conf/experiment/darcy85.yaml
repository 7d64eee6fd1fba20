# @package _global_
# Trains the Transolver of PhysicsNeMo's Darcy example on generated 85 x 85 Darcy flow. Use a GPU.
defaults:
  - override /model: transolver_stock
  - override /loss: relative_l2
  - override /data: darcy85
  - override /optimizer: adamw
  - override /schedule: one_cycle

schedule:
  start_lr: 1e-3
training:
  epochs: 1000
  batch_size: 8
