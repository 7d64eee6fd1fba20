# @package _global_
# Searches for the learning rate with the lowest validation score. Needs the `optuna` extra.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 20
    n_jobs: 1
    params:
      schedule.start_lr: tag(log, interval(1e-4, 3e-2))
