# @package _global_
# Trains the small image-and-text transformer of captions.py on generated data.
defaults:
  - override /model: null
  - override /loss: null
  - override /data: null

model: {_target_: captions.Captioner, width: 16, experts: 4}
loss: {_target_: captions.token_loss, _partial_: true}
data:
  _target_: runner.data.Datasets
  train: {_target_: captions.Captions, count: 200, seed: 0}
  val: {_target_: captions.Captions, count: 30, seed: 1}
  collate: {_target_: captions.collate, _partial_: true}
  auxiliary_losses: {balance: 0.01, look_ahead: 0.1}
schedule:
  start_lr: 2e-2
training:
  tokens: 4000
  clock: tokens
  batch_tokens: 40
  weighting: token
  balance: true
  freeze: [encoder]
  parameter_groups:
    - {match: bias, weight_decay: 0}
