"""Evaluates a trained potential on dimers and on a scaled crystal, and finds the holes in those curves.

A hole is a region outside the training data where the energy is too low. Dynamics that reach one collapse.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from runner.contracts import Arrays, beat
from runner.domains.atomistic.data import Frame
from runner.domains.atomistic.graph import NeighbourFinder, build_graph
from runner.domains.atomistic.model import AtomicModel
from runner.domains.atomistic.model.wall import obstacle_to_zbl, radii_below_data

VOLUMES = np.concatenate([np.geomspace(0.2, 1, 17)[:-1], np.geomspace(1, 2, 8)])
"""The volumes of the crystal, as multiples of the training frame's."""
MOST_COST = 50_000
"""The most pairs in one call of the model, by `GraphRules.cost`, unless twice the training frame has more."""
DIMERS_AT_ONCE = 256
STRONGEST_BOND = 12.0
"""The deepest well that may be a true bond, in eV. The strongest known bond, that of CO, has 11.2 eV."""
TOLERANCE = 0.01
"""Dips of less than this, in eV for a dimer or in eV/atom for a crystal, are not called holes."""


class Curve(NamedTuple):
    """A model's energy along one coordinate."""

    name: str
    coordinates: np.ndarray
    """(points,), rising: the distance in Å, or the volume as a multiple of the training frame's."""
    energies: np.ndarray
    """(points,) in eV above the separated atoms, or in eV/atom above the crystal's own minimum."""
    limit: float
    """The radius of the dimer's wall, or the volume of the crystal's own minimum."""
    hole: str | None
    """A sentence that describes the curve's hole, if it has one."""


@torch.no_grad()
def _energies(model: AtomicModel, frames: Sequence[Frame], finder: NeighbourFinder) -> np.ndarray:
    """Returns the (frames,) energies in eV."""
    beat()
    return np.asarray(model(build_graph(frames, finder), ())["energy"][:, 0].cpu().numpy())


def dimer_curves(
    model: AtomicModel, pairs: Sequence[tuple[int, int]], inputs: Sequence[Arrays]
) -> list[Curve]:
    """Returns the curve of each of these pairs of types.

    `inputs` has, for each type, the model's further inputs for one such atom, such as `fparam`.
    """
    assert model.training_range is not None
    rules, shortest = model.rules, model.training_range.shortest.cpu().numpy()
    if model.wall is not None and not rules.trains_with_wall:
        radii = model.wall.radii.double().cpu().numpy()
    else:  # The dimer should repel where a wall below the data would be.
        radii = 0.5 * shortest if obstacle_to_zbl(rules) else radii_below_data(rules, shortest, True)
    grids = [_distances(radii[pair], rules.rcut, model.options.short_range.least_distance) for pair in pairs]
    frames = []
    for (first, second), grid in zip(pairs, grids, strict=True):
        arrays = dict(inputs[first])
        for name in (field.name for field in rules.inputs() if field.per_atom):
            arrays[name] = np.concatenate([inputs[first][name], inputs[second][name]])
        types, box = np.array([first, second]), np.eye(3)
        for distance in grid:
            coord = np.array([[0, 0, 0], [distance, 0, 0]])
            frames.append(
                Frame(
                    location="A dimer",
                    types=types,
                    coord=coord,
                    box=box,
                    periodic=(False,) * 3,
                    arrays=arrays,
                )
            )
    finder, starts = NeighbourFinder(rules), range(0, len(frames), DIMERS_AT_ONCE)
    energies = [_energies(model, frames[start : start + DIMERS_AT_ONCE], finder) for start in starts]
    curves, remaining = [], itertools.chain(*energies)
    for pair, grid in zip(pairs, grids, strict=True):
        values = np.fromiter(remaining, float, len(grid))
        name = "-".join(rules.type_map[kind] for kind in pair)
        hole = _dimer_hole(grid, values, radii[pair], shortest[pair])
        curves.append(
            Curve(name, grid, values - values[-1], radii[pair], hole and f"The {name} dimer {hole}.")
        )
    return curves


