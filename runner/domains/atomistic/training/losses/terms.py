"""A loss is a list of terms. Each compares one label with the model, frame by frame or atom by atom."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from runner.domains.atomistic.config.models import HeadType
from runner.domains.atomistic.data import Field, Frame
from runner.domains.atomistic.graph import GraphRules, Tensors

BatchValues = Tensors
"""A batch's labels, with `num_atoms`, `atom_frame` and the model's `spread`."""

Penalty = Callable[[Tensor], Tensor]

StoredWidth = Callable[[str, bool], int]
"""Returns the width of an array in the training files, or 0, given its name and whether it is per atom."""


@dataclass(frozen=True, kw_only=True)
class Term:
    """One term of a loss.

    Its value is the mean of `cost` over the labelled rows, which are frames or atoms.
    """

    name: str
    label: Field
    weights: tuple[float, float]
    """The weight at the starting learning rate, and its limit."""
    metric: str
    """The term's metrics are `rmse_<metric>` and `mae_<metric>`, and measure `error`."""
    unit: str = ""
    penalty: Penalty = torch.square
    needs: tuple[Field, ...] = ()
    """Further arrays, without which a frame has no label."""
    is_main: bool = False
    """Whether this is a head's plain output, which is evaluated and plotted even if it is not trained."""
    is_optional: bool = False
    """Whether the term is left out without a warning if no frame has its labels."""
    atom_types: tuple[int, ...] | None = None
    """The types whose atoms count, if not all that have an output."""

    @property
    def per_atom(self) -> bool:
        """Whether the rows are atoms, and not frames."""
        return self.label.per_atom

    @property
    def is_scored(self) -> bool:
        """Whether validation evaluates the term: it is trained, or it is a main output."""
        return any(self.weights) or self.is_main

    def weight(self, lr_ratio: float) -> float:
        """Returns the weight when the learning rate is `lr_ratio` times its starting value."""
        start, limit = self.weights
        return limit + (start - limit) * lr_ratio

    def predicted(self, outputs: Tensors, known: BatchValues) -> Tensor:
        """Returns the model's counterpart of the label."""
        return outputs[self.label.name]

    def error(self, difference: Tensor, known: BatchValues) -> Tensor:
        """Returns the (rows, components) error in physical units. It is linear in prediction − label."""
        return difference

    def standardise(self, error: Tensor, known: BatchValues) -> Tensor:
        """Returns the error as the penalty takes it."""
        return error

    def cost(self, error: Tensor, known: BatchValues) -> Tensor:
        """Returns the loss of each row."""
        return self.pool(self.penalty(self.standardise(error, known)), known)

    def pool(self, values: Tensor, known: BatchValues) -> Tensor:
        """Returns each row's mean over the components."""
        return values.mean(1)


@dataclass(frozen=True, kw_only=True)
class ExtensiveTerm(Term):
    """A term on a sum over a frame. Its error is per atom, and its penalty is multiplied by N to a power."""

    size_power: int

    def error(self, difference: Tensor, known: BatchValues) -> Tensor:
        return difference / known["num_atoms"]

    def cost(self, error: Tensor, known: BatchValues) -> Tensor:
        return super().cost(error, known) * known["num_atoms"][:, 0] ** self.size_power


def huber(error: Tensor, delta: float) -> Tensor:
    """Returns the Huber function, which is quadratic up to `delta` and linear beyond."""
    size = error.abs()
    return torch.where(size <= delta, error.square() / 2, delta * (size - delta / 2))


def smooth_absolute(error: Tensor, beta: float) -> Tensor:
    """Returns the absolute error, rounded off within `beta` of zero."""
    return huber(error, beta) / beta


class Loss(ABC):
    """The base class of the losses for atoms. It parses the keywords with the options class `_declared`."""

    _declared: ClassVar[Any]
    heads: ClassVar[tuple[HeadType, ...]]
    """The heads that it can train."""
    needs_spin: ClassVar[bool] = False
    moves_atoms: ClassVar[bool] = False
    """Whether `corrupt` changes the geometry, and makes the labels."""

    reports = "rmse"
    """The kind of metric that the learning curve shows: rmse or mae."""

    def __init__(self, **options: Any) -> None:
        self.options = self._declared.parse(options)

    @abstractmethod
    def terms(self, rules: GraphRules, stored_width: StoredWidth) -> list[Term]:
        """Returns all terms, also those of weight zero. The first that has labels is a sweep's objective."""

    def corrupt(self, frame: Frame, seed: int) -> Frame:
        """Returns the frame as the model is to see it. `seed` selects any noise."""
        return frame
