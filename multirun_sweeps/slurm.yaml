# @package _global_
# Submits each job of the command line's sweep to SLURM, one GPU each. Needs the `slurm` extra.
# If a job is pre-empted or reaches its time limit, it saves a checkpoint and is requeued.
defaults:
  - override /hydra/launcher: requeuing_slurm

hydra:
  mode: MULTIRUN
  launcher:
    timeout_min: 1440
    gpus_per_node: 1
    cpus_per_task: 8
