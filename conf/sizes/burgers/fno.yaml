# The sizes of model=fno with experiment=burgers.
width: 16
n_layers: 3
modes: 9  # On a grid of 16 points, these are all frequencies, up to the Nyquist frequency.
padding: 0
