# @package _global_
defaults:
  - override /model: convolution
  - override /loss: forecast
  - override /data: atmosphere
  - override /optimizer: adam
  - override /schedule: cosine

schedule:
  start_lr: 1e-2
training:
  steps: 600
