# @package _global_
# Choosing this brings in potential/MODEL.yaml, if the model has one.
