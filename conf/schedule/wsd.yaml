# Warm-up, stable, decay (WSD): the learning rate stays at its peak, and decays only at the end of the run.
defaults:
  - /options/runner.optim.WSD@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.optim.WSD

# Common keys, at their defaults:
start_lr: 1e-3  # Peak learning rate, reached after the warm-up. Most experiments set their own.
warmup_ratio: 0.0  # Fraction of the run spent warming up. warmup_steps gives a fixed length instead.
stop_lr_ratio: 0.01  # Final learning rate divided by start_lr. stop_lr gives an absolute value instead.
decay_phase_ratio: 0.1  # Fraction of the run spent decaying.
decay_type: inverse_linear  # Shape of the decay.
