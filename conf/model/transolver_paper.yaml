defaults:
  - /options/runner.domains.pde.Transolver@_here_
  - _self_

# The sizes of Wu et al., ICML 2024.
n_layers: 8
n_hidden: 128
n_head: 8
slice_num: 64
mlp_ratio: 1
