# @package _global_
# ZeRO stage 1: the optimizer state is sharded over the ranks.
training:
  zero_stage: 1
