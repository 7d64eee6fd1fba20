# @package _global_
# ZeRO stage 2, with FSDP2: the optimizer state and the gradients are sharded over the ranks.
training:
  zero_stage: 2
