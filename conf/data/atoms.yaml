# Your own atomistic frames: DeePMD-kit systems, extended XYZ, or any format that ASE reads.
# See docs/atomistic.md.
defaults:
  - /options/runner.domains.atomistic.Atoms@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.atomistic.Atoms

# Common keys, at their defaults:
train: ???  # Required: files, folders or shell patterns.
val: null  # Validation frames, given in the same way.
val_fraction: 0.0  # Fraction of the training frames to hold out, in place of val.
stored_as: {}  # Names of arrays in the files, where they are unusual, such as {energy: energy_xtb}.
energy_unit: null  # For files that declare none: eV, meV, Hartree, Ry, kcal/mol or kJ/mol.
