# @package _global_
# This file sets no key. Selecting it makes config.yaml load atoms/MODEL.yaml and atoms/OPTIMIZER.yaml for
# the chosen model and optimizer, where those files exist.
