# HybridMuon, as in DeePMD-kit: orthogonalised momentum (Muon) for weight matrices, and Adam or AdamW for
# all other parameters. The learning rate is schedule.start_lr.
defaults:
  - /options/runner.optim.HybridMuon@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.optim.HybridMuon

# Common keys, at their defaults:
weight_decay: 1e-3  # Decoupled weight decay. Parameters that go to plain Adam get none.
momentum: 0.95  # Nesterov momentum of the weight matrices.
muon_mode: slice  # How to treat tensors of three or more axes. slice updates each matrix in them separately.
routes: {}  # Chooses the update rule by parameter name, such as {head: adamw}.
