# @package _global_
defaults:
  - override /model: null
  - override /loss: null
  - override /data: null

model: {_target_: birds.Classifier, mean: [81.0, 25.0], std: [5.0, 4.0], num_classes: 2}
loss: {_target_: torch.nn.CrossEntropyLoss}
data:
  _target_: runner.data.Datasets
  train:
    _target_: birds.read_table
    path: train.csv
    inputs: [wing_mm, mass_g]
    label: kind
    classes: [finch, sparrow]
  val:
    _target_: birds.read_table
    path: val.csv
    inputs: ${data.train.inputs}
    label: ${data.train.label}
    classes: ${data.train.classes}
metrics:
  accuracy: {_target_: birds.accuracy, _partial_: true}
best: {score: accuracy, mode: max}
training: {epochs: 5, batch_size: 32}
schedule: {start_lr: 2e-2}
