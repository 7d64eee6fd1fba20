"""Defines the task, which says how a model is trained and evaluated on one kind of sample."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor, nn

from runner.base.errors import InputError
from runner.contracts.data import Draw, Statistics
from runner.contracts.fine_tuning import FineTuning
from runner.contracts.hooks import TaskHooks
from runner.contracts.losses import Coupling
from runner.contracts.values import Arrays, Batch, Forward, Progress, Recipe

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Task(FineTuning, TaskHooks, ABC):
    """Base class for the training logic of a domain: batches, the loss, metrics and predictions.

    A subclass sets `objective`, and implements `collate`, `counts`, `loss_weights`, `loss_from`, `score_sums`
    and `scores`. All other methods are optional.

    The engine splits each batch over ranks and micro-batches. For that to change nothing, follow these rules:

    - Return losses and metrics as *sums* over the samples, never as means. The engine adds the sums of all
      micro-batches, and divides the loss terms by the total `counts`.
    - Keep no state that changes during training, and take random numbers only from the seeds in `Draw`.
    - For each batch, call the model the same number of times on every rank.

    Before the first update, the engine tests that the loss of a few samples is a sum. The command `check`
    tests the other rules.

    Several methods share two arguments. `source` is the name of a source in `data=mix`, or else the empty
    string. `to_device` is a function that moves a batch from the host to the model's device.

    When a run starts, the engine calls these methods in this order, each only where it applies:

    1. `read_foreign`, `continue_from`, `pin_sizes` and `join`;
    2. `prepare`, after which it builds the model, and `initialise`;
    3. `load_pretrained`, `adapt_weights`, `changed_options` and `start_bias`.

    A run that resumes from a checkpoint skips `read_foreign` and the third group.
    """

    objective: str
    """The name of the main metric, which is a key of `scores`. It is the default of `best.score`."""

    higher_is_better: bool | None = None
    """Whether a higher `objective` is better. With None, it is minimised."""

    num_examples = 0
    """The number of validation samples that `figures` should get."""

    weighs_tokens = False
    """Whether the task supports `training.weighting=token`, by applying `Draw.sample_weights`."""

    weighs_labels = False
    """Whether the task supports `training.weighting=label`, by following `Draw.weighs_labels`."""

    slices_tokens = False
    """Whether `collate` follows `Draw.num_slices`, for context parallelism with a `Sliceable` model.

    The counts, loss sums and score sums of the slices must add up to those of the whole samples.
    """

    uses_update_sum = False
    """Whether the loss calls `sum_over_update`. With micro-batches, that costs a second forward pass."""

    logged_sums: tuple[str, ...] = ()
    """The names in the result of `loss_from` that are not loss terms, but sums for `logged_values`."""

    sample_coupling = Coupling()
    """How the samples of a batch depend on each other. The engine tests custom parts, and sets this."""

    seed = 0
    """The run's seed, which the engine sets. Use it in methods that get no `Draw`."""

    def prepare(self, model: Recipe, statistics: Statistics) -> Recipe:
        """Returns the recipe of the whole model. It is called at every start, before the model is built.

        Override it to measure the training data, to fill in the sizes that depend on the data, and to wrap
        the network, for example in a normaliser. A wrapper holds the network under the key `network`.

        Args:
            model: The `model` config.
            statistics: Returns the values of a list of `Statistic`, measured or from the cache.
        """
        return model

    def initialise(self, model: nn.Module) -> None:
        """Writes the statistics into the buffers of a newly built model, before saved weights are loaded."""

    @abstractmethod
    def collate(self, samples: list[Any], draw: Draw) -> Batch:
        """Joins samples from `Source.read` into a micro-batch on the host. The engine moves it to the device.

        It may run in a loader worker, so it must not change the task.
        """

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, float]:
        """Returns the divisor of each loss term for this batch, such as its number of labelled entries.

        It gets the batch on the host, in training only, and without the model. A missing term counts as 0.
        """

    @abstractmethod
    def loss_weights(self, progress: Progress) -> dict[str, float]:
        """Returns the weight of every loss term at this step.

        The loss is the sum over the terms of weight × sum / count, where each term's sum and count are added
        over all ranks and micro-batches.
        """

    def inputs(self, batch: Batch) -> Any:
        """Returns the model's arguments. The default is the batch itself.

        A dict is passed as keyword arguments, and a list or a plain tuple as positional arguments. Anything
        else, including a named tuple, is passed as one argument.
        """
        return batch

    def loss_from(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        """Returns each loss term, summed over the batch, as a scalar tensor. `output` is the model's output.

        Avoid anything that waits for the device, such as `.item()`.
        """
        raise InputError(f"{type(self).__name__} needs a method loss_from, or else loss_sums.")

    def loss_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        """Calls the model and returns the sum of each loss term, using `inputs` and `loss_from`.

        To call the model several times, override this method instead of those two. All ranks must make the
        same number of calls.
        """
        return self.loss_from(self.call(model, batch), batch)

    def logged_values(self, sums: Arrays) -> dict[str, float]:
        """Returns further values to log in training, given the totals of `logged_sums` over one update.

        A log entry has the mean of each value over its updates. The Kalman filter logs none.
        """
        return {name: float(total) for name, total in sums.items()}

    def call(self, model: Forward, batch: Batch) -> Any:
        """Calls the model with `inputs(batch)`, and returns its output."""
        inputs = self.inputs(batch)
        if isinstance(inputs, Mapping):
            return model(**inputs)
        return model(*inputs) if type(inputs) in (tuple, list) else model(inputs)

    @abstractmethod
    def score_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        """Returns the sums from which `scores` computes the metrics, as float64 tensors of fixed shapes.

        The engine adds them over all batches of a split. It runs in evaluation mode, with autograd off.
        """

    @abstractmethod
    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        """Returns the metrics by name, given the totals of `score_sums` over a whole split.

        Give them in physical units, and include those of a trivial baseline for comparison.
        """

    def metric_direction(self, metric: str) -> Literal["min", "max"] | None:
        """Returns whether a lower or a higher value of a metric of `scores` is better, or None if unknown."""
        if metric == self.objective and self.higher_is_better is not None:
            return "max" if self.higher_is_better else "min"
        return "min" if "loss" in metric.split("/") else None

    def output_and_target(self, output: Any, batch: Batch) -> tuple[Any, Any]:
        """Returns the prediction and the target that the config's `metrics` get.

        `output` is what the model has returned in its last call within `score_sums`.
        """
        raise InputError(
            f"metrics: {type(self).__name__} computes its metrics itself. Leave `metrics` empty, or give the "
            "task a method output_and_target."
        )

    def examples(self, model: Forward, batch: Batch) -> list[Any]:
        """Returns one entry for each sample of the batch, with the NumPy data that `figures` plots."""
        return []

    def figures(self, examples: list[Any], source: str) -> "dict[str, Figure]":
        """Returns figures of the entries from `examples`, by name, for `plots/` and TensorBoard."""
        return {}

    def write_predictions(
        self, model: Forward, to_device: Callable[[Batch], Batch], source: str, stem: Path, steps: int
    ) -> Path | None:
        """Writes the `predict` command's output for the validation split, and returns the file's path.

        If it returns None, the default, the engine writes the output of `call` for each sample instead.

        Args:
            model: The trained model. Autograd is off.
            to_device: Moves a batch from the host to the model's device.
            source: The source in `data=mix` to predict, or else the empty string.
            stem: The path to write to, without a suffix. Add the suffix of your format.
            steps: The number of time steps to predict ahead, where that applies.
        """
        return None
