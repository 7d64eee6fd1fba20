# The sizes of model=fno with experiment=fields.
width: 16
