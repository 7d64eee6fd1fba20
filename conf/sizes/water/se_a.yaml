# The sizes of model=se_a with experiment=water. They follow DeePMD-kit's water example.
sel: [46, 92]
neuron: [25, 50, 100]
axis_neuron: 16
type_one_side: true
fitting:
  neuron: [240, 240, 240]
