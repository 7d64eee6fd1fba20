# DPA-3, as in DeePMD-kit: an interatomic potential that passes messages between atoms, edges and angles.
# Most experiments bring their own sizes, from conf/sizes/.
defaults:
  - /options/runner.domains.atomistic.Dpa3@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.atomistic.Dpa3

# Common keys, at their defaults:
rcut: 6.0  # Cut-off radius, in angstrom.
rcut_smth: 5.3  # Where the edges' switching function falls, in angstrom.
a_rcut: 4.0  # Cut-off radius of the angles, in angstrom.
a_rcut_smth: 3.5  # Where the angles' switching function falls, in angstrom.
nlayers: 6  # Number of message-passing layers.
n_dim: 128  # Width of the atom features.
e_dim: 64  # Width of the edge features.
a_dim: 32  # Width of the angle features.
fitting:
  neuron: [120, 120, 120]  # Layer widths of the fitting net.
