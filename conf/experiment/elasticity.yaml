# @package _global_
# The Elasticity benchmark of the Transolver paper, with the paper's model sizes and split. Use a GPU.
# Set data.train to the folder that holds Random_UnitCell_XY_10.npy and Random_UnitCell_sigma_10.npy.
defaults:
  - override /model: transolver_paper
  - override /loss: relative_l2
  - override /data: fields
  - override /optimizer: adamw
  - override /schedule: one_cycle

data:
  position_key: Random_UnitCell_XY_10
  target_key: Random_UnitCell_sigma_10
  input_key: []
  axes: {Random_UnitCell_XY_10: pcn, Random_UnitCell_sigma_10: pn}
  num_train: 1000
  num_val: 200
schedule:
  start_lr: 1e-3
training:
  epochs: 500
  batch_size: 1
