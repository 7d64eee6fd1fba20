"""Joins the predictions of several potentials: their mean, and how far they disagree."""

from collections.abc import Sequence

import numpy as np

from runner.contracts import Arrays


def combine(members: Sequence[Arrays]) -> Arrays:
    """Returns the mean of a frame's outputs, with `energy_deviation` (1,) and `force_deviation` (atoms, 1).

    A deviation is the root mean square over the members of the distance from the mean, as in DeePMD-kit.
    `extrapolation` is the largest of any member that gives it.
    """
    if len(members) == 1:
        return dict(members[0])
    stacks = {
        name: np.stack([np.reshape(each[name], first.shape) for each in members])
        for name, first in members[0].items()
        if name != "extrapolation"
    }
    outputs = {name: stack.mean(0) for name, stack in stacks.items()}
    if flags := [each["extrapolation"] for each in members if "extrapolation" in each]:
        outputs["extrapolation"] = np.max(flags, axis=0)
    return outputs | {
        "energy_deviation": stacks["energy"].std(0),
        "force_deviation": np.sqrt(stacks["force"].var(0).sum(1, keepdims=True)),
    }
