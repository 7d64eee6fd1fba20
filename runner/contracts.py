"""All that the engine knows of a domain: its data, its task, and the rule that updates the weights.

A model is any `nn.Module`. It, or any module inside it, may list its repeated blocks as name patterns, such
as `repeated_blocks = ("blocks.*",)`, where `*` stands for one part of a name. Those are sharded and
recomputed one by one, so every forward pass must call them all. A model that differentiates inside its
forward pass (forces) sets `repeated_blocks = None`, and is sharded as a whole.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from runner.base.errors import InputError
from runner.base.keys import derive_key
from runner.base.moments import merge_moments

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = [
    "Arrays",
    "Batch",
    "Callback",
    "Data",
    "Draw",
    "Forward",
    "Measurement",
    "Member",
    "Outcome",
    "Piece",
    "Progress",
    "Recipe",
    "Source",
    "Statistic",
    "Statistics",
    "Task",
    "UpdateRule",
    "named_tensors",
    "sample_losses",
]

Batch = Any
"""Dicts, lists and named tuples. Leaves with a method `to` are moved to the device; the others stay."""

Recipe = dict[str, Any]
"""JSON data that builds an object: a `_target_` and its arguments, which may be recipes themselves."""

Arrays = dict[str, np.ndarray]

Forward = Callable[..., Any]
"""The model as a task sees it: only to be called. Autocast and sharding happen inside the call."""


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers; one that is shared appears once, under its first name."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor))
    return dict(first_names.values())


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

    def describe(self) -> str:
        """One line for the log."""
        return f"{len(self)} samples"


class Data(ABC):
    """What the `data` config builds: the splits of one data set."""

    train: Source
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


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Where the run stands before an update."""

    step: int
    total_steps: int
    lr_ratio: float
    """The scheduled rate over `schedule.start_lr`."""
    source: str
    update_key: int
    clock: int = 0
    clock_end: int = 0
    """What schedules count (steps, samples or tokens): how many so far, and how many in the whole run."""


@dataclass(frozen=True)
class Measurement:
    """One scalar observation for the Kalman filter."""

    kind: str
    """Selects the optimizer's prefactors `kf_start_pref_<kind>` and `kf_limit_pref_<kind>`, if any."""
    residuals: Callable[[Forward, Batch], list[Tensor]]
    """For each sample, (label − prediction) / normaliser as a vector; empty where it has no label."""


@dataclass(frozen=True)
class Member:
    """One of several tasks."""

    task: "Task"
    model: Recipe
    """Its config, as `prepare` will get it."""
    probability: float


