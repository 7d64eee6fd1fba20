# @package _global_
# Goes through everything once, in a few steps.
training:
  steps: 5
logging:
  every_steps: 1
