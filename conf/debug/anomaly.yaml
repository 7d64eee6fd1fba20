# @package _global_
# Finds the operation that makes a NaN. Add it when resuming a failed run with its own command.
training:
  detect_anomaly: true
  workers: 0
logging:
  every_steps: 1