class Task(ABC):
    """How a model learns from, and is scored on, one kind of sample.

    Everything is a sum over samples, so that cutting a batch into pieces changes nothing. A task keeps no
    state that changes in training. On each batch it calls the model equally often on every rank.
    """

    objective: str
    """The score that a sweep minimises."""

    num_examples = 0
    """How many validation samples `figures` wants."""

    inspect_every_steps: int | None = None

    has_output_bias = False
    """Whether `fit_bias` can set and change one."""

    weighs_tokens = False
    """Whether it can honour `Draw.sample_weights`."""

    def join(self, name: str, members: Mapping[str, "Member"], shared: Sequence[str]) -> None:  # noqa: B027
        """Among several tasks, comes before any `prepare`, with all of them, this one included.

        The modules at the paths `shared` must get the same sizes and buffers from every task.
        """

    def read_foreign(self, content: Any) -> tuple[Recipe, dict[str, Tensor]] | None:
        """The recipe and weights in what `torch.load` gave for another trainer's checkpoint, if it is one."""
        return None

    def continue_from(self, model: Recipe, origin: Recipe, keep_architecture: bool) -> Recipe:
        """The model config to `prepare`, given the recipe, from `prepare`, of the model it will start from.

        Sizes that the data would decide must follow `origin` wherever its weights depend on them.
        """
        return origin if keep_architecture else model

    def pin_sizes(self, model: Recipe, saved: Recipe) -> Recipe:
        """The model config for scoring a saved model: sizes that held-out data decides stay as saved."""
        return model

    def adapt_weights(
        self, weights: dict[str, Tensor], origin: Recipe, model: nn.Module
    ) -> dict[str, Tensor]:
        """Re-indexes the tables of `origin`'s weights by name. New entries keep their values in `model`."""
        return weights

    def fit_bias(self, model: nn.Module, mode: str, fresh: Collection[str] = ()) -> None:  # noqa: B027
        """Fits the output bias of a whole, unsharded model to the training data, on the model's device.

        `set` fits the labels, and `change` what the model misses of them. `auto` follows `init_from`, where
        `fresh` names the tensors that were not loaded.
        """

    def prepare(self, model: Recipe, statistics: Statistics) -> Recipe:
        """Obtains the statistics and returns the whole model's recipe: sizes filled in, normaliser around."""
        return model

    def initialise(self, model: nn.Module) -> None:  # noqa: B027
        """Writes the statistics into the buffers of a new model. Saved weights are loaded after this."""

    def load_pretrained(self, model: nn.Module) -> None:  # noqa: B027
        """Loads weights that the model's own options name: after `initialise`, at a first start only."""

    @abstractmethod
    def collate(self, samples: list[Any], draw: Draw) -> Batch:
        """Joins samples on the host, perhaps in a loader worker."""

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, float]:
        """The divisor of each loss term, from the labels of a batch on the host. Absent means 0."""

    @abstractmethod
    def loss_weights(self, progress: Progress) -> dict[str, float]:
        """Every term's weight. The loss is Σ weight · sum / count, over the whole update."""

    @abstractmethod
    def loss_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        """The terms as scalar sums, from one call of the model and with no wait for the device."""

    @abstractmethod
    def score_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        """float64 tensors that add over batches. Called in evaluation mode, with autograd off."""

    @abstractmethod
    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        """Scores in physical units, beside those of a trivial baseline."""

    def examples(self, model: Forward, batch: Batch) -> list[Any]:
        """For each sample, what `figures` shows of it, as NumPy data."""
        return []

    def figures(self, examples: list[Any], source: str) -> "dict[str, Figure]":
        """Pictures for `plots/` and TensorBoard, by name."""
        return {}

    def inspect(self, model: Forward, to_device: Callable[[Batch], Batch]) -> dict[str, float]:
        """Checks the model every `inspect_every_steps`, from step 0, and returns values to log.

        It runs on all ranks with autograd off, and may adjust buffers if it does the same on each.
        """
        return {}

    def write_logs(self, records: Sequence[Mapping[str, Any]], folder: Path) -> None:  # noqa: B027
        """Writes the rows of `metrics.jsonl` again in the field's own format, after each validation."""

    def write_predictions(
        self, model: Forward, to_device: Callable[[Batch], Batch], source: str, stem: Path, steps: int
    ) -> Path:
        """Predicts the validation split, `steps` ahead, into `stem` plus the format's suffix."""
        raise InputError(f"{type(self).__name__} has no file format for predictions.")

    def residuals(self, model: Forward, batch: Batch) -> list[Tensor]:
        """For each sample, label − prediction in standardised units: a vector of the labelled entries."""
        raise InputError(f"optimizer=lkf: {type(self).__name__} gives no residuals. Use another optimizer.")

    def measurements(self, progress: Progress, num_groups: int, group_size: int) -> list[Measurement]:
        """What the Kalman filter observes in one step: by default, random groups of `residuals`."""
        generator = np.random.default_rng(derive_key(progress.update_key, "measurements"))
        groups = torch.from_numpy(generator.random((num_groups, group_size)))
        return [Measurement("output", partial(self._group_residuals, group)) for group in groups]

    def _group_residuals(self, fractions: Tensor, model: Forward, batch: Batch) -> list[Tensor]:
        return [
            residual[(fractions * len(residual)).long()] if len(residual) else residual
            for residual in self.residuals(model, batch)
        ]


def sample_losses(loss: Callable[[Any, Any], Tensor], prediction: Any, target: Any) -> Tensor:
    """(samples,) from any `loss(prediction, target)`.

    A loss that keeps the sample axis is averaged over its other axes, without the class labels that it
    ignores. One that returns a single number is called for each sample in turn, since nothing says how it
    joined them.
    """
    values = loss(prediction, target)
    has_classes = isinstance(target, Tensor) and target.dtype == torch.long and target.shape == values.shape
    if has_classes and values.ndim > 1:
        # How much padding a sample has depends on the others in its micro-batch.
        ignored = getattr(loss, "ignore_index", getattr(loss, "keywords", {}).get("ignore_index", -100))
        return values.flatten(1).sum(1) / (target != ignored).flatten(1).sum(1).clamp_min(1)
    if values.ndim:
        return values.reshape(len(values), -1).mean(1)
    count = len(tree_leaves(target)[0])
    pairs = (tree_map_only(Tensor, itemgetter(slice(i, i + 1)), (prediction, target)) for i in range(count))
    return torch.stack([loss(*pair) for pair in pairs])


@dataclass(frozen=True)
class Piece:
    """One micro-batch. A filler keeps an idle rank in step with the others, and weighs nothing."""

    batch: Batch
    counts: Mapping[str, float]
    is_filler: bool


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What one update did, the same on all ranks."""

    values: dict[str, float]
    """`loss`, each term that had labels as `loss/<term>`, and the rule's own figures."""
    applied: bool = True
    is_nan: bool = False
    """Skipped for a reason other than the loss scale."""


class Callback(Protocol):
    """Called on every rank after each update. With `state_dict` and `load_state_dict`, it is checkpointed.

    Its state is a flat dict of tensors, the same on all ranks. At stages 2 and 3, parameters are DTensors.
    """

    def after_update(
        self, model: nn.Module, progress: Progress, outcome: Outcome
    ) -> Mapping[str, float] | None:
        """May return values to log."""


class UpdateRule(Protocol):
    """Turns one batch into new weights."""

    def update(self, task: Task, pieces: Sequence[Piece], progress: Progress) -> Outcome:
        """Called on all ranks with equally many pieces."""

    def state_bytes(self) -> int:
        """The memory that this rank's state takes."""

    def reset(self) -> None:
        """Forgets what earlier updates taught it."""

    def state(self) -> dict[str, Tensor]:
        """This rank's share of the state: whole tensors, under names that no layout changes. Collective."""

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """Takes what this rank needs from all ranks' shares together."""
