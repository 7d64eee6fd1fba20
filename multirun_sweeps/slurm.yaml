# @package _global_
# Submits each job of the command line's sweep to SLURM, one GPU each. Needs the `slurm` extra.
# A pre-empted job saves, is requeued, and continues. With hydra.launcher.max_num_timeout=N, so does one
# that reaches its time limit.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  mode: MULTIRUN
  launcher:
    timeout_min: 1440
    gpus_per_node: 1
    cpus_per_task: 8
