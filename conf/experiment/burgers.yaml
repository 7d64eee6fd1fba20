# @package _global_
# An FNO that steps generated solutions of Burgers' equation: under a minute on one core.
defaults:
  - /sizes: burgers
  - _self_
  - override /model: fno
  - override /loss: relative_l2
  - override /data: burgers
  - override /optimizer: hybrid_muon
  - override /schedule: one_cycle

schedule:
  start_lr: "${by_optimizer:{default: 2e-2, HybridMuon: 2e-2}}"
training:
  steps: 3000
  batch_size: 32
validation:
  every_steps: 1000
