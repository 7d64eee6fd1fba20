# The sizes of model=dpa4 with experiment=atoms.
descriptor:
  channels: 16
  lmax: 1
  n_blocks: 2
