"""The potentials, one folder for each family. `deepmd` holds what DeePMD-kit's three models share.

The packages here stay empty, so that their `options` modules can be imported without torch.
"""
