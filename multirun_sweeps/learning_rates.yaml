# @package _global_
# Four peak rates.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      schedule.start_lr: 3e-4,1e-3,3e-3,1e-2
