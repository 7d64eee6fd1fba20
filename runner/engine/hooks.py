"""What follows each update: shared buffers, callbacks, the weights' average, housekeeping, the profiler."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.base.options import OptionError
from runner.base.settings import Diagnostics, Training
from runner.contracts import Outcome, Progress
from runner.engine.objective import seed_alike
from runner.engine.timeline import is_multiple
from runner.parallel.devices import empty_cache, recording_allocations
from runner.parallel.model import ShardedModel
from runner.parallel.shards import assign_owners, join_like, local, own_index, whole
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
        if outcome.applied:
            torch._foreach_lerp_(list(self._averages.values()), self._live(), 1 - self._decay)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        live = [shard.clone() for shard in self._live()]
        torch._foreach_copy_(self._live(), list(self._averages.values()))
        try:
            yield
        finally:
            torch._foreach_copy_(self._live(), live)

    def state(self) -> dict[str, Tensor]:
        parameters, world = self._model.trainable, self._model.world
        owners = assign_owners(parameters, world.size)
        averages = ((name, join_like(shard, parameters[name])) for name, shard in self._averages.items())
        return {name: values for name, values in averages if owners[name] == world.rank}

    def restore(self, saved: SavedTensors) -> None:
        for name, shard in self._averages.items():
            shard.copy_(saved.read(name, own_index(self._model.trainable[name])))


class SharedBuffers(Hook):
    """Batch statistics differ between ranks. All go on from those of rank 0, which are the ones saved."""

    def __init__(self, model: ShardedModel) -> None:
        self._model = model

    def after_update(self, progress: Progress, outcome: Outcome) -> None:
        self._model.world.broadcast(list(self._model.running_buffers().values()))


class UserCallback(Hook):
    def __init__(self, model: ShardedModel, callback: Any, name: str) -> None:
        if not callable(getattr(callback, "after_update", None)):
            raise OptionError("training.callbacks", callback, "needs after_update(model, progress, outcome).")
        self._model, self._callback, self._name = model, callback, name
        self.state()  # What cannot be saved is refused now, and after the first update.

    def after_update(self, progress: Progress, outcome: Outcome) -> Mapping[str, float] | None:
        seed_alike(self._model.world, progress, self._name)
        with torch.no_grad():
            values = self._callback.after_update(self._model.module, progress, outcome)
        if progress.step == 0:
            self.state()
        return {name: float(value) for name, value in (values or {}).items()}

    def state(self) -> dict[str, Tensor]:
        state: dict[str, Any] = getattr(self._callback, "state_dict", dict)()
        tensors = {}
        for name, value in state.items():
            with suppress(TypeError, ValueError):
                tensors[name] = (
                    whole(value) if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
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
