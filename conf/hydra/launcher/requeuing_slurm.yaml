# Hydra's submitit_slurm launcher, allowed to requeue a job up to 100 times. multirun_sweeps=slurm selects
# it.
# The key is not set there, because that would break hydra/launcher=submitit_local, which has no such key.
defaults:
  - submitit_slurm

max_num_timeout: 100
