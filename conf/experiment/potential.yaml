# @package _global_
# A small potential for Cu-Au alloys that ASE's EMT labels: about a minute on two cores.
defaults:
  - override /model: se_a
  - override /loss: ener
  - override /data: emt
  - override /optimizer: adam
  - override /schedule: exp

# Only keys that every atomistic model has.
model:
  rcut: 5.0
  neuron: [8, 16]
  fitting:
    neuron: [32, 32]
schedule:
  start_lr: "${by_optimizer:{default: 1e-2, AdaMuon: 2e-2}}"
training:
  epochs: 20
  batch_size: 4
