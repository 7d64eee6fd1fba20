# Random fcc alloys, generated on demand and labelled with ASE's EMT potential.
defaults:
  - /options/runner.domains.atomistic.Emt@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.atomistic.Emt

# Common keys, at their defaults:
elements: [Cu, Au]  # The metals of the alloy.
cells: 2  # Unit cells (of four atoms) along each edge of a frame.
rattle: 0.1  # Largest standard deviation of the atoms' displacements, in angstrom.
num_train: 256  # Number of training frames.
num_val: 32  # Number of validation frames.
