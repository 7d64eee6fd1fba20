# The sizes of model=dpa3 with experiment=water. They follow DeePMD-kit's water example.
sel: 120
a_sel: 30
keep_all_neighbours: false
fitting:
  neuron: [240, 240, 240]
  activation_function: silut:10.0
