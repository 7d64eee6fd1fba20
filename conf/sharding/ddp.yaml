# @package _global_
# DistributedDataParallel (ZeRO stage 0): every rank holds the whole model and optimizer state.
training:
  zero_stage: 0
