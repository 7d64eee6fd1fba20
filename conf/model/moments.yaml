# The default interatomic potential: a one-hop network on the spherical moments of each atom's neighbours.
defaults:
  - /options/runner.domains.atomistic.Moments@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.atomistic.Moments
