# @package _global_
# The recipe for your own fields on a grid: about a minute for 16 x 16 on one core. Give data.train.
defaults:
  - /sizes: fields
  - _self_
  - override /model: fno
  - override /loss: relative_l2
  - override /data: fields
  - override /optimizer: hybrid_muon
  - override /schedule: one_cycle

schedule:
  start_lr: "${by_optimizer:{default: 1e-2, HybridMuon: 3e-2}}"
training:
  steps: 1500
  batch_size: 8
validation:
  every_steps: 500
