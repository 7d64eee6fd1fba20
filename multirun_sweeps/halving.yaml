# @package _global_
# Tries nine peak learning rates by successive halving. All nine jobs train for a ninth of their steps, the
# best three continue to a third, and the best of those continues to the end. That costs 2.3 whole runs.
sweep:
  halving: 3
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      schedule.start_lr: 1e-4,2e-4,5e-4,1e-3,2e-3,5e-3,1e-2,2e-2,5e-2
