# @package _global_
# Searches with Optuna for the learning rate that gives the best validation metric (best.score).
# Needs the `optuna` extra.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 20
    n_jobs: 1
    params:
      schedule.start_lr: tag(log, interval(1e-4, 3e-2))
