# Adam, as torch.optim.Adam. The learning rate is schedule.start_lr.
defaults:
  - /options/runner.optim.Adam@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.optim.Adam

# Common keys, at their defaults:
adam_beta1: 0.9  # Decay rate of the first moment.
adam_beta2: 0.999  # Decay rate of the second moment.
eps: 1e-8  # Added to the denominator for numerical stability.
weight_decay: 0.0  # L2 penalty, added to the gradient. For decoupled decay, use optimizer=adamw.
