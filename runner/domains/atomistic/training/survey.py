"""Makes the one pass over all frames that checks them, and measures what a new model needs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from runner.contracts import Arrays, Source, Statistic, merge_moments, moments_of
from runner.domains.atomistic.data import Frame, FrameReader, Sample
from runner.domains.atomistic.graph import NeighbourFinder
from runner.domains.atomistic.model import output_fields
from runner.domains.atomistic.model.training_range import RANGE_MERGES, AtomPairs, measure_range
from runner.domains.atomistic.training.batch import has_labels
from runner.domains.atomistic.training.losses.terms import Term


def _triangle(*blocks: np.ndarray) -> np.ndarray:
    """Returns the R of the stacked rows' QR factorisation, which is all that least squares needs of them."""
    rows = np.vstack(blocks)
    return np.asarray(np.linalg.qr(np.vstack([rows, np.zeros((rows.shape[1],) * 2)]), mode="r"))


MERGES: dict[str, Callable[..., np.ndarray]] = {
    "labelled_frames": np.add,
    "fparam": merge_moments,
    "aparam": merge_moments,
    "frame_labels": merge_moments,
    "atom_labels": merge_moments,
    "atom_energies": merge_moments,
    "frame_fit": _triangle,
    **RANGE_MERGES,
}
"""How two values of each statistic of the labels and inputs are joined. `GraphRules.merges` has the rest."""


def merge_surveys(surveys: Sequence[Arrays], merges: Mapping[str, Callable[..., Any]] = MERGES) -> Arrays:
    """Joins the surveys of several sets of frames. Only the keys of `merges` are kept."""
    parts = {key: [survey[key] for survey in surveys if key in survey] for key in merges}
    return {key: functools.reduce(merges[key], values) for key, values in parts.items() if values}


class Surveyor:
    """Measures the geometry, inputs and labels of frames, in a form that merges.

    `with_range` adds the shortest distances and the numbers of neighbours.
    """

    def __init__(
        self, reader: FrameReader, finder: NeighbourFinder, terms: Sequence[Term], with_range: bool = False
    ) -> None:
        self.reader, self.finder, self.terms, self.with_range = reader, finder, terms, with_range
        self.rules = finder.rules
        self.frame_label, self.atom_label = output_fields(self.rules.options.fitting)
        # DeePMD-kit's bias ignores atomic energies, and so does that of a loss which demands them as it does.
        self.with_atom_energies = any(term.name == "ae" and term.is_optional for term in terms)

    def statistic(self, name: str, source: Source) -> Statistic:
        """Returns the request for a source's survey, with all that it depends on as its cache key."""
        rules = self.rules
        settings = rules.cache_key() | {
            "has_output": rules.has_output.tolist(),
            "arrays": [
                [f.name, f.width, np.asarray(f.default).tolist()] for f in self.reader.fields.values()
            ],
            "terms": [term.name for term in self.terms],
            "output": self.frame_label.name,
            "intensive": rules.options.fitting.intensive,
        }
        if self.with_range:
            settings["with_range"] = True
        if self.with_atom_energies:
            settings["with_atom_energies"] = True
        merges = MERGES | rules.merges
        return Statistic(name=name, source=source, settings=settings, measure=self.measure, merge=merges)

    def measure(self, samples: list[Sample]) -> Arrays:
        """Reads and surveys some frames."""
        frames = [self.reader.read(sample) for sample in samples]
        geometry = merge_surveys(list(map(self._geometry, frames)), RANGE_MERGES | self.rules.merges)
        labelled = [sum(has_labels(frame, term) for frame in frames) for term in self.terms]
        inputs = {
            field.name: moments_of(np.concatenate([frame.arrays[field.name] for frame in frames]))
            for field in self.rules.inputs()
            if field.name in MERGES
        }
        return geometry | inputs | self.labels(frames) | {"labelled_frames": np.array(labelled)}

    def _geometry(self, frame: Frame) -> Arrays:
        pairs = self.finder.pairs(frame)
        found = self.rules.measure(pairs)
        if self.with_range:
            found |= measure_range(AtomPairs.of(pairs, len(frame.types)), self.rules)
        return found

    def labels(self, frames: Sequence[Frame]) -> Arrays:
        """Returns what the fit of the output bias needs of the frames' labels."""
        return self._frame_labels(frames) | self._atom_labels(frames)

    def _frame_labels(self, frames: Sequence[Frame]) -> Arrays:
        """Returns the least-squares problem of the frames' labels against their counts of each type."""
        frames = [frame for frame in frames if self.frame_label.name in frame.arrays]
        if not frames:
            return {}
        num_types = len(self.rules.type_map)
        labels = np.concatenate([frame.arrays[self.frame_label.name] for frame in frames])
        counts = np.stack([np.bincount(frame.types, minlength=num_types) for frame in frames])
        counts = counts * self.rules.has_output[:num_types]
        if self.rules.options.fitting.intensive:
            counts = counts / counts.sum(1, keepdims=True)
        return {
            "frame_fit": _triangle(np.hstack([counts, np.ones((len(frames), 1)), labels])),
            "frame_labels": moments_of(labels / counts.sum(1, keepdims=True)),
        }

    def _atom_labels(self, frames: Sequence[Frame]) -> Arrays:
        """Returns the moments of the atomic labels by type. Atomic energies have a key of their own."""
        frames = [frame for frame in frames if self.atom_label.name in frame.arrays]
        is_energy = self.atom_label.name == "atom_ener"
        if not frames or (is_energy and not self.with_atom_energies):
            return {}
        labels = np.concatenate([frame.arrays[self.atom_label.name] for frame in frames])
        types = np.concatenate([frame.types for frame in frames])
        has_output = self.rules.has_output[types]
        by_type = [moments_of(labels[has_output & (types == t)]) for t in range(len(self.rules.type_map))]
        return {"atom_energies" if is_energy else "atom_labels": np.stack(by_type, 1)}
