"""Decides whether a model gets a wall and a training range, and fills their buffers from the data."""

import logging
from typing import Any

import numpy as np
import torch

from runner.contracts import Arrays, Recipe
from runner.domains.atomistic.config.models import revise, revise_section
from runner.domains.atomistic.graph import GraphRules, Tensors
from runner.domains.atomistic.model.training_range import RANGE_MERGES, SHORTEST
from runner.domains.atomistic.model.wall import nuclear_charges, obstacle_to_zbl, wall_radii

log = logging.getLogger(__name__)

RADII, IS_COMPLETE = "wall.radii", "training_range.is_complete"
"""The buffers that this module fills, besides those of `RANGE_MERGES`."""


def choose_limits(
    rules: GraphRules,
    model: Recipe,
    saved: Recipe | None,
    pretrained: Recipe,
    is_deepmds: bool,
    takes_architecture: bool,
) -> Any:
    """Returns the rules' options with true or false for `short_range.zbl` and `training_range`.

    The config `model` decides. For a model that is resumed or evaluated, null means what its `saved` recipe
    says. A model from DeePMD-kit gets a wall only on request. A potential whose weights depend on its wall
    follows the `pretrained` recipe where the config has null, and always if it `takes_architecture`.
    """
    options, (zbl, has_range) = rules.options, _choices(model)
    continues_potential = options.fitting.type == pretrained.get("fitting", {}).get("type") == "ener"
    if (zbl is None or takes_architecture) and rules.trains_with_wall and continues_potential:
        zbl = _choices(pretrained)[0]
    if saved:
        had_zbl, had_range = map(bool, _choices(saved))
        zbl, has_range = had_zbl if zbl is None else zbl, had_range if has_range is None else has_range
    if options.short_range.blends:
        zbl = bool(options.short_range.zbl)
    elif zbl is None and not is_deepmds:
        obstacle = obstacle_to_zbl(rules)
        zbl = obstacle is None
        if obstacle and options.fitting.type == "ener":
            log.info("The potential gets no repulsive wall, as %s.", obstacle)
    if zbl:
        nuclear_charges(rules)  # This refuses what cannot work, before the data is surveyed.
    if has_range is None:
        has_range = options.fitting.type == "ener"
    return revise(revise_section(options, "short_range", zbl=bool(zbl)), training_range=has_range)


def _choices(model: Recipe) -> tuple[bool | None, bool | None]:
    """Returns a config's or recipe's `short_range.zbl` and `training_range`."""
    return (model.get("short_range") or {}).get("zbl"), model.get("training_range")


def limit_buffers(rules: GraphRules, survey: Arrays, knows_all_data: bool) -> Arrays:
    """Returns the buffers of the model's wall and training range, as far as it has them, by name."""
    buffers = {}
    if rules.options.short_range.has_wall:
        buffers[RADII] = wall_radii(rules, survey[SHORTEST], knows_all_data)
    if rules.options.training_range:
        buffers |= {name: survey[name] for name in RANGE_MERGES}
        buffers[IS_COMPLETE] = np.array(int(knows_all_data))
    return buffers


def without_limits(weights: Tensors) -> Tensors:
    """Returns a pretrained model's weights without those that `inherited_limits` replaces."""
    return {
        name: tensor for name, tensor in weights.items() if name not in (RADII, IS_COMPLETE, *RANGE_MERGES)
    }


def inherited_limits(rules: GraphRules, survey: Arrays, weights: Tensors, origin: Recipe) -> Tensors:
    """Returns the buffers that cover both the surveyed data and the data of a pretrained model.

    `weights` and `origin` are that model's. Types are matched by name.
    """
    if SHORTEST not in survey:
        return {}

    def joined(values: np.ndarray, name: str, merge: Any) -> np.ndarray:
        if name not in weights:
            return values
        common = [each for each in origin["type_map"] if each in rules.type_map]
        old, new = ([names.index(each) for each in common] for names in (origin["type_map"], rules.type_map))
        values, place = values.copy(), np.ix_(*[new] * values.ndim)
        values[place] = merge(values[place], weights[name].double().numpy()[np.ix_(*[old] * values.ndim)])
        return values

    union = {name: joined(survey[name], name, merge) for name, merge in RANGE_MERGES.items()}
    buffers = limit_buffers(rules, union, bool(weights.get(IS_COMPLETE, False)))
    if RADII in buffers:
        buffers[RADII] = joined(buffers[RADII], RADII, _lower_radii)
    return {name: torch.from_numpy(values) for name, values in buffers.items()}


def _lower_radii(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """Returns the smaller radii. An old one of 0 is that of an excluded pair, and sets no limit."""
    return np.where(old > 0, np.minimum(new, old), new)
