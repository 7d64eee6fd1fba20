# @package _global_
# Choosing this brings in fields/MODEL.yaml, if the model has one.
