# @package _global_
# Run it with `python -m runner experiment=NAME`. Any key can be changed there, such as `model.width=128`.
defaults:
  # This file spells out these three parts, so no built-in option is merged into them.
  - override /model: null
  - override /loss: null
  - override /data: null
  - override /optimizer: adamw
  - override /schedule: cosine

model:
  _target_: model.Classifier
  width: 64
  depth: 2
  num_classes: 3

loss:
  _target_: torch.nn.CrossEntropyLoss

data:
  _target_: runner.data.Datasets
  train: {_target_: dataset.Spirals, count: 1024, num_classes: "${model.num_classes}", seed: 0}
  val: {_target_: dataset.Spirals, count: 512, num_classes: "${model.num_classes}", seed: 1}

metrics:
  accuracy: {_target_: metrics.Accuracy}

# The objective, by which `compare` and sweeps rank the runs.
best:
  score: accuracy

schedule:
  start_lr: 1e-2

training:
  epochs: 12
  batch_size: 64

logging:
  every_steps: 16
