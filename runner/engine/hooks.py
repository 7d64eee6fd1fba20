"""What follows each update: shared buffers, callbacks, the weights' average, housekeeping, the profiler."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.config.options import OptionError
from runner.config.settings import Diagnostics
from runner.config.training import Training
from runner.contracts import Outcome, Progress
from runner.engine.objective import seed_alike
from runner.engine.timeline import is_multiple
from runner.parallel.devices import empty_cache, recording_allocations
from runner.parallel.model import ShardedModel
from runner.parallel.shards import full_tensor, local, local_index
from runner.parallel.world import World
from runner.store.tensors import SavedTensors, can_be_saved


class Hook:
    def after_update(self, progress: Progress, outcome: Outcome) -> Mapping[str, float] | None:
        """May return values to log."""
        raise NotImplementedError

    def state(self) -> dict[str, Tensor]:
        """This rank's share of whole tensors. Collective."""
        return {}

    def restore(self, saved: SavedTensors) -> None:
        pass


class WeightAverage(Hook):
    """θ̄ ← d·θ̄ + (1 − d)·θ after each applied update, from the initial weights, on this rank's shards."""

    def __init__(self, model: ShardedModel, decay: float) -> None:
        self._model, self._decay = model, decay
        self._averages = {
            name: shard.clone() for name, shard in zip(model.trainable, self._live(), strict=True)
        }

    def _live(self) -> list[Tensor]:
        return [local(parameter).detach() for parameter in self._model.trainable.values()]

    def after_update(self, progress: Progress, outcome: Outcome) -> None:
        if outcome.applied and self._averages:
            torch._foreach_lerp_(list(self._averages.values()), self._live(), 1 - self._decay)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for live, average in zip(self._live(), self._averages.values(), strict=True):
            spare = live.clone()
            live.copy_(average)
            average.copy_(spare)

    def state(self) -> dict[str, Tensor]:
        return self._model.gather_for_saving(self._averages)

    def restore(self, saved: SavedTensors) -> None:
        for name, shard in self._averages.items():
            shard.copy_(saved.read(name, local_index(self._model.trainable[name])))


class SharedBuffers(Hook):
    """Batch statistics differ between ranks. All go on from those of rank 0, which are the ones saved."""

    def __init__(self, model: ShardedModel) -> None:
        self._model = model

    def after_update(self, progress: Progress, outcome: Outcome) -> None:
        self._model.share_running_buffers()


class UserCallback(Hook):
    def __init__(self, model: ShardedModel, callback: Any, name: str) -> None:
        self.sees_gradients = callable(getattr(callback, "before_step", None))
        if not self.sees_gradients and not callable(getattr(callback, "after_update", None)):
            problem = "needs after_update(model, progress, outcome), or before_step(model, progress)."
            raise OptionError("training.callbacks", callback, problem)
        self._values: Mapping[str, float] = {}
        self._model, self._callback, self._name = model, callback, name
        self.state()  # What cannot be saved is refused now, and after the first update.

    def _call(self, method: str, purpose: str, progress: Progress, *more: Outcome) -> Mapping[str, float]:
        seed_alike(self._model.world, progress, purpose)
        with torch.no_grad():
            return getattr(self._callback, method, lambda *_: {})(self._model.module, progress, *more) or {}

    def before_step(self, progress: Progress) -> None:
        self._values = self._call("before_step", f"{self._name} before", progress)

    def after_update(self, progress: Progress, outcome: Outcome) -> Mapping[str, float] | None:
        values = {**self._values, **self._call("after_update", self._name, progress, outcome)}
        self._values = {}
        if progress.step == 0:
            self.state()
        return {name: float(value) for name, value in values.items()}

    def state(self) -> dict[str, Tensor]:
        state: dict[str, Any] = getattr(self._callback, "state_dict", dict)()
        tensors = {}
        for name, value in state.items():
            with suppress(TypeError, ValueError):
                tensors[name] = (
                    full_tensor(value) if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
                )
            if not can_be_saved(tensors.get(name)):
                problem = "this entry of its state_dict cannot be saved. Give tensors or numbers."
                raise OptionError("training.callbacks", name, problem)
        return tensors if self._model.world.is_main else {}

    def restore(self, saved: SavedTensors) -> None:
        if saved:
            self._callback.load_state_dict(
                {name: t.to(self._model.world.device) for name, t in saved.items()}
            )


class Housekeeping(Hook):
    def __init__(self, training: Training, world: World) -> None:
        self._training, self._world = training, world

    def after_update(self, progress: Progress, outcome: Outcome) -> None:
        if is_multiple(progress.step + 1, self._training.gc_every_steps):
            gc.collect()
        if is_multiple(progress.step + 1, self._training.empty_cache_every_steps):
            empty_cache(self._world.device)


class Profiler(Hook):
    """Writes a trace for each rank, which chrome://tracing and Perfetto open."""

    def __init__(self, options: Diagnostics, folder: Path, world: World, step: int) -> None:
        assert options.profile_steps is not None
        self._steps, self._with_memory = range(*options.profile_steps), options.profile_memory
        self._stem, self._world = folder / f"rank_{world.rank:04d}", world
        self._recording: ExitStack | None = None
        self._before(step)

    def after_update(self, progress: Progress, outcome: Outcome) -> None:
        self._before(progress.step + 1)

    def _before(self, step: int) -> None:
        if step not in self._steps:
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
        recording, self._recording = self._recording, None
        if recording:
            recording.close()
