# The one-cycle policy, as torch's OneCycleLR: the learning rate rises to a peak, then has a cosine decay.
defaults:
  - /options/runner.optim.OneCycle@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.optim.OneCycle

# Common keys, at their defaults:
start_lr: 1e-3  # Peak learning rate, reached after the warm-up. Most experiments set their own.
warmup_ratio: 0.3  # Fraction of the run spent warming up. warmup_steps gives a fixed length instead.
stop_lr_ratio: 4e-6  # Final learning rate divided by start_lr. stop_lr gives an absolute value instead.
cycle_momentum: true  # Lowers Adam's beta1 while the learning rate is high.
