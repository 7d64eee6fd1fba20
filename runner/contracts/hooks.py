"""Defines the optional methods of a task: model checks, prediction, custom logs and the Kalman filter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.base.errors import InputError
from runner.base.seeds import derive_key
from runner.contracts.data import Statistics
from runner.contracts.values import Batch, Forward, Progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Measurement:
    """Describes one scalar observation for the Kalman filter: the mean absolute value of some residuals."""

    kind: str
    """A name such as `e` or `f`. It selects the optimizer's `kf_start_pref_KIND` and `kf_limit_pref_KIND`."""
    residuals: Callable[[Forward, Batch], list[Tensor]]
    """Returns a vector (label − prediction) / normaliser for each sample. It is empty without a label."""


@dataclass(frozen=True)
class Review:
    """Holds what `Task.review` has found out about a trained model."""

    summary: Mapping[str, Any]
    """JSON data, which `summary.json` gets under `review`."""
    figures: "Callable[[], dict[str, Figure]]" = dict
    """Returns Matplotlib figures by name. It is called only if the run writes plots."""


class TaskHooks:
    """Holds the methods of `Task` that few tasks override."""

    inspect_every_steps: int | None = None
    """The number of steps between two calls of `inspect`, or None to never call it."""
    usual_steps = 1
    """The `steps` that `write_predictions` gets if the `predict` command gives none."""

    def cut_batch(self, batch: Batch, positions: list[int], num_samples: int) -> Batch:
        """Returns the samples at `positions` of a collated batch of `num_samples`, on the host.

        The engine needs it if `collate` mixes samples. It then collates the whole batch, and cuts it into
        micro-batches. The default raises an `InputError`, and such a batch is then never split.
        """
        raise InputError(f"{type(self).__name__} cannot cut a collated batch.")

    def check_at_start(self, model: Forward, to_device: Callable[[Batch], Batch]) -> None:
        """Tests the model before a run trains or resumes, and raises an `InputError` if it is unsuitable.

        It runs on all ranks, in evaluation mode and with autograd off.
        """

    def inspect(self, model: Forward, to_device: Callable[[Batch], Batch]) -> dict[str, float]:
        """Checks the model every `inspect_every_steps` steps, starting at step 0, and returns values to log.

        It runs on all ranks, in evaluation mode and with autograd off. It may change the model's buffers, if
        it makes the same change on every rank.
        """
        return {}

    def review(self, load_model: Callable[[], nn.Module]) -> Review | None:
        """Examines the final model of a finished run, for example far from its data, and logs what it finds.

        It runs on rank 0 alone. `load_model` builds the whole model from its file, on the run's device and in
        evaluation mode. An error is reported, and does not fail the run.
        """
        return None

    def adopt(self, model: nn.Module, statistics: Statistics | None) -> None:
        """Sets the task up from a trained model. It replaces `prepare` when there is no training data.

        `statistics` is None for `predict`. See also `Options.without_training`.
        """
        raise InputError(f"{type(self).__name__} needs its training data. Give data.train.")

    def consult(self, others: Sequence[nn.Module]) -> None:
        """Receives further trained models, which form a committee (an ensemble) with the task's own model.

        `predict` calls it before `write_predictions` if the command names several models.
        """
        raise InputError(f"{type(self).__name__} predicts with one model at a time. Name one run.")

    def score_figures(self, scores: Mapping[str, float], source: str) -> "dict[str, Figure]":
        """Returns Matplotlib figures of the last validation's metrics, by name. See also `figures`."""
        return {}

    def write_logs(self, records: Sequence[Mapping[str, Any]], folder: Path) -> None:
        """Writes a log in the field's own format into `folder`, after each validation.

        `records` holds all log entries of the run so far. A later call gets the same entries, plus new ones.
        """

    def residuals(self, model: Forward, batch: Batch) -> list[Tensor]:
        """Returns label − prediction in standardised units: for each sample, a vector of labelled entries.

        Implement it to train with the Kalman filter, `optimizer=lkf`.
        """
        raise InputError(f"optimizer=lkf: {type(self).__name__} gives no residuals. Use another optimizer.")

    def measurements(self, progress: Progress, num_groups: int, group_size: int) -> list[Measurement]:
        """Returns what the Kalman filter observes in one step with `optimizer.rule=deepmd`.

        The default is `num_groups` random groups, of `group_size` entries of each sample's `residuals`.
        """
        generator = np.random.default_rng(derive_key(progress.update_key, "measurements"))
        groups = generator.random((num_groups, group_size))
        return [Measurement("output", partial(self._group_residuals, group)) for group in groups]

    def whole_measurements(self) -> list[Measurement]:
        """Returns what the Kalman filter observes in one step with `optimizer.rule=scaled`.

        Each measurement covers all outputs of its kind. By default all `residuals` are measured twice, which
        lets the rule see whether its first update has helped. The kind `e` marks a total over a whole frame.
        """
        return [Measurement("output", self.residuals)] * 2

    def _group_residuals(self, fractions: np.ndarray, model: Forward, batch: Batch) -> list[Tensor]:
        return pick_rows(self.residuals(model, batch), fractions)


def pick_rows(tensors: Sequence[Tensor], fractions: np.ndarray) -> list[Tensor]:
    """Returns the rows of each tensor that lie at the given `fractions`, in [0, 1), of its length.

    An empty tensor is returned as it is. The host does not wait for the device.
    """
    on_host = np.outer([len(tensor) for tensor in tensors], fractions).astype(np.int64)
    indices = torch.from_numpy(on_host).to(tensors[0].device, non_blocking=True)
    return [
        tensor.index_select(0, rows) if len(tensor) else tensor
        for tensor, rows in zip(tensors, indices, strict=True)
    ]
