# @package _global_
# Trains a small interatomic potential on generated Cu-Au alloys, labelled with ASE's EMT.
# It takes less than a minute on one core.
defaults:
  - /sizes: potential  # Model sizes come from conf/sizes/potential/.
  - _self_
  - override /model: se_a
  - override /loss: ener
  - override /data: emt
  - override /optimizer: hybrid_muon
  - override /schedule: wsd

model:
  rcut: "${by_model:{default: 4.5, SevenNet: 5.0}}"
schedule:
  # Fine-tuning starts at 1e-3, since a higher rate makes a model forget what it has learnt.
  start_lr: "${if_pretrained:1e-3,${by_optimizer:{default: 2e-2, HybridMuon: 4e-2}}}"
  stop_lr_ratio: 1e-3
  warmup_ratio: 0.03
  decay_phase_ratio: 0.6
  decay_type: linear
training:
  epochs: "${by_optimizer:{default: 40, LKF: 12}}"
  batch_size: 4
validation:
  every_steps: 100
