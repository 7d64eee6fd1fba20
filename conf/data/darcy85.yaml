# Generated Darcy flow (see darcy.yaml) at 85 x 85 points, the resolution of the usual benchmark.
defaults:
  - /options/runner.domains.pde.Darcy@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.pde.Darcy

# Common keys, at their defaults:
seed: 0  # Selects the samples, independently of the run's seed.

# Keys that this preset changes:
resolution: 85  # Grid points along each side of the unit square.
num_train: 1024  # Number of training samples.
num_val: 200  # Number of validation samples.
