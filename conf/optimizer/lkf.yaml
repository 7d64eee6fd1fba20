# The layer-wise extended Kalman filter. It needs fewer steps than a gradient optimizer, but each step takes
# several passes. It has no learning rate, weight decay or gradient clipping. See docs/optimizers.md.
defaults:
  - /options/runner.optim.LKF@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.optim.LKF

# Common keys, at their defaults:
rule: auto  # The update rule: scaled or deepmd. auto is scaled, unless you set DeePMD's prefactors or groups.
kf_blocksize: null  # Side of a covariance block. Memory grows with it. null chooses it from the model's size.
kalman_lambda: 0.98  # Forgetting factor at the start.
