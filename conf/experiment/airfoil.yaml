# @package _global_
# A benchmark of the Transolver paper, with its sizes and its split. It wants a GPU.
# data.train is the folder of NACA_Cylinder_X.npy, _Y.npy and _Q.npy.
defaults:
  - override /model: transolver_paper
  - override /loss: relative_l2
  - override /data: fields
  - override /optimizer: adamw
  - override /schedule: one_cycle

data:
  position_key: [NACA_Cylinder_X, NACA_Cylinder_Y]
  target_key: NACA_Cylinder_Q:4
  input_key: []
  axes: ncxy
  num_train: 1000
  num_val: 200
  held_out: next
schedule:
  start_lr: 1e-3
training:
  epochs: 500
  batch_size: 4
