# @package _global_
# Run it with `python -m runner multirun_sweeps=NAME`. A value on the command line replaces an axis.
defaults:
  - override /experiment: NAME

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      schedule.start_lr: 1e-2,3e-2,1e-1,3e-1
      seed: 0,1,2
