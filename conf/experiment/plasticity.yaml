# @package _global_
# The Plasticity benchmark of the Transolver paper, with the paper's model sizes and split. Use a GPU.
# Set data.train to the path of plas_N987_T20.mat.
defaults:
  - override /model: transolver_paper
  - override /loss: relative_l2
  - override /data: fields
  - override /optimizer: adamw
  - override /schedule: one_cycle

data:
  input_key: input
  target_key: output
  axes: {input: nx, output: nxytc}
  num_train: 900
  num_val: 80
schedule:
  start_lr: 1e-3
training:
  epochs: 500
  batch_size: 8
