"""Defines what a data set provides: its samples, its splits, and statistics over them."""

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
    """Holds the values of one input or label, for the `inspect` command and for the search for outliers."""

    name: str
    """The name that `inspect` shows, such as "forces"."""
    values: Mapping[int, np.ndarray]
    """The values of each sample that has this quantity, by sample id.

    They are numbers, with NaN for missing ones, or strings, which are counted.
    """
    unit: str = ""
    """The physical unit, such as "eV"."""
    stored_as: Sequence[str] = ()
    """The names that the quantity has in the data files."""
    place: Callable[[int, int], str] = lambda index, entry: f"sample {index}, entry {entry}"
    """Describes where a value is, given its sample's id and its index in the flattened array."""
    is_screened: bool = True
    """Whether to warn about outliers: values that are far from all others."""


class Source(ABC):
    """Base class for one split of a data set, whose samples are read by id, from 0 to `len(source) - 1`.

    A subclass implements `__len__`, `read` and `fingerprint`. The engine shuffles the ids and assigns them to
    the ranks, so a source keeps no position and knows nothing of ranks. It should read lazily, and must still
    work after the process has forked into loader workers.
    """

    uses_global_rng = False
    """Whether `read` uses the global random generators. If so, the engine seeds them for each sample."""

    evaluation_batch_size: int | None = None
    """The most samples that one rank evaluates at once.

    Set it if this split's samples are far larger than those of training, as long roll-outs are.
    """

    @abstractmethod
    def __len__(self) -> int:
        """Returns the number of samples."""

    @abstractmethod
    def read(self, ids: Sequence[int]) -> list[Any]:
        """Returns one sample for each id, in any form that `Task.collate` accepts."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Returns a digest that changes when the samples change, but not when their files move.

        It is the key of the statistics cache, and it stops a run from resuming on other data. The function
        `fingerprint(settings, files)` computes one. The engine calls this method once, on rank 0.
        """

    def sizes(self) -> np.ndarray:
        """Returns the number of tokens in each sample, as integers of shape (samples,).

        `training.batch_tokens` fills batches by these sizes. They should be known without reading samples.
        """
        return np.ones(len(self), dtype=np.int64)

    def costs(self) -> np.ndarray:
        """Returns the work for each sample, in any unit and of shape (samples,), for `training.balance`."""
        return self.sizes()

    def sampling_weights(self) -> np.ndarray | None:
        """Returns how often training draws each sample, as relative weights of shape (samples,).

        With None, the default, each pass over the data visits every sample once.
        """
        return None

    def sample_spans(self) -> list[tuple[str, range]]:
        """Returns where the samples come from, as pairs of a resolved path and a range of indices in it.

        The engine compares these to warn about validation or test samples that are also trained on.
        """
        return []

    def content_of(self, sample: Any) -> Any:
        """Returns a sample's inputs and labels as plain data: arrays, numbers and text, in any containers.

        The engine compares these to find copies. Override it if `read` gives only references to the samples.
        """
        return sample

    def files(self) -> Sequence[str | Path]:
        """Returns the files or folders that the source reads. A run stops if one of them changes."""
        return []

    def quantities(self, ids: Sequence[int]) -> list[Quantity]:
        """Returns the inputs and labels of these samples, with their names and units.

        If it returns none, `inspect` shows the samples' raw arrays, and training does not look for outliers.
        """
        return []

    def doubts(self, ids: Sequence[int]) -> list[str]:
        """Returns a warning for each likely mistake in these samples, with its place and its cure."""
        return []

    def show(self, index: int) -> str:
        """Returns one sample as text, if it has such a form. `inspect` prints that for the first sample."""
        return ""

    def describe(self) -> str:
        """Returns a one-line description for the log."""
        return f"{len(self)} samples"


Purpose = Literal["training", "scoring", "predicting"]
"""Says why the data is opened. See `Data.takes_purpose`.

It is "training" for a run and for `inspect`, "scoring" for `evaluate`, and "predicting" for `predict` and
`export`, which need no labels.
"""


