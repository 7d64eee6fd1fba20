"""Defines the hooks that run after each update, such as the weight average and the user's callbacks."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.config.monitoring import Diagnostics
from runner.config.options import OptionError
from runner.config.training import Training
from runner.contracts import Outcome, Progress
from runner.engine.callback_state import as_tensors, from_tensors
from runner.engine.seeding import seed_all_ranks_alike
from runner.engine.timeline import is_multiple
from runner.parallel.devices import empty_cache, recording_allocations
from runner.parallel.model import ShardedModel
from runner.parallel.shards import local, local_index
from runner.parallel.world import World
from runner.store.tensors import SavedTensors


class Hook:
    """Base class for work that every rank does after each update. Checkpoints hold its state."""

    def after_update(self, progress: Progress, outcome: Outcome) -> Mapping[str, float] | None:
        """Runs after each update, also after a skipped one. It may return values to log."""
        raise NotImplementedError

    def state(self) -> dict[str, Tensor]:
        """Returns the whole tensors that this rank saves. All ranks must call it."""
        return {}

    def restore(self, saved: SavedTensors) -> None:
        """Loads this rank's part of the state. `saved` holds the results of `state` from all ranks."""


class WeightAverage(Hook):
    """Keeps an exponential moving average (EMA) of the trainable weights.

    The average starts at the initial weights. After each applied update, θ̄ ← decay · θ̄ + (1 − decay) · θ.
    Each rank averages its own shards.
    """

    def __init__(self, model: ShardedModel, decay: float) -> None:
        self._model = model
        self._decay = decay
        self._averages = {
            name: shard.clone() for name, shard in zip(model.trainable, self._weights(), strict=True)
        }

    def _weights(self) -> list[Tensor]:
        """Returns this rank's shards of the trainable weights, which share their memory with the model."""
        return [local(parameter).detach() for parameter in self._model.trainable.values()]

    def after_update(self, progress: Progress, outcome: Outcome) -> None:
        if outcome.applied and self._averages:
            torch._foreach_lerp_(list(self._averages.values()), self._weights(), 1 - self._decay)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Gives the model the averaged weights for the duration of a `with` block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for weight, average in zip(self._weights(), self._averages.values(), strict=True):
            spare = weight.clone()
            weight.copy_(average)
            average.copy_(spare)

    def state(self) -> dict[str, Tensor]:
        return self._model.gather_for_saving(self._averages)

    def restore(self, saved: SavedTensors) -> None:
        for name, shard in self._averages.items():
            shard.copy_(saved.read(name, local_index(self._model.trainable[name])))


class SharedBuffers(Hook):
    """Makes the running buffers, such as batch statistics, equal on all ranks.

    These buffers would otherwise differ between the ranks, and a checkpoint holds only those of rank 0.
    """

    def __init__(self, model: ShardedModel) -> None:
        self._model = model

    def after_update(self, progress: Progress, outcome: Outcome) -> None:
        self._model.share_running_buffers()


