"""Treats directions as angles. The model learns a direction's sine and cosine, and users see the angle."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.domains.weather.form import COMPONENTS, Form, Variables

_USUAL_NAME = re.compile(
    r".*direction(_\d+m)?|.*wi?nd_?dir.*|(10|100)?w_?dir(10)?|wd(10)?|drct|mwd", re.IGNORECASE
)


def is_direction(name: str, standard_name: str, units: str) -> bool:
    """Tells whether a variable is a direction: by its CF standard name if it has one, else by its name."""
    if units and not units.lower().startswith(("deg", "rad", "°")):
        return False  # Such as a stress "in the wind's direction".
    if standard_name and standard_name != "unknown":
        return "direction" in standard_name.split("_")
    return bool(_USUAL_NAME.fullmatch(name))


def full_turn(units: str) -> float:
    """Returns a full turn in these units. A direction without units is in degrees."""
    return 2 * math.pi if units.lower().startswith("rad") else 360.0


def split_variables(variables: Variables, turns: Mapping[str, float]) -> Variables:
    """Returns `variables` with each direction in `turns` replaced by its two components."""

    def split(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name + end for name in names for end in (COMPONENTS if name in turns else ("",)))

    return Variables(split(variables.surf), split(variables.atmos), variables.levels)


def to_components(values: np.ndarray, variables: Variables, turns: Mapping[str, float]) -> np.ndarray:
    """Converts the fields (..., F, H, W) of `variables` to those of `split_variables`."""
    parts = []
    for name, span in variables.spans.items():
        part = values[..., span, :, :]
        if name in turns:
            angles = part * (2 * math.pi / turns[name])
            parts += [np.sin(angles), np.cos(angles)]
        else:
            parts.append(part)
    return np.concatenate(parts, -3)


def to_angles(values: Tensor, form: Form) -> Tensor:
    """Converts the model's outputs (..., F, H, W) to the fields of `form.with_angles.outputs`."""
    if not form.directions:
        return values
    spans, turns, parts = form.outputs.spans, dict(form.directions), []
    for name in form.with_angles.outputs.spans:
        if name in turns:
            sine, cosine = (values[..., spans[name + end], :, :] for end in COMPONENTS)
            parts.append(torch.atan2(sine, cosine) * (turns[name] / (2 * math.pi)) % turns[name])
        else:
            parts.append(values[..., spans[name], :, :])
    return torch.cat(parts, -3)


def circular_deviation(mean_sine: float, mean_cosine: float, turn: float) -> float:
    """Returns the circular standard deviation of a direction, up to that of evenly spread directions."""
    length = min(max(math.hypot(mean_sine, mean_cosine), 1e-9), 1 - 1e-12)
    return min(math.sqrt(-2 * math.log(length)) * turn / (2 * math.pi), turn / math.sqrt(12))


def difference(first: Any, second: Any, turns: Tensor | None) -> Tensor:
    """Returns `first - second`, and for directions the shorter way round.

    `turns` is (F, 1, 1): a full turn for each direction, and 0 for other fields. None stands for all 0.
    """
    plain = first - second
    if turns is None:
        return plain
    return plain - turns * (plain / turns.masked_fill(turns == 0, 1)).round()


def ensemble_mean(members: Tensor, turns: Tensor | None) -> Tensor:
    """Returns the mean of (B, steps, E, F, H, W) over the members. For directions it is the circular mean."""
    if turns is None:
        return members.mean(2)
    radians = 2 * math.pi / turns.masked_fill(turns == 0, 1)
    angles = members * radians
    return torch.where(
        turns == 0, members.mean(2), angles.sin().mean(2).atan2(angles.cos().mean(2)) / radians
    )
