# @package _global_
# Multi-task training on Darcy flow at two resolutions, with a shared trunk and one head for each task.
# It takes about a minute on two cores.
defaults:
  - /data@tasks.coarse.data: darcy
  - /data@tasks.fine.data: darcy
  - _self_
  - override /model: transolver
  - override /loss: relative_l2
  - override /data: null
  - override /optimizer: adamw
  - override /schedule: one_cycle

tasks:
  coarse:
    data: {resolution: 12, num_train: 800}
    probability: 0.7
  fine:
    data: {resolution: 20, num_train: 200, seed: 1}
    probability: 0.3
shared: [network.lift, network.blocks]
schedule:
  start_lr: 5e-3  # It suits all four gradient optimizers.
training:
  steps: 1200
  batch_size: 4
  max_grad_norm: "${by_optimizer:{default: 1.0, LKF: null}}"
