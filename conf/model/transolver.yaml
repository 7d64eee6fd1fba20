# Transolver, a Transformer for PDEs on grids and meshes, in a size that trains on a CPU. The numbers of
# input and output channels come from the data.
defaults:
  - /options/runner.domains.pde.Transolver@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.pde.Transolver

# Common keys, at their defaults:
plus: false  # true gives Transolver++.

# Keys that this preset changes:
n_layers: 3  # Number of Transformer blocks.
n_hidden: 32  # Hidden width.
n_head: 4  # Number of attention heads. It must divide n_hidden.
slice_num: 8  # Number of slices (learnt groups of points) in each head.
mlp_ratio: 2  # Width of the MLPs divided by n_hidden.