class UserCallback(Hook):
    """Runs one entry of `training.callbacks`. `runner.contracts.Callback` describes its optional methods.

    The callback runs without autograd, and with the global generators seeded alike on all ranks.
    """

    def __init__(self, model: ShardedModel, callback: Any, name: str) -> None:
        self.sees_gradients = callable(getattr(callback, "before_step", None))
        """Whether the update rule should call `before_step`."""
        self.sees_metrics = callable(getattr(callback, "after_validation", None))
        """Whether the loop should call `after_validation`."""
        self._has_after_update = callable(getattr(callback, "after_update", None))
        if not (self.sees_gradients or self.sees_metrics or self._has_after_update):
            problem = (
                "a callback needs after_update(model, progress, outcome), before_step(model, progress), or "
                "after_validation(model, progress, metrics). Give it one of these methods."
            )
            raise OptionError("training.callbacks", callback, problem)
        self._model = model
        self._callback = callback
        self._name = name
        self._values_to_log: dict[str, float] = {}
        self._asks_to_stop = False
        self.state()  # Refuses a state that cannot be saved.

    def before_step(self, progress: Progress) -> None:
        """Shows the gradients to the callback. What it returns is logged after the update."""
        seed_all_ranks_alike(self._model.world, progress, f"{self._name} before")
        self._values_to_log = self._call("before_step", progress)

    def after_update(self, progress: Progress, outcome: Outcome) -> Mapping[str, float] | None:
        values, self._values_to_log = self._values_to_log, {}
        seed_all_ranks_alike(self._model.world, progress, self._name)
        if self._has_after_update:
            values |= self._call("after_update", progress, outcome)
        if progress.step == 0:
            self.state()  # The first update may have added entries that cannot be saved.
        return {name: float(value) for name, value in values.items()}

    def after_validation(self, progress: Progress, metrics: Mapping[str, float]) -> dict[str, float]:
        """Shows the metrics of a validation to the callback, and returns the values to log with them."""
        seed_all_ranks_alike(self._model.world, progress, self._name)
        values = self._call("after_validation", progress, dict(metrics))
        return {name: float(value) for name, value in values.items()}

    def take_stop_request(self) -> bool:
        """Returns whether the callback has asked to end the run since the last call."""
        asks, self._asks_to_stop = self._asks_to_stop, False
        return asks

    @torch.no_grad()
    def _call(self, method: str, *arguments: Any) -> dict[str, Any]:
        """Calls a method of the callback, notes a request to stop, and returns the values to log."""
        result = getattr(self._callback, method)(self._model.module, *arguments)
        if isinstance(result, Tensor | np.generic) and result.shape == ():
            result = result.item()
        if result is None or isinstance(result, bool):
            self._asks_to_stop |= bool(result)
            return {}
        try:
            return dict(result)
        except (TypeError, ValueError):
            problem = f"{method} must return None, a dict of values to log, or True to end the run."
            raise OptionError("training.callbacks", type(self._callback).__name__, problem) from None

    def state(self) -> dict[str, Tensor]:
        """Returns the callback's `state_dict` as tensors on rank 0."""
        if not hasattr(self._callback, "state_dict"):
            return {}
        tensors = as_tensors(self._callback.state_dict())
        return tensors if self._model.world.is_main else {}

    def restore(self, saved: SavedTensors) -> None:
        if saved:
            self._callback.load_state_dict(from_tensors(saved, self._model.world.device))


class Housekeeping(Hook):
    """Runs Python's garbage collector and empties the device's memory cache, at the configured intervals."""

    def __init__(self, training: Training, world: World) -> None:
        self._training = training
        self._world = world

    def after_update(self, progress: Progress, outcome: Outcome) -> None:
        if is_multiple(progress.step + 1, self._training.gc_every_steps):
            gc.collect()
        if is_multiple(progress.step + 1, self._training.empty_cache_every_steps):
            empty_cache(self._world.device)


class Profiler(Hook):
    """Records the steps in `diagnostics.profile_steps` with `torch.profiler`.

    Each rank writes a trace into `folder`, which chrome://tracing and Perfetto can open. `step` is the step
    at which the run starts or resumes.
    """

    def __init__(self, options: Diagnostics, folder: Path, world: World, step: int) -> None:
        assert options.profile_steps is not None
        self._steps = range(*options.profile_steps)
        self._with_memory = options.profile_memory
        self._stem = folder / f"rank_{world.rank:04d}"
        self._world = world
        self._recording: ExitStack | None = None
        self._start_or_stop(step)

    def after_update(self, progress: Progress, outcome: Outcome) -> None:
        self._start_or_stop(progress.step + 1)

    def _start_or_stop(self, next_step: int) -> None:
        if next_step not in self._steps:
            self.close()
        elif self._recording is None:
            self._stem.parent.mkdir(exist_ok=True)
            profile = torch.profiler.profile(
                record_shapes=True, profile_memory=self._with_memory, acc_events=True
            )
            self._recording = ExitStack()
            self._recording.callback(profile.export_chrome_trace, f"{self._stem}.json")
            self._recording.enter_context(profile)
            if self._with_memory:
                self._recording.enter_context(
                    recording_allocations(self._world.device, self._stem.with_suffix(".pickle"))
                )

    def close(self) -> None:
        """Ends the recording, if there is one, and writes its files."""
        recording, self._recording = self._recording, None
        if recording:
            recording.close()
