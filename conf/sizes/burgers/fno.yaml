# The sizes of model=fno with experiment=burgers.
width: 16
n_layers: 3
modes: 8
padding: 0
