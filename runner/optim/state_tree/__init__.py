"""Saves and restores all that a custom optimizer holds: its `state`, parameter groups and attributes.

`writer.py` turns the optimizer into a *tree* of JSON data, with its tensors beside it. What belongs to a
parameter is filed under that parameter's name, so `merging.py` can join the trees of several ranks.
`reader.py` writes a tree into a newly built optimizer, which may hold any part of the parameters.

A node of a tree is None, a number, a string, or a list that starts with the name of its kind.
"""
