"""`train_epoch` and `val_epoch`."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from runner.contracts import Arrays, UpdateRule
from runner.data.loader import Loaded
from runner.engine.hooks import Hook
from runner.engine.monitor import Monitor
from runner.engine.state import RunState
from runner.engine.stopping import Stop, Stopper
from runner.engine.timeline import Timeline
from runner.parallel.devices import seed_generators
from runner.parallel.model import ShardedModel


def train_epoch(
    state: RunState,
    batches: Iterator[Loaded],
    rule: UpdateRule,
    hooks: Iterable[Hook],
    timeline: Timeline,
    monitor: Monitor,
    stopper: Stopper,
) -> Stop | None:
    """Updates until something else is due, the batches end, or the ranks agree to stop."""
    for loaded in monitor.resume(state, batches):
        progress = timeline.progress(state, loaded)
        outcome = rule.update(loaded.stream.task, loaded.pieces, progress)
        for hook in hooks:
            state.note(hook.after_update(progress, outcome) or {})
        assert loaded.request.cursor is not None
        state.cursor = loaded.request.cursor
        monitor.after_update(state, loaded, progress, outcome)
        if stop := stopper.poll(state.step):
            return stop
        if timeline.pauses_at(state):
            break
    return None


def val_epoch(
    model: ShardedModel, batches: Iterable[Loaded], interrupted: Callable[[], object] = lambda: False
) -> Arrays | None:
    """The task's sums over every sample once, the same on all ranks; None if it was interrupted."""
    world = model.world
    totals: dict[str, Tensor] = {}
    with model.evaluating():
        for loaded in batches:
            seed_generators(world.device, loaded.request.update_key)
            for piece in loaded.pieces:
                sums = loaded.stream.task.score_sums(model, model.to_device(piece.batch))
                if not piece.is_filler and world.rank % world.ranks_per_sample == 0:
                    _add(totals, sums)
            if interrupted():
                return None
    merged: dict[str, Tensor] = {}
    for sums in world.host.gather({name: total.cpu() for name, total in totals.items()}):
        _add(merged, sums)
    return {name: total.numpy() for name, total in merged.items()}


def _add(totals: dict[str, Tensor], sums: dict[str, Tensor]) -> None:
    for name, value in sums.items():
        totals[name] = totals.get(name, 0) + torch.as_tensor(value).detach().double()
