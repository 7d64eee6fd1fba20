# DeepPot-SE, DeePMD-kit's se_e2_a: a fast interatomic potential. Most experiments bring their own sizes,
# from conf/sizes/.
defaults:
  - /options/runner.domains.atomistic.SeA@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.atomistic.SeA

# Common keys, at their defaults:
rcut: 6.0  # Cut-off radius, in angstrom.
sel: auto  # Maximum number of neighbours of each type. auto measures it on the data.
neuron: [10, 20, 40]  # Layer widths of the embedding net.
axis_neuron: 4  # Number of embedding columns in the descriptor's second factor.
fitting:
  neuron: [120, 120, 120]  # Layer widths of the fitting net.