class Data(ABC):
    """Base class for a data set, which the `data` config names. It holds the splits and creates the task.

    A subclass sets `train`, and optionally `val` and `test`, in its constructor, and implements `task`.
    """

    takes_purpose: ClassVar[bool] = False
    """Whether the constructor takes the keyword `purpose`, a `Purpose`, besides the keys of its config."""

    train: Source
    """The training split. It is None only if the options have the values of `Options.without_training`."""
    val: Source | None = None
    """The validation split, which is evaluated during training and at its end."""
    test: Source | None = None
    """The test split, which is evaluated once, at the end of training."""

    @abstractmethod
    def task(self, loss: Any, datasets: Mapping[str, Any]) -> "Task":
        """Returns the task that trains a model on this data.

        Args:
            loss: The object that the `loss` config has built, or None.
            datasets: `{"": self}`, or with `data=mix`, all data sets of the mix by source name.
        """


@dataclass(frozen=True, kw_only=True)
class Statistic:
    """Describes values to measure on a source before training, such as a mean and a standard deviation.

    The engine calls `measure` on chunks of samples, spread over the ranks, joins the results with `merge`,
    and caches them. All values must be finite numbers. A task asks for them in `Task.prepare`:

    ```python
    import numpy as np

    from runner.contracts import Statistic, deviation, moments_of


    def measure(samples):
        return {"u": moments_of(np.ravel(samples))}


    def mean_and_std(source, statistics):
        (found,) = statistics([Statistic(name="u", source=source, settings={}, measure=measure)])
        return found["u"][1], deviation(found["u"])
    ```
    """

    name: str
    """The name in the log and in the cache."""
    source: Source
    """The split to measure, usually the training split."""
    settings: Mapping[str, Any]
    """Everything besides the data that the values depend on, as JSON data. It is part of the cache key."""
    measure: Callable[[list[Any]], Arrays]
    """Computes named arrays from a list of samples. It may omit a name for which they have no values."""
    merge: Callable[[np.ndarray, np.ndarray], np.ndarray] | Mapping[str, Callable[..., np.ndarray]] = (
        merge_moments
    )
    """Joins the arrays of one name from two chunks. Give one function for all names, or one for each."""
    ids: Sequence[int] | None = None
    """The samples to measure, or None for all. The choice must not depend on the seed or the layout."""


Statistics = Callable[[Sequence[Statistic]], list[Arrays]]
"""The function that `Task.prepare` gets. It returns the merged arrays of each `Statistic` in a list.

The arrays come from the cache, or are measured on the data. They are the same on all ranks.
"""


@dataclass(frozen=True, kw_only=True)
class Draw:
    """Holds what `Task.collate` needs besides the samples, above all the seeds for its random draws.

    The seeds ("keys") are the same at any layout. `derive_key(key, "purpose")` makes further ones.
    """

    source: str
    """The name of the source in `data=mix` that the samples come from, or else the empty string."""
    training: bool
    """Whether the batch is for training, as opposed to validation, testing or prediction."""
    dtype: torch.dtype
    """The dtype of the model's weights, float32 or float64. Use it for floating-point tensors."""
    update_key: int
    """A seed that all samples of one step share. It is constant in validation."""
    sample_keys: Sequence[int]
    """One seed for each sample. In validation, it depends only on the sample."""
    sample_weights: Sequence[float] | None = None
    """With `training.weighting=token`, each sample's weight in the loss (its size). Otherwise None."""
    weighs_labels: bool = False
    """True with `training.weighting=label`: each labelled entry has the same weight, in whichever sample."""
    step: int = 0
    """The number of steps before this one, for a curriculum. It is 0 in validation."""
    few_shapes: bool = False
    """Whether to pad the batch to one of a few shapes, because each shape needs its own CUDA graph."""
    num_slices: int = 1
    """The number of ranks that collate these samples and share their tokens. See `Task.slices_tokens`."""
    slice_index: int = 0
    """The slice of the tokens that this rank keeps, from 0 to `num_slices - 1`."""
