# AdaMuon, as in DeePMD-kit: orthogonalised momentum (Muon) with an adaptive step size for weight matrices,
# and Adam for all other parameters. The learning rate is schedule.start_lr.
defaults:
  - /options/runner.optim.AdaMuon@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.optim.AdaMuon

# Common keys, at their defaults:
weight_decay: 1e-3  # Decoupled weight decay. Parameters that go to plain Adam get none.
momentum: 0.95  # Nesterov momentum of the weight matrices.
lr_adjust: 10.0  # The Adam parameters use the learning rate divided by this.
routes: {}  # Chooses the update rule by parameter name, such as {head: adamw}.
