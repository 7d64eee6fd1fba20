# @package _global_
# Trains an FNO on your own fields on a grid. Set data.train.
# On a 16 x 16 grid, it takes about a minute on one core.
defaults:
  - /sizes: fields  # Model sizes come from conf/sizes/fields/.
  - _self_
  - override /model: fno
  - override /loss: relative_l2
  - override /data: fields
  - override /optimizer: hybrid_muon
  - override /schedule: one_cycle

schedule:
  start_lr: "${by_optimizer:{default: 5e-3, HybridMuon: ${by_model:{default: 3e-2, Transolver: 1.5e-2}}}}"
training:
  steps: 1500
  batch_size: 8
validation:
  every_steps: 500
