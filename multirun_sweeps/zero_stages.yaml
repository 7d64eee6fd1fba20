# @package _global_
# The same experiment at each ZeRO stage. Add training.processes=N where there is no second GPU.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      training.zero_stage: 0,1,2,3
