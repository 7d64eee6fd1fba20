# @package _global_
defaults:
  - override /model: classifier
  - override /loss: cross_entropy
  - override /data: spirals

schedule:
  start_lr: 2e-2
training:
  epochs: 6
  batch_size: 32
