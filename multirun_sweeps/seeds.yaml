# @package _global_
# Three seeds, to see how much of a difference is chance.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
