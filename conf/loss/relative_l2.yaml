# The relative L2 error of a field, |prediction - target| / |target|: the usual loss of neural operators.
defaults:
  - /options/runner.domains.pde.RelativeL2@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.pde.RelativeL2

# Common keys, at their defaults:
gradient_weight: 0.0  # Weight of the same error in the derivatives along each grid axis.
equal_channels: true  # Standardises a field of several channels first, so that all channels count equally.
