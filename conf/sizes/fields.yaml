# @package _global_
# Choosing this brings in fields/MODEL.yaml and fields/OPTIMIZER.yaml, where they exist.
