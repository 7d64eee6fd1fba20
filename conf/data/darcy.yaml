# Darcy flow through random porous media, generated on demand. The input is the permeability, and the target
# is the pressure.
defaults:
  - /options/runner.domains.pde.Darcy@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.pde.Darcy

# Common keys, at their defaults:
resolution: 16  # Grid points along each side of the unit square.
num_train: 1000  # Number of training samples.
num_val: 128  # Number of validation samples.
seed: 0  # Selects the samples, independently of the run's seed.
