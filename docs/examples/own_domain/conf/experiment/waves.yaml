# @package _global_
defaults:
  - /options/waves.Waves@data
  - _self_
  - override /model: null
  - override /loss: null
  - override /data: null

model:
  _target_: torch.nn.Conv1d
  in_channels: 1
  out_channels: 1
  kernel_size: 5
  padding: 2
  padding_mode: circular
schedule:
  start_lr: 5e-2
training:
  steps: 400
  batch_size: 8
validation:
  every_steps: 200
logging:
  every_steps: 200
