"""Samples, their splits, and statistics over them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import torch

from runner.base.moments import merge_moments
from runner.contracts.values import Arrays

if TYPE_CHECKING:
    from runner.contracts.task import Task


@dataclass(frozen=True, kw_only=True)
class Quantity:
    """One input or label of some samples, as `inspect` shows it."""

    name: str
    values: Mapping[int, np.ndarray]
    """By the id of each sample that has it: numbers, with NaN for missing ones, or strings to be counted."""
    unit: str = ""
    stored_as: Sequence[str] = ()
    """Its names in the files."""
    place: Callable[[int, int], str] = lambda index, entry: f"sample {index}, entry {entry}"
    """Where a value lies, from its sample's id and its index in the flattened array."""
    is_screened: bool = True
    """Whether a value far from all others is worth a warning."""


class Source(ABC):
    """Numbered samples. Stateless, blind to ranks, and lazy; it must survive a fork into loader workers."""

    uses_global_rng = False
    """Whether reading draws from the global generators, which are then seeded for each sample."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, ids: Sequence[int]) -> list[Any]:
        """One sample for each id, in any form that the task collates."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A digest that changes with the samples and not with their path. Called once, on rank 0."""

    def sizes(self) -> np.ndarray:
        """(samples,) integers: the atoms, points or cells of each, known without reading it."""
        return np.ones(len(self), dtype=np.int64)

    def costs(self) -> np.ndarray:
        """(samples,) the work for each, in any unit, by which batches are balanced over ranks."""
        return self.sizes()

    def sampling_weights(self) -> np.ndarray | None:
        """(samples,) relative frequencies in training, or None to visit each sample once in a pass."""
        return None

    def sample_spans(self) -> list[tuple[str, range]]:
        """Where its samples lie: resolved paths, and which of each one's. Held-out ones are checked by it."""
        return []

    def files(self) -> Sequence[str | Path]:
        """The files or folders that it reads. A change to any of them stops a run."""
        return []

    def quantities(self, ids: Sequence[int]) -> list[Quantity]:
        """What these samples hold. Without it, `inspect` shows their arrays, and training screens none."""
        return []

    def doubts(self, ids: Sequence[int]) -> list[str]:
        """A line for each likely mistake in these samples, with its place and cure."""
        return []

    def describe(self) -> str:
        """One line for the log."""
        return f"{len(self)} samples"


Purpose = Literal["training", "scoring", "predicting"]
"""Why data is opened: to train or `inspect`, to `evaluate`, or to `predict` or `export`, without labels."""


class Data(ABC):
    """What the `data` config builds: the splits of one data set."""

    takes_purpose: ClassVar[bool] = False
    """Whether the constructor takes the keyword `purpose`, a `Purpose`, besides the keys of its config."""

    train: Source
    """None only with the values of its options' `without_training`."""
    val: Source | None = None
    test: Source | None = None
    """Scored once, at the end, like `val`."""

    @abstractmethod
    def task(self, loss: Any, datasets: Mapping[str, Any]) -> "Task":
        """The task that trains one model with `loss` on `datasets`.

        `datasets` holds this object under the name "", or else all that are mixed with it, by source name.
        """


@dataclass(frozen=True, kw_only=True)
class Statistic:
    """Named arrays measured on pieces of a training source and merged. They must be finite numbers."""

    name: str
    source: Source
    settings: Mapping[str, Any]
    """Everything besides the data that the values depend on, as JSON data: the key in the cache."""
    measure: Callable[[list[Any]], Arrays]
    """From some samples. A key may be left out where they have nothing to say."""
    merge: Callable[[np.ndarray, np.ndarray], np.ndarray] | Mapping[str, Callable[..., np.ndarray]] = (
        merge_moments
    )
    """Joins two values of a key: one function for all keys, or one for each."""
    ids: Sequence[int] | None = None
    """A fixed subset, whatever the seed and layout; None for all samples."""


Statistics = Callable[[Sequence[Statistic]], list[Arrays]]
"""Gives every rank the same values, from the cache or from one pass over the data."""


@dataclass(frozen=True, kw_only=True)
class Draw:
    """What collating needs besides the samples. The keys are seeds, the same at any layout."""

    source: str
    training: bool
    dtype: torch.dtype
    """Of the weights: float32 or float64."""
    update_key: int
    """Shared by all samples of one update. Constant in validation."""
    sample_keys: Sequence[int]
    """One for each sample. In validation it depends on the sample alone."""
    sample_weights: Sequence[float] | None = None
    """With `training.weighting=token`, each sample's size."""
    weighs_labels: bool = False
    """With `training.weighting=label`: each labelled entry weighs the same, whichever sample has it."""
    step: int = 0
    """Updates before this one, for a curriculum. 0 in validation."""
    few_shapes: bool = False
    """Each new shape of the model's inputs costs a CUDA graph, so padding to a few pays."""
