"""What few tasks need: checks of the model in training, logs in a field's format, Kalman measurements."""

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
    """One scalar observation for the Kalman filter."""

    kind: str
    """Selects the optimizer's prefactors `kf_start_pref_<kind>` and `kf_limit_pref_<kind>`, if any."""
    residuals: Callable[[Forward, Batch], list[Tensor]]
    """For each sample, (label − prediction) / normaliser as a vector; empty where it has no label."""


class TaskHooks:
    inspect_every_steps: int | None = None
    usual_steps = 1
    """What `write_predictions` gets if the command names no `steps`."""

    def check_at_start(self, model: Forward, to_device: Callable[[Batch], Batch]) -> None:
        """Tests the model before a run trains or resumes, and raises an `InputError` if it is unsuitable.

        It runs on all ranks, in evaluation mode and with autograd off.
        """

    def inspect(self, model: Forward, to_device: Callable[[Batch], Batch]) -> dict[str, float]:
        """Checks the model every `inspect_every_steps`, from step 0, and returns values to log.

        It runs on all ranks with autograd off, and may adjust buffers if it does the same on each.
        """
        return {}

    def adopt(self, model: nn.Module, statistics: Statistics | None) -> None:
        """In place of `prepare`, for a trained model and no training data. `predict` gives no statistics."""
        raise InputError(f"{type(self).__name__} needs its training data. Give data.train.")

    def consult(self, others: Sequence[nn.Module]) -> None:
        """Before `write_predictions`: further trained models, which form a committee with its own."""
        raise InputError(f"{type(self).__name__} predicts with one model at a time. Name one run.")

    def score_figures(self, scores: Mapping[str, float], source: str) -> "dict[str, Figure]":
        """Like `figures`, from the last validation's scores."""
        return {}

    def write_logs(self, records: Sequence[Mapping[str, Any]], folder: Path) -> None:
        """After each validation, gets all rows so far, for a log in the field's format. They only grow."""

    def residuals(self, model: Forward, batch: Batch) -> list[Tensor]:
        """For each sample, label − prediction in standardised units: a vector of the labelled entries."""
        raise InputError(f"optimizer=lkf: {type(self).__name__} gives no residuals. Use another optimizer.")

    def measurements(self, progress: Progress, num_groups: int, group_size: int) -> list[Measurement]:
        """What DeePMD's Kalman rule observes in one step: by default, random groups of `residuals`."""
        generator = np.random.default_rng(derive_key(progress.update_key, "measurements"))
        groups = generator.random((num_groups, group_size))
        return [Measurement("output", partial(self._group_residuals, group)) for group in groups]

    def whole_measurements(self) -> list[Measurement]:
        """What the `scaled` rule observes in a step, each of all outputs. The kind `e` is a frame's total."""
        return [Measurement("output", self.residuals)] * 2

    def _group_residuals(self, fractions: np.ndarray, model: Forward, batch: Batch) -> list[Tensor]:
        return pick_rows(self.residuals(model, batch), fractions)


def pick_rows(tensors: Sequence[Tensor], fractions: np.ndarray) -> list[Tensor]:
    """Of each that has any, the rows at these fractions of its length, with no wait for the device."""
    places = torch.from_numpy(np.outer([len(tensor) for tensor in tensors], fractions).astype(np.int64))
    return [
        tensor.index_select(0, own) if len(tensor) else tensor
        for tensor, own in zip(tensors, places.to(tensors[0].device, non_blocking=True), strict=True)
    ]
