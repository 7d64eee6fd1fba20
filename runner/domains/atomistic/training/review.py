"""Chooses the curves with which the run of a potential ends, and reports their holes."""

import logging
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from runner.contracts import Arrays, Review
from runner.domains.atomistic.data import Frame
from runner.domains.atomistic.model import AtomicModel
from runner.domains.atomistic.training.curves import dimer_curves, volume_curve
from runner.domains.atomistic.training.losses.energy import ENERGY
from runner.domains.atomistic.training.setup import Setup

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

FRAMES_TO_READ = 256
"""The crystal is chosen among at most this many evenly spaced training frames."""
SMALL_FRAME = 256
"""A crystal with more atoms is taken only if no smaller one is found."""
MOST_DIMERS = 55
"""This covers all pairs of ten elements. With more elements, the most frequent ones are taken."""
HOLES_ON_CONSOLE = 5


def review_potential(model: AtomicModel, setup: Setup, task_name: str) -> Review:
    """Evaluates the dimers and the crystal of a trained potential, and logs what they show."""
    frames, pairs = _some_frames(setup), _pairs_of_types(setup)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "An atom has more neighbours")
        dimers = dimer_curves(model, pairs[:MOST_DIMERS], _inputs_by_type(setup, frames))
        crystal = volume_curve(model, frame) if (frame := _lowest_crystal(setup, frames)) else None
    checked = f"{len(dimers)} dimer curve(s)" + (f" of {len(pairs)}" if len(pairs) > len(dimers) else "")
    summary: dict[str, object] = {"dimers": [curve.name for curve in dimers]}
    if crystal:
        ends = summary["volumes"] = crystal.coordinates[[0, -1]].round(2).tolist()
        checked += f" and the energy from {ends[0]:g} to {ends[1]:g} V0 ({crystal.name})"
    holes = [curve.hole for curve in (crystal, *dimers) if curve and curve.hole]
    checked += f" of task {task_name}" if task_name else ""
    if holes:
        more = len(holes) - HOLES_ON_CONSOLE
        lines = [*holes[:HOLES_ON_CONSOLE], *[f"summary.json names {more} more."] * (more > 0)]
        cure = "Dynamics that get there may collapse. Add such frames to the training data."
        log.warning("Found %d hole(s) in %s. %s %s", len(holes), checked, " ".join(lines), cure)
    else:
        log.info("Found no hole in %s.", checked)

    def figures() -> "dict[str, Figure]":
        from runner.domains.atomistic.training.plots import curves_figure  # Matplotlib is slow to import.

        return {"curves": curves_figure(dimers, crystal)}

    return Review(summary | {"holes": holes}, figures)


def _some_frames(setup: Setup) -> list[Frame]:
    """Reads evenly spaced training frames, with their energies where they have any."""
    reader, sources = setup.rules.reader([*setup.rules.inputs(), ENERGY]), setup.spec.train
    count = FRAMES_TO_READ // len(sources)
    return [reader.read(sample) for source in sources for sample in source.evenly_spaced(count)]


def _pairs_of_types(setup: Setup) -> list[tuple[int, int]]:
    """Returns the pairs of the training data's types that interact, with the most frequent types first."""
    atoms, interacting = setup.survey["nodes"][: len(setup.rules.type_map)], setup.rules.interacting()
    types = np.argsort(-atoms, kind="stable")[: np.count_nonzero(atoms)].tolist()
    pairs = [(first, second) for index, second in enumerate(types) for first in types[: index + 1]]
    return [pair for pair in pairs if interacting[pair]]


def _inputs_by_type(setup: Setup, frames: Sequence[Frame]) -> list[Arrays]:
    """Returns, for each type, the model's further inputs for the first such atom in `frames`, if any."""
    found = []
    for kind in range(len(setup.rules.type_map)):
        frame = next((frame for frame in frames if kind in frame.types), frames[0])
        atom = np.argmax(frame.types == kind)
        found.append({f.name: frame.arrays[f.name][[atom * f.per_atom]] for f in setup.rules.inputs()})
    return found


def _lowest_crystal(setup: Setup, frames: Sequence[Frame]) -> Frame | None:
    """Returns the periodic frame whose energy per atom lies lowest, relative to its composition."""

    def rank(frame: Frame) -> tuple[int, float]:
        energy = np.inf
        if "energy" in frame.arrays and setup.baseline_bias is not None:
            energy = frame.arrays["energy"].item() - setup.baseline_bias.numpy()[frame.types].sum()
        return max(len(frame.types), SMALL_FRAME), energy / len(frame.types)

    return min((frame for frame in frames if all(frame.periodic)), key=rank, default=None)
