# MACE, the equivariant interatomic potential of mace-torch. It needs the `mace` extra. Most experiments
# bring their own sizes, from conf/sizes/.
defaults:
  - /options/runner.domains.atomistic.Mace@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.atomistic.Mace

# Common keys, at their defaults:
rcut: 5.0  # Cut-off radius (MACE's r_max), in angstrom.
hidden_irreps: 32x0e  # The atom features, such as 128x0e+128x1o.
num_interactions: 2  # Number of message-passing layers.
max_ell: 3  # Highest degree of the spherical harmonics.
correlation: 3  # Body order of each layer, minus one.
