"""Reports on a run: to the console, `run.log`, `metrics.jsonl`, TensorBoard, W&B and plots."""
