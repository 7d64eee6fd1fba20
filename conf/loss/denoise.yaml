# Denoising, for pre-training without labels: atoms are displaced at random, and the model predicts the way
# back.
defaults:
  - /options/runner.domains.atomistic.DenoiseLoss@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.atomistic.DenoiseLoss

# Common keys, at their defaults:
noise_std: 0.1  # Standard deviation of the displacement along each axis, in angstrom.
corrupt_ratio: 0.5  # Probability that an atom is displaced.
