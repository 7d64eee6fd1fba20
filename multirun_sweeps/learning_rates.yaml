# @package _global_
# Runs the experiment with four peak learning rates.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      schedule.start_lr: 3e-4,1e-3,3e-3,1e-2
