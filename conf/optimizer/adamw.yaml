# Adam with decoupled weight decay, as torch.optim.AdamW. The learning rate is schedule.start_lr.
defaults:
  - /options/runner.optim.AdamW@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.optim.AdamW

# Common keys, at their defaults:
adam_beta1: 0.9  # Decay rate of the first moment.
adam_beta2: 0.999  # Decay rate of the second moment.
eps: 1e-8  # Added to the denominator for numerical stability.
weight_decay: 1e-3  # Decoupled weight decay. It is multiplied by the learning rate.
