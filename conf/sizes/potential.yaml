# @package _global_
# This file sets no key. Selecting it makes config.yaml load potential/MODEL.yaml and
# potential/OPTIMIZER.yaml for the chosen model and optimizer, where those files exist.
