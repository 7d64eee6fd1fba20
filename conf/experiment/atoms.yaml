# @package _global_
# Trains an interatomic potential on your own frames. Set data.train and data.val.
# It takes about two minutes on one core.
defaults:
  - /sizes: atoms  # Model sizes come from conf/sizes/atoms/.
  - _self_
  - override /model: moments
  - override /loss: ener
  - override /data: atoms
  - override /optimizer: hybrid_muon
  - override /schedule: wsd

model:
  rcut: "${by_model:{default: 4.5, SevenNet: 5.0}}"
schedule:
  # Fine-tuning starts lower, since a high rate makes a model forget what it has learnt.
  start_lr: "${if_pretrained:${by_model:{default: 1e-3, Moments: 3e-4}},${by_optimizer:{default: 1e-2, HybridMuon: 2e-2}}}"
  stop_lr_ratio: 1e-3
  warmup_ratio: 0.03
  decay_phase_ratio: 0.6
  decay_type: linear
training:
  steps: "${by_model:{default: ${by_optimizer:{default: 3600, LKF: 1000}}, SevenNet: 200}}"
  batch_tokens: "${by_model:{default: 200, SevenNet: 64}}"  # Atoms in a batch.
validation:
  every_steps: 1000
  max_samples: 64
