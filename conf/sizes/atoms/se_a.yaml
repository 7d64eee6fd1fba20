# The sizes of model=se_a with experiment=atoms.
keep_all_neighbours: true
neuron: [16, 32, 64]
axis_neuron: 8
type_one_side: true
fitting:
  neuron: [64, 64, 64]
