# @package _global_
training:
  zero_stage: 1
