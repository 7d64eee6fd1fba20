# @package _global_
# Multi-task training on two families of generated alloys, labelled with ASE's EMT. The tasks share the
# descriptor and the fitting net, and a case embedding tells the fitting net which task a frame is from.
defaults:
  - /data@tasks.noble.data: emt
  - /data@tasks.light.data: emt
  - _self_
  - override /model: dpa1_v2
  - override /loss: ener
  - override /data: null
  - override /optimizer: adam
  - override /schedule: exp

tasks:
  noble:
    data: {elements: [Cu, Ag, Au], num_train: 128}
    probability: 0.5
  light:
    data: {elements: [Al, Ni, Cu], num_train: 128}
    probability: 0.5
shared: [descriptor, fitting.nets, fitting.inputs]
model:
  rcut: 4.5
  neuron: [8, 16]
  attn_layer: 0
  fitting:
    neuron: [32, 32]
    dim_case_embd: 4
schedule:
  start_lr: ${if_pretrained:1e-3,1e-2}  # Fine-tuning starts lower.
  stop_lr: 1e-4
training:
  steps: 1000
  batch_size: 2
validation:
  every_steps: 200
