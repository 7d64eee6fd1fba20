# @package _global_
# A benchmark of the Transolver paper, with its sizes and its split. It wants a GPU.
# data.train is NavierStokes_V1e-5_N1200_T20.mat.
defaults:
  - override /model: transolver_paper
  - override /loss: relative_l2
  - override /data: trajectories
  - override /optimizer: adamw
  - override /schedule: one_cycle

data:
  target_key: u
  axes: nxyt
  history: 10
  num_train: 1000
  num_val: 200
model:
  n_hidden: 256
  slice_num: 32
schedule:
  start_lr: 1e-3
training:
  epochs: 500
  batch_size: 2
