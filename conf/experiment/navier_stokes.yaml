# @package _global_
# The Navier-Stokes benchmark of the Transolver paper, with the paper's model sizes and split. Use a GPU.
# Set data.train to the path of NavierStokes_V1e-5_N1200_T20.mat.
defaults:
  - override /model: transolver_paper
  - override /loss: relative_l2
  - override /data: trajectories
  - override /optimizer: adamw
  - override /schedule: one_cycle

data:
  target_key: u
  axes: nxyt  # Samples, the two grid axes, and time.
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
