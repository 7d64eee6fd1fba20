# @package _global_
# Runs the experiment with each gradient optimizer. The built-in experiments choose a suitable learning rate
# for each, through by_optimizer.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optimizer: adam,adamw,ada_muon,hybrid_muon
