# The sizes of model=se_a with experiment=potential.
neuron: [8, 16, 32]
type_one_side: true
fitting:
  neuron: [32, 32]
