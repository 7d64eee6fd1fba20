# A constant learning rate, after an optional warm-up.
defaults:
  - /options/runner.optim.Constant@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.optim.Constant

# Common keys, at their defaults:
start_lr: 1e-3  # The learning rate. Most experiments set their own.
warmup_ratio: 0.0  # Fraction of the run spent warming up. warmup_steps gives a fixed length instead.
