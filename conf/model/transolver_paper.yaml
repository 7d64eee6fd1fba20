# Transolver (see transolver.yaml) with the sizes of its paper: Wu et al., ICML 2024.
defaults:
  - /options/runner.domains.pde.Transolver@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.pde.Transolver

# Common keys, at their defaults:
n_head: 8  # Number of attention heads. It must divide n_hidden.
plus: false  # true gives Transolver++.

# Keys that this preset changes:
n_layers: 8  # Number of Transformer blocks.
n_hidden: 128  # Hidden width.
slice_num: 64  # Number of slices (learnt groups of points) in each head.
mlp_ratio: 1  # Width of the MLPs divided by n_hidden.
