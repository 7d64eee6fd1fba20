# @package _global_
# Choosing this brings in atoms/MODEL.yaml, if the model has one.
