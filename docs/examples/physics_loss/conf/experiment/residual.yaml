# @package _global_
# Trains an FNO on generated Darcy flow, with the equation's residual as its only loss.
defaults:
  - override /model: fno
  - override /loss: null
  - override /data: darcy
  - override /optimizer: hybrid_muon
  - override /schedule: one_cycle

loss:
  _target_: residual.darcy_residual
  _partial_: true
schedule:
  start_lr: 2e-2
training:
  steps: 1500
  batch_size: 8
