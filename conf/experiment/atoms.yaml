# @package _global_
# Trains an interatomic potential on your own frames. Set data.train and data.val.
# It takes two or three minutes on one core.
defaults:
  - /sizes: atoms  # Model sizes come from conf/sizes/atoms/.
  - _self_
  - override /model: moments
  - override /loss: ener
  - override /data: atoms
  - override /optimizer: hybrid_muon
  - override /schedule: wsd

model:
  rcut: 4.5
schedule:
  start_lr: "${by_optimizer:{default: 1e-2, HybridMuon: 2e-2}}"
  stop_lr_ratio: 1e-3
  warmup_ratio: 0.03
  decay_phase_ratio: 0.6
  decay_type: linear
training:
  steps: "${by_optimizer:{default: 3600, LKF: 1000}}"
  batch_tokens: 200  # Atoms in a batch.
validation:
  every_steps: 1000
  max_samples: 64
