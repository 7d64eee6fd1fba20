# The loss on the density of states: DeePMD-kit's `dos`. The weight of each term moves from start_pref_* to
# limit_pref_* as the learning rate decays.
defaults:
  - /options/runner.domains.atomistic.DosLoss@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.atomistic.DosLoss

# Common keys, at their defaults:
start_pref_dos: 0.0  # The density of states of a whole frame.
limit_pref_dos: 0.0
start_pref_ados: 1.0  # The density of states of each atom.
limit_pref_ados: 1.0
