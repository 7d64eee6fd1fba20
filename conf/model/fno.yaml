# A Fourier neural operator (FNO), for fields on a regular grid. The numbers of input and output channels
# come from the data. Some experiments bring their own sizes, from conf/sizes/.
defaults:
  - /options/runner.domains.pde.FNO@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.pde.FNO

# Common keys, at their defaults:
width: 16  # Number of hidden channels.
modes: 6  # Number of Fourier modes kept along each axis, of each sign.
n_layers: 4  # Number of Fourier layers.
padding: 0.1  # Zero padding, as a fraction of each axis. Use 0 for periodic fields.
