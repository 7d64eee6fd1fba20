# @package _global_
# Trains the tiny ESFM weather model on a simulated atmosphere. It takes about a minute on two cores.
defaults:
  - override /model: esfm_tiny
  - override /loss: forecast
  - override /data: atmosphere
  - override /optimizer: adamw
  - override /schedule: cosine

schedule:
  start_lr: 2e-3
  warmup_ratio: 0.05
training:
  # The Kalman filter gets fewer steps, because each of its steps takes several passes.
  steps: "${by_optimizer:{default: 600, LKF: 100}}"
  batch_size: 4
  max_grad_norm: "${by_optimizer:{default: 1.0, LKF: null}}"
