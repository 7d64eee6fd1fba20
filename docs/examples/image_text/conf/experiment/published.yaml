# @package _global_
# Trains a projection from a frozen DINOv2 to a frozen distilgpt2. Both models are downloaded.
defaults:
  - override /model: null
  - override /loss: null
  - override /data: null

model: {_target_: published.Captioner, encoder: facebook/dinov2-small, decoder: distilbert/distilgpt2}
data:
  _target_: runner.data.Datasets
  train: {_target_: published.Squares, count: 400, seed: 0, tokenizer: "${model.decoder}"}
  val: {_target_: published.Squares, count: 16, seed: 1, tokenizer: "${model.decoder}"}
  collate: {_target_: published.collate, _partial_: true}
  # The image is the first token, so the model predicts every token of the caption, including its first.
  label_shift: 0
schedule:
  start_lr: 3e-3
training:
  steps: 50
  batch_size: 8
  freeze: [encoder, decoder]
