# @package _global_
# Runs the experiment with three seeds, to show how much the result varies by chance.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
