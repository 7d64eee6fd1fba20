# Apart from the preset, since submitit's local launcher has no such key.
defaults:
  - submitit_slurm

max_num_timeout: 100
