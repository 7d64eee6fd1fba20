"""A graph with its labels, and the comparison of a model's outputs with them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from runner.domains.atomistic.data import HESSIAN, WEIGHTS, Field, Frame
from runner.domains.atomistic.graph import CompactGraph, GraphRules, Tensors
from runner.domains.atomistic.training.losses.terms import BatchValues, Term


class Batch(NamedTuple):
    """One collated micro-batch."""

    graph: CompactGraph
    labels: Tensors
    """The float64 labels, as (frames, width) or (atoms, width), with zeros where there is none.

    If any frame has a weight, `weight/TERM` holds that of each row.
    """
    rows: Tensors
    """For each term, the indices of the frames or atoms that it counts."""
    rows_per_frame: dict[str, tuple[int, ...]]
    """For each term, how many of those rows each frame has."""


def build_batch(
    frames: Sequence[Frame], terms: Sequence[Term], rules: GraphRules, graph: CompactGraph
) -> Batch:
    """Joins the labels of some frames, and finds the rows that each term counts."""
    arrays = {field.name: _stack(frames, field) for field in fields_of(terms)}
    types = np.concatenate([frame.types for frame in frames])
    atom_frame = graph.atom_frame.numpy()
    rows, rows_per_frame = {}, {}
    for term in terms:
        is_counted = np.array([has_labels(frame, term) for frame in frames])
        if term.per_atom:
            is_counted = is_counted[atom_frame] & rules.has_output[types]
            is_counted &= ~np.isnan(arrays[term.label.name][:, 0])
            if term.atom_types is not None:
                is_counted &= np.isin(types, term.atom_types)
        rows[term.name] = torch.from_numpy(np.flatnonzero(is_counted))
        per_frame = (
            np.bincount(atom_frame[is_counted], minlength=len(frames)) if term.per_atom else is_counted
        )
        rows_per_frame[term.name] = tuple(map(int, per_frame))
    labels = {
        name: torch.from_numpy(np.where(np.isnan(values), 0, values)) for name, values in arrays.items()
    }
    if any(field.name in frame.arrays for frame in frames for field in WEIGHTS):
        for term in terms:
            weights = np.array([frame.weight(term.label.name) for frame in frames], dtype=np.float64)
            labels[f"weight/{term.name}"] = torch.from_numpy(
                weights[atom_frame] if term.per_atom else weights
            )
    return Batch(graph, labels, rows, rows_per_frame)


def fields_of(terms: Sequence[Term]) -> list[Field]:
    """Returns all arrays that the terms read, each once."""
    return list(dict.fromkeys(field for term in terms for field in (term.label, *term.needs)))


def has_labels(frame: Frame, term: Term) -> bool:
    """Returns whether a frame has all arrays that a term reads."""
    return all(field.name in frame.arrays for field in (term.label, *term.needs))


def _stack(frames: Sequence[Frame], field: Field) -> np.ndarray:
    """Joins one array of all frames, with NaN for those that lack it. Hessians are padded with zeros."""
    if field == HESSIAN:
        sizes = [3 * len(frame.types) for frame in frames]
        side = max(sizes) if any(field.name in frame.arrays for frame in frames) else 1
        padded = np.zeros((len(frames), side, side))
        for matrix, frame, size in zip(padded, frames, sizes, strict=True):
            if field.name in frame.arrays:
                matrix[:size, :size] = frame.arrays[field.name].reshape(size, size)
        return padded.reshape(len(frames), -1)
    shapes = [(len(frame.types) if field.per_atom else 1, field.width) for frame in frames]
    return np.concatenate(
        [
            frame.arrays[field.name] if field.name in frame.arrays else np.full(shape, np.nan)
            for frame, shape in zip(frames, shapes, strict=True)
        ]
    )


class Comparison:
    """Compares a model's outputs with the labels. Labels are float64, and so is everything computed here."""

    def __init__(self, outputs: Tensors, batch: Batch) -> None:
        self.outputs, self.batch = outputs, batch
        self.known: BatchValues = batch.labels | {
            "num_atoms": batch.graph.num_atoms,
            "atom_frame": batch.graph.atom_frame,
            "spread": outputs["baseline/spread"],
        }

    def baseline(self) -> "Comparison":
        """Returns the comparison for a model that knows only each type's bias, and so has no forces."""
        trivial = {name: torch.zeros_like(values) for name, values in self.outputs.items()}
        for name, values in self.outputs.items():
            if name.startswith("baseline/"):
                trivial[name] = trivial[name.removeprefix("baseline/")] = values
        return Comparison(trivial, self.batch)

    def error(self, term: Term) -> Tensor:
        """Returns a term's prediction − label in physical units, as (all rows, components)."""
        return term.error(term.predicted(self.outputs, self.known) - self.known[term.label.name], self.known)

    def labelled(self, term: Term, values: Tensor) -> Tensor:
        """Picks the rows of `values` that a term counts."""
        return values.index_select(0, self.batch.rows[term.name])

    def by_frame(self, term: Term, values: Tensor) -> Sequence[Tensor]:
        """Splits the rows that a term counts by frame."""
        return self.labelled(term, values).split(self.batch.rows_per_frame[term.name])

    def cost(self, term: Term, error: Tensor) -> Tensor:
        """Returns a term's loss, summed over its rows with their weights."""
        costs = term.cost(error, self.known)
        weights = self.known.get(f"weight/{term.name}")
        return self.labelled(term, costs if weights is None else costs * weights).sum()

    def residuals(self, term: Term) -> Tensor:
        """Returns label − prediction as (all rows, components), scaled so its square has the row's weight."""
        residuals = -self.error(term)
        weights = self.known.get(f"weight/{term.name}")
        return residuals if weights is None else residuals * weights.sqrt()[:, None]

    def by_group(self, term: Term, error: Tensor, groups: Tensor, count: int) -> Tensor:
        """Returns (count, 2): each group's labelled rows, and the sum of their squared errors."""
        squares = self.labelled(term, term.pool(error.square(), self.known))
        both = torch.stack([torch.ones_like(squares), squares], 1)
        return both.new_zeros(count, 2).index_add(0, self.labelled(term, groups), both)

    def moment(self, term: Term, error: Tensor, kind: str) -> Tensor:
        """Returns the sum behind the metric `kind`: of squared errors for rmse, of absolute ones for mae."""
        error = error.detach()
        return self.labelled(
            term, term.pool(error.square() if kind == "rmse" else error.abs(), self.known)
        ).sum()
