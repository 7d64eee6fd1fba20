"""`train_epoch` and `val_epoch`."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from runner.contracts import Arrays, UpdateRule
from runner.data.loader import RankBatch
from runner.engine.hooks import Hook
from runner.engine.monitor import Monitor
from runner.engine.state import RunState
from runner.engine.stopping import Stop, Stopper
from runner.engine.timeline import Timeline
from runner.parallel.devices import seed_generators
from runner.parallel.model import ShardedModel


def train_epoch(
    state: RunState,
    batches: Iterator[RankBatch],
    rule: UpdateRule,
    hooks: Iterable[Hook],
    timeline: Timeline,
    monitor: Monitor,
    stopper: Stopper,
) -> Stop | None:
    """Updates until something else is due, the batches end, or the ranks agree to stop."""
    for rank_batch in monitor.resume(state, batches):
        progress = timeline.progress(state, rank_batch)
        outcome = rule.update(rank_batch.data.task, rank_batch.pieces, progress)
        for hook in hooks:
            state.note(hook.after_update(progress, outcome) or {})
        assert rank_batch.request.cursor is not None
        state.cursor = rank_batch.request.cursor
        monitor.after_update(state, rank_batch, progress, outcome)
        if stop := stopper.poll(state.step):
            return stop
        if timeline.pauses_at(state):
            break
    return None


def val_epoch(
    model: ShardedModel, batches: Iterable[RankBatch], interrupted: Callable[[], object] = lambda: False
) -> Arrays | None:
    """The task's sums over every sample once, the same on all ranks; None if it was interrupted."""
    world = model.world
    totals: dict[str, Tensor] = {}
    with model.evaluating():
        for rank_batch in batches:
            seed_generators(world.device, rank_batch.request.update_key)
            for piece in rank_batch.pieces:
                sums = rank_batch.data.task.score_sums(model, model.to_device(piece.batch))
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
