# @package _global_
# Each gradient optimizer, at the rate that suits it.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optimizer: adam,adamw,ada_muon,hybrid_muon
