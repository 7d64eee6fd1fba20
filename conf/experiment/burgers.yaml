# @package _global_
# An FNO that steps generated solutions of Burgers' equation: under a minute on one core.
defaults:
  - /sizes: burgers
  - _self_
  - override /model: fno
  - override /loss: relative_l2
  - override /data: burgers
  - override /optimizer: hybrid_muon
  - override /schedule: cosine

schedule:
  start_lr: 1e-2
  warmup_ratio: 0.03
  stop_lr_ratio: 1e-4
training:
  steps: 3000
  batch_size: 32
validation:
  every_steps: 1000
