# The loss on any property of a whole frame, such as a band gap: DeePMD-kit's `property`.
defaults:
  - /options/runner.domains.atomistic.PropertyLoss@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.atomistic.PropertyLoss

# Common keys, at their defaults:
loss_func: smooth_mae  # The penalty on the error, which is measured in standard deviations of the labels.
beta: 1.0  # The error at which smooth_mae turns from quadratic to linear.
