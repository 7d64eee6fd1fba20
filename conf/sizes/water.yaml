# @package _global_
# Choosing this brings in water/MODEL.yaml, if the model has one.
