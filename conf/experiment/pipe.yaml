# @package _global_
# The Pipe benchmark of the Transolver paper, with the paper's model sizes and split. Use a GPU.
# Set data.train to the folder that holds Pipe_X.npy, Pipe_Y.npy and Pipe_Q.npy.
defaults:
  - override /model: transolver_paper
  - override /loss: relative_l2
  - override /data: fields
  - override /optimizer: adamw
  - override /schedule: one_cycle

data:
  position_key: [Pipe_X, Pipe_Y]
  target_key: Pipe_Q:0
  input_key: []
  axes: ncxy  # Samples, channels, and the two grid axes.
  num_train: 1000
  num_val: 200
  held_out: next  # The validation samples directly follow the training samples.
schedule:
  start_lr: 1e-3
training:
  epochs: 500
  batch_size: 4
