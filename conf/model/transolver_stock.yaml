defaults:
  - /options/runner.domains.pde.Transolver@_here_
  - _self_

# The model of PhysicsNeMo's Darcy example.
n_layers: 4
n_hidden: 128
n_head: 4
slice_num: 64
mlp_ratio: 4
init_std: 0.02
