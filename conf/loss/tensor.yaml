# The loss on dipoles or polarisabilities: DeePMD-kit's `tensor`.
defaults:
  - /options/runner.domains.atomistic.TensorLoss@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.atomistic.TensorLoss

# Common keys, at their defaults:
pref: 1.0  # Weight of the error in the tensor of a whole frame.
pref_atomic: 1.0  # Weight of the error in the tensor of each atom.
