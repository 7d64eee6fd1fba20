# @package _global_
# Runs the experiment at each ZeRO stage. Unless you have several GPUs, add training.processes=N.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      training.zero_stage: 0,1,2,3
