# The default interatomic potential: a one-hop network on the spherical moments of each atom's neighbours.
defaults:
  - /options/runner.domains.atomistic.Moments@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.atomistic.Moments

# Common keys, at their defaults:
rcut: 4.5  # Cut-off radius, in angstrom.
max_degree: 4  # Highest degree of the spherical harmonics.
radial_width: 32  # Number of learnt functions of the distance.
channels: 8  # Number of products of each degree and order.
fitting:
  neuron: [64, 64]  # Layer widths of the fitting net.
