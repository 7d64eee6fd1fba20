# @package _global_
defaults:
  - override /model: message_passing
  - override /loss: ener
  - override /data: emt
  - override /optimizer: adam
  - override /schedule: exp

schedule:
  start_lr: 1e-2
  stop_lr: 1e-4
training:
  steps: 600
validation:
  every_steps: 200
