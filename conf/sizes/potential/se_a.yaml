neuron: [8, 16, 32]
type_one_side: true
fitting:
  neuron: [32, 32]
