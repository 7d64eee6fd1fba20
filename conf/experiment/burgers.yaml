# @package _global_
# Trains an FNO to predict the next frame of generated solutions of Burgers' equation.
# It takes less than a minute on one core.
defaults:
  - /sizes: burgers  # Model sizes come from conf/sizes/burgers/.
  - _self_
  - override /model: fno
  - override /loss: relative_l2
  - override /data: burgers
  - override /optimizer: hybrid_muon
  - override /schedule: cosine

schedule:
  start_lr: "${by_optimizer:{default: 1e-2, Adam: 2e-2, AdamW: 2e-2, HybridMuon: 5e-3}}"
  warmup_ratio: 0.03
  stop_lr_ratio: 1e-4
training:
  steps: 3000
  batch_size: 32
validation:
  every_steps: 1000
