# Hydra's submitit_slurm launcher, allowed to requeue a job up to 100 times.
# multirun_sweeps=slurm selects this file. That preset cannot set max_num_timeout itself, because it must also
# work with hydra/launcher=submitit_local, which has no such key.
defaults:
  - submitit_slurm

max_num_timeout: 100