def _distances(radius: float, rcut: float, least: float) -> np.ndarray:
    """Returns a dimer's distances in Å, from deep inside the wall to just within the cut-off."""
    radius, end = min(max(radius, 0.1), 0.99 * rcut), 0.999 * rcut
    # The points are dense just below the radius, where the wall is still weak.
    inside = radius * (1 - 0.7 * np.linspace(1, 0, 12, endpoint=False) ** 2)
    grid = np.concatenate([inside, np.geomspace(radius, end, 16)])
    return grid[grid > least]


def _dimer_hole(distances: np.ndarray, energies: np.ndarray, radius: float, shortest: float) -> str | None:
    """Describes a dimer's hole. `shortest` is the pair's shortest training distance, in Å."""
    if not np.isfinite(energies).all():
        return f"has no finite energy at {distances[~np.isfinite(energies)][-1]:.2f} Å"
    # Between the wall and the data, a well may be a true bond that the data lacks.
    depths = (np.interp(shortest, distances, energies) - energies) * (distances < shortest)
    if depths.max() > STRONGEST_BOND:
        place = f"at {distances[depths.argmax()]:.2f} Å"
        return f"lies {depths.max():.3g} eV lower {place} than at {shortest:.2f} Å, where the data ends"
    inside = energies[distances <= radius][::-1]
    drops = (np.maximum.accumulate(inside) - inside)[::-1]
    if drops.max(initial=0) > TOLERANCE:
        fall = f"its energy falls by {drops.max():.3g} eV on the way to {distances[drops.argmax()]:.2f} Å"
        return f"attracts below {radius:.2f} Å: {fall}"
    return None


def volume_curve(model: AtomicModel, frame: Frame) -> Curve:
    """Returns the energy against the volume of a periodic training frame, which is scaled uniformly.

    The curve ends early at a volume where the model's pass would take too much memory.
    """
    assert model.training_range is not None
    rules, finder = model.rules, NeighbourFinder(model.rules, cache_mb=math.inf)
    frame = dataclasses.replace(frame, key=1.0)
    most_cost = max(MOST_COST, 2 * rules.cost(finder.pairs(frame)))
    volumes, is_known, batch_cost = [], [], math.inf
    batches: list[list[Frame]] = []
    for volume in VOLUMES[::-1].tolist():
        scale = volume ** (1 / 3)
        scaled = dataclasses.replace(frame, coord=frame.coord * scale, box=frame.box * scale, key=volume)
        pairs = finder.pairs(scaled)
        is_undefined = (pairs.distances() < model.options.short_range.least_distance).any()
        if (cost := rules.cost(pairs)) > most_cost or is_undefined:
            break
        if batch_cost + cost > most_cost:
            batches.append([])
            batch_cost = 0
        batches[-1].append(scaled)
        batch_cost += cost
        volumes.append(volume)
        is_known.append(model.training_range.covers(pairs, len(frame.types)))
    energies = np.concatenate([_energies(model, batch, finder) for batch in batches])[::-1] / len(frame.types)
    grid = np.array(volumes[::-1])
    bottom = _own_minimum(energies, is_known[::-1], volumes[::-1].index(1.0))
    energies = energies - energies[bottom]
    hole = None
    if not np.isfinite(energies).all():
        hole = f"The crystal has no finite energy at {grid[~np.isfinite(energies)][-1]:.2f} V0."
    elif energies.min() < -TOLERANCE:
        hole = (
            f"The crystal at {grid[energies.argmin()]:.2f} V0 lies {-energies.min():.3g} eV/atom below "
            f"its minimum within the data, at {grid[bottom]:.2f} V0."
        )
    return Curve(frame.location, grid, energies, grid[bottom], hole)


def _own_minimum(energies: np.ndarray, is_known: Sequence[bool], start: int) -> int:
    """Returns the index at which a descent from `start` ends, if it stays within the training range."""
    while True:
        steps = [index for index in (start - 1, start + 1) if 0 <= index < len(energies) and is_known[index]]
        if (lowest := min([start, *steps], key=energies.__getitem__)) == start:
            return start
        start = lowest
