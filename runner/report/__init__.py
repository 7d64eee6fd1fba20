"""What a run tells: console, log, metrics file, TensorBoard and plots."""
