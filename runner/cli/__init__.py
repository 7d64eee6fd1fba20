"""Implements the command line. It is the only package that knows Hydra or `argv`."""

from runner.base.exports import lazy_exports

__getattr__, __all__ = lazy_exports(__name__, {"SweepPlanner": "planner"})
