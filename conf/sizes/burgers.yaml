# @package _global_
# Choosing this brings in burgers/MODEL.yaml, if the model has one.
