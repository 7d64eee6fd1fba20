# The sizes of model=dpa3 with experiment=atoms.
rcut_smth: 0.5
a_rcut: 2.6
a_rcut_smth: 0.5
use_exp_switch: false
edge_init_use_dist: false
sel_reduce_factor: 10
nlayers: 3
n_dim: 16
e_dim: 16
a_dim: 8
fitting:
  neuron: [32, 32]
