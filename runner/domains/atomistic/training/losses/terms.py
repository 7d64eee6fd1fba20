"""A loss is a list of terms. Each compares one label with the model, frame by frame or atom by atom."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from runner.domains.atomistic.config.models import HeadType
from runner.domains.atomistic.data.frames import Field, Frame
from runner.domains.atomistic.graph import GraphRules

BatchValues = Mapping[str, Tensor]
"""A batch's labels, with `num_atoms`, `atom_frame` and the model's `spread`."""

Penalty = Callable[[Tensor], Tensor]

StoredWidth = Callable[[Field], int]
"""The width that the training files give an array; 0 if they lack it."""


@dataclass(frozen=True, kw_only=True)
class Term:
    """Its value is the mean of `cost` over the labelled rows, which are frames or atoms."""

    name: str
    label: Field
    weights: tuple[float, float]
    """At the starting rate, and in the limit."""
    metric: str
    """The scores are `rmse_<metric>` and `mae_<metric>`, of `error`."""
    unit: str = ""
    penalty: Penalty = torch.square
    needs: tuple[Field, ...] = ()
    """Further arrays, without which a frame has no label."""
    is_main: bool = False
    """A head's plain output: scored and plotted wherever it has labels, even if it is not trained."""
    atom_types: tuple[int, ...] | None = None
    """The types whose atoms count, if not all that have an output."""

    @property
    def per_atom(self) -> bool:
        return self.label.per_atom

    @property
    def is_scored(self) -> bool:
        """Whether validation evaluates the term: it is trained, or it is a main output."""
        return any(self.weights) or self.is_main

    def weight(self, lr_ratio: float) -> float:
        start, limit = self.weights
        return limit + (start - limit) * lr_ratio

    def predicted(self, outputs: Mapping[str, Tensor], known: BatchValues) -> Tensor:
        return outputs[self.label.name]

    def error(self, difference: Tensor, known: BatchValues) -> Tensor:
        """(rows, components) in physical units, linear in prediction − label."""
        return difference

    def standardise(self, error: Tensor, known: BatchValues) -> Tensor:
        """The error as the penalty takes it."""
        return error

    def cost(self, error: Tensor, known: BatchValues) -> Tensor:
        """(rows,)"""
        return self.pool(self.penalty(self.standardise(error, known)), known)

    def pool(self, values: Tensor, known: BatchValues) -> Tensor:
        """(rows,) the mean over the components."""
        return values.mean(1)


@dataclass(frozen=True, kw_only=True)
class ExtensiveTerm(Term):
    """For a sum over a frame: the error is given per atom, and its penalty multiplied by N to a power."""

    size_power: int

    def error(self, difference: Tensor, known: BatchValues) -> Tensor:
        return difference / known["num_atoms"]

    def cost(self, error: Tensor, known: BatchValues) -> Tensor:
        return super().cost(error, known) * known["num_atoms"][:, 0] ** self.size_power


def huber(error: Tensor, delta: float) -> Tensor:
    size = error.abs()
    return torch.where(size <= delta, error.square() / 2, delta * (size - delta / 2))


def smooth_absolute(error: Tensor, beta: float) -> Tensor:
    return huber(error, beta) / beta


class Loss(ABC):
    heads: ClassVar[tuple[HeadType, ...]]
    """The heads that it can train."""
    needs_spin: ClassVar[bool] = False
    moves_atoms: ClassVar[bool] = False
    """Whether `corrupt` changes the geometry, and makes the labels."""

    reports = "rmse"
    """The kind of score that the learning curve shows: rmse or mae."""

    @abstractmethod
    def terms(self, rules: GraphRules, stored_width: StoredWidth) -> list[Term]:
        """All its terms, also those of weight zero. The first that has labels is a sweep's objective."""

    def corrupt(self, frame: Frame, key: int) -> Frame:
        """The frame as the model is to see it."""
        return frame
