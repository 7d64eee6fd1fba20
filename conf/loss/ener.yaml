# The loss on energies, forces and virials of an interatomic potential: DeePMD-kit's `ener`. The weight of
# each term moves from start_pref_* to limit_pref_* as the learning rate decays.
defaults:
  - /options/runner.domains.atomistic.EnerLoss@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.atomistic.EnerLoss

# Common keys, at their defaults:
start_pref_e: 0.02  # Energy.
limit_pref_e: 1.0
start_pref_f: 1000.0  # Forces.
limit_pref_f: 1.0
start_pref_v: 0.0  # Virial. Set both above 0 to train on stresses.
limit_pref_v: 0.0
loss_func: mse  # mse for squared errors, or mae for absolute errors.
