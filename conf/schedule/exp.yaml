# Stepwise exponential decay of the learning rate, as in DeePMD-kit.
defaults:
  - /options/runner.optim.Exp@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.optim.Exp

# Common keys, at their defaults:
start_lr: 1e-3  # Peak learning rate, reached after the warm-up. Most experiments set their own.
warmup_ratio: 0.0  # Fraction of the run spent warming up. warmup_steps gives a fixed length instead.
stop_lr_ratio: 3.51e-5  # Final learning rate divided by start_lr. stop_lr gives an absolute value instead.
decay_steps: 5000  # Steps between two drops. It is reduced if the run is too short.
smooth: false  # true decays at every step.
