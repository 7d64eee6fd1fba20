defaults:
  - /options/runner.domains.pde.Transolver@_here_
  - _self_

# Small enough for a CPU.
n_layers: 3
n_hidden: 32
n_head: 4
slice_num: 8
mlp_ratio: 2
