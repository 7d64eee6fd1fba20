# @package _global_
# Finds the operation that produces a NaN gradient, with torch's anomaly detection.
# To use it, repeat the command of the failed run, with the same run_dir, and add debug=anomaly.
training:
  detect_anomaly: true
  workers: 0
logging:
  every_steps: 1
