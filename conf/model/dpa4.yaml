# DPA-4, the equivariant interatomic potential of DeePMD-kit. It needs the `dpa4` extra. Most experiments
# bring their own sizes, from conf/sizes/.
defaults:
  - /options/runner.domains.atomistic.Dpa4@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.atomistic.Dpa4

# Common keys, at their defaults:
rcut: 6.0  # Cut-off radius, in angstrom.
descriptor:  # Any other key of DeePMD-kit's can be added, as in +model.descriptor.n_radial=8.
  channels: 64  # Features of an atom for each degree and order.
  lmax: 3  # Highest degree of the features.
  n_blocks: 3  # Number of message-passing blocks.
