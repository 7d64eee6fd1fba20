# The loss on energies, forces and magnetic forces of a potential with spins: DeePMD-kit's `ener_spin`. The
# weight of each term moves from start_pref_* to limit_pref_* as the learning rate decays.
defaults:
  - /options/runner.domains.atomistic.EnerSpinLoss@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.atomistic.EnerSpinLoss

# Common keys, at their defaults:
start_pref_e: 0.02  # Energy.
limit_pref_e: 1.0
start_pref_fr: 1000.0  # Forces on the atoms.
limit_pref_fr: 1.0
start_pref_fm: 10000.0  # Magnetic forces.
limit_pref_fm: 10.0
