# The sizes of model=mace with experiment=potential.
hidden_irreps: 16x0e
max_ell: 2
radial_MLP: [32, 32]
