# Linear decay of the learning rate, after an optional warm-up.
defaults:
  - /options/runner.optim.Linear@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.optim.Linear

# Common keys, at their defaults:
start_lr: 1e-3  # Peak learning rate, reached after the warm-up. Most experiments set their own.
warmup_ratio: 0.0  # Fraction of the run spent warming up. warmup_steps gives a fixed length instead.
stop_lr_ratio: 0.01  # Final learning rate divided by start_lr. stop_lr gives an absolute value instead.
