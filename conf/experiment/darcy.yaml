# @package _global_
# The default experiment: trains a small Transolver on generated 16 x 16 Darcy flow.
# It takes about a minute on two cores.
defaults:
  - override /model: transolver
  - override /loss: relative_l2
  - override /data: darcy
  - override /optimizer: adamw
  - override /schedule: one_cycle

schedule:
  start_lr: "${by_optimizer:{default: 5e-3, HybridMuon: 1e-2}}"
training:
  epochs: 6
  batch_size: 4
  max_grad_norm: "${by_optimizer:{default: 1.0, LKF: null}}"
