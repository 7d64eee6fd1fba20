# @package _global_
# The tiny ESFM on a simulated atmosphere: about a minute on two cores.
defaults:
  - override /model: esfm_tiny
  - override /loss: forecast
  - override /data: atmosphere
  - override /optimizer: adamw
  - override /schedule: cosine

schedule:
  start_lr: "${by_optimizer:{default: 2e-3}}"
  warmup_ratio: 0.05
training:
  steps: 600
  batch_size: 4
  max_grad_norm: "${by_optimizer:{default: 1.0, LKF: null}}"
