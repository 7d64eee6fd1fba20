"""Defines `train_epoch` and `val_epoch`, and the run that they work on.

The command calls these two functions, and so does a user's script. All ranks must make the same calls.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any

from torch import nn

from runner.base.errors import InputError
from runner.config.options import OptionError
from runner.engine import loop
from runner.engine.run import Run
from runner.engine.validation import measure
from runner.jobs.context import Context


class ActiveRun:
    """A run that is open for training. `runner.start` returns one."""

    def __init__(self, context: Context, parts: Run) -> None:
        self._context = context
        self._parts = parts

    @property
    def model(self) -> nn.Module:
        """The module that is trained, on this rank's device."""
        return self._parts.model.module

    @property
    def step(self) -> int:
        """The number of updates so far."""
        return self._parts.state.step

    @property
    def total_steps(self) -> int:
        """The length of the run, in steps. Early stopping shortens it."""
        return self._parts.state.total_steps

    @property
    def finished(self) -> bool:
        """Whether no step is left to make: the run has ended, or has reached one of its stop limits."""
        return self._parts.is_over

    @property
    def rank(self) -> int:
        """The number of this process among those of `torchrun` or `srun`, and otherwise 0."""
        return self._context.world.rank

    @property
    def path(self) -> Path:
        """The run directory."""
        return self._context.directory.path

    @property
    def summary(self) -> dict[str, Any]:
        """The content of `summary.json`. It has the final results once the run is closed."""
        return self._context.directory.summary

    def save(self) -> None:
        """Writes a checkpoint of this step, and waits until it is on the disk."""
        with self._working("save"):
            self._save()

    @contextmanager
    def _working(self, call: str) -> Iterator[None]:
        """Encloses each call that uses the run. The command has its process to itself, and needs nothing."""
        yield

    def _save(self) -> None:
        loop.catch_up(self._parts)
        loop.save_checkpoint(self._parts)
        self._parts.writer.wait()

    def _validate(self) -> dict[str, float]:
        parts = self._parts
        was_due = parts.timeline.validation_due(parts.state)
        loop.catch_up(parts)
        if parts.stop and parts.stop.signal_number:
            return {}
        if was_due:
            return dict(parts.state.scores)
        if (metrics := measure(parts)) is None:
            parts.stop = parts.stopper.poll(self.step)
        return metrics or {}


def train_epoch(run: ActiveRun, steps: int | None = None) -> dict[str, float]:
    """Trains for one pass over the data, or for `steps` updates, and returns the mean of each metric.

    It returns sooner if the run ends or reaches a stop limit. A run that has resumed in the middle of a pass
    completes that pass. Checkpoints and validations that the config schedules are made on the way.

    ```python
    import runner

    with runner.start(runner.compose("training.steps=20", "run_dir=runs/c")) as run:
        while not run.finished:
            train = runner.train_epoch(run, steps=10)
            print(run.step, train["loss"])
    ```

    Args:
        run: The run that `runner.start` has returned.
        steps: The number of updates to make, or None to train to the end of the present epoch.

    Returns:
        `loss`, its terms and the other metrics of the updates, each averaged over these steps.
    """
    _require_run(run, "train_epoch")
    if steps is not None and (isinstance(steps, bool) or not isinstance(steps, Integral) or steps < 1):
        raise OptionError(
            "steps", steps, "give a whole number from 1 up, or None for one pass over the data."
        )
    if run.finished:
        raise InputError(
            f"train_epoch: the run has no step left after step {run.step}. Loop with `while not "
            "run.finished`. To train a run that has ended for longer, start it with resume.extend_to=STEPS."
        )
    with run._working(f"train_epoch(steps={steps})"):
        # A validation that was still due may end the run before any step.
        return {"loss": math.nan} | loop.advance(run._parts, steps)


def val_epoch(run: ActiveRun) -> dict[str, float]:
    """Validates the present weights, and returns the metrics. Without validation data, the result is empty.

    If the config schedules a validation at this step, this call makes it: the metrics are logged, the model
    is ranked among the best, and the callbacks run. At any other step the call leaves no trace in the run. So
    it never changes the result.

    Args:
        run: The run that `runner.start` has returned.
    """
    _require_run(run, "val_epoch")
    with run._working("val_epoch"):
        return run._validate()


def _require_run(run: object, function: str) -> None:
    if not isinstance(run, ActiveRun):
        raise InputError(f"{function} takes the run that runner.start returns, not a {type(run).__name__}.")
