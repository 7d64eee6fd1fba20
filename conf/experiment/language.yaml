# @package _global_
# Fine-tunes a language or vision-language model. Set model.name and data.train.
defaults:
  - override /model: causal_lm
  - override /loss: null
  - override /data: texts
  - override /optimizer: adamw
  - override /schedule: cosine

schedule:
  start_lr: 5e-5
  warmup_ratio: 0.03
training:
  batch_size: 8
  micro_batch_tokens: 2048  # Limits memory, since one image may be a thousand tokens. null sets no limit.
  weighting: label
  balance: true
  max_grad_norm: 1.0
logging:
  every_steps: 10
