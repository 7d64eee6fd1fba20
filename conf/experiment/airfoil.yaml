# @package _global_
# The Airfoil benchmark of the Transolver paper, with the paper's model sizes and split. Use a GPU.
# Set data.train to the folder that holds NACA_Cylinder_X.npy, NACA_Cylinder_Y.npy and NACA_Cylinder_Q.npy.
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
  axes: ncxy  # Samples, channels, and the two grid axes.
  num_train: 1000
  num_val: 200
  held_out: next  # The validation samples directly follow the training samples.
schedule:
  start_lr: 1e-3
training:
  epochs: 500
  batch_size: 4
