# The mean squared error of a field, in units of each channel's standard deviation. It has no keys.
defaults:
  - /options/runner.domains.pde.MSE@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.pde.MSE
