# Transolver (see transolver.yaml) as in PhysicsNeMo's Darcy example.
defaults:
  - /options/runner.domains.pde.Transolver@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.pde.Transolver

# Common keys, at their defaults:
n_layers: 4  # Number of Transformer blocks.
mlp_ratio: 4  # Width of the MLPs divided by n_hidden.
plus: false  # true gives Transolver++.

# Keys that this preset changes:
n_hidden: 128  # Hidden width.
n_head: 4  # Number of attention heads. It must divide n_hidden.
slice_num: 64  # Number of slices (learnt groups of points) in each head.
init_std: 0.02  # Standard deviation of the initial linear weights.
