# @package _global_
# ZeRO stage 3, with FSDP2: the optimizer state, the gradients and the weights are sharded over the ranks.
training:
  zero_stage: 3
