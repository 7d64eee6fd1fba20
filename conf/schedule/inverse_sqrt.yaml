# A warm-up, after which the learning rate decays with the inverse square root of the step.
defaults:
  - /options/runner.optim.InverseSqrt@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.optim.InverseSqrt

# Common keys, at their defaults:
start_lr: 1e-3  # Peak learning rate, reached after the warm-up. Most experiments set their own.
warmup_ratio: 0.05  # Fraction of the run spent warming up. warmup_steps gives a fixed length instead.
stop_lr_ratio: 0.01  # Lowest learning rate divided by start_lr. stop_lr gives an absolute value instead.
