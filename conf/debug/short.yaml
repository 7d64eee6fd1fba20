# @package _global_
# A smoke test: trains for five steps, then validates and saves as a full run does.
training:
  steps: 5
logging:
  every_steps: 1
