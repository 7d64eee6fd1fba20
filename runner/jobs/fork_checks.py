"""Refuses the changed keys of a fork that would have no effect, or a wrong one."""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from torch import nn

from runner.base.errors import InputError
from runner.base.secrets import without_secrets
from runner.config.binding import ABSENT, NETWORK, differences, refuse_conflicts
from runner.config.check import check_config, complete_part
from runner.config.forks import changed_keys
from runner.config.overrides import apply
from runner.config.recipes import flatten
from runner.config.settings import Settings
from runner.contracts import Recipe, Source, named_tensors
from runner.data.plan import BatchPlan, Cursor
from runner.engine.state import RunState
from runner.engine.timeline import Timeline
from runner.jobs import models
from runner.jobs.context import Context
from runner.jobs.overlap import files_with_spans, shared_places
from runner.jobs.recipes import network_of, prepare_recipe, recipe_of
from runner.jobs.statistics import CachedStatistics
from runner.jobs.workload import Workload, build_workload
from runner.optim.cooldown import schedule_point
from runner.optim.torch_schedule import TorchSchedule, build_schedule
from runner.parallel.world import World
from runner.store.checkpoints import Checkpoint
from runner.store.model_file import mismatches, refuse_mismatches
from runner.store.tensors import checksum

log = logging.getLogger(__name__)

_BATCHES_COMPARED = 100


def _init_from(settings: Settings) -> str:
    return f"start a new run with init_from={settings.fork.parent}"


def _parts(settings: Settings, *kinds: str) -> Any:
    """Returns these parts of each task, machine keys included."""
    tasks = settings.each_task().values()
    return [[without_secrets(getattr(task, kind)) for kind in kinds] for task in tasks]


def _alone(context: Context, settings: Settings) -> Context:
    """Returns a context in which this rank works without the others, and with these settings."""
    return replace(context, settings=settings, world=World(device=context.world.device))


def _workload_if_any(context: Context) -> Workload | None:
    """Opens the parent's data, unless that has been moved or removed."""
    with suppress(InputError, OSError):
        return build_workload(context)
    return None


def changed_splits(
    context: Context,
    parent: Settings,
    workload: Workload,
    statistics: CachedStatistics,
    then: Mapping[str, str] | None,
) -> list[str]:
    """Returns the splits whose samples are not the parent's, whose fingerprints were `then`.

    It refuses files that have changed by themselves. Only rank 0 calls it.
    """
    now = statistics.fingerprints(workload.task_data.values())
    changed = [name for name in {**then, **now} if then.get(name) != now.get(name)] if then else []
    if changed and _parts(parent, "data") == _parts(context.settings, "data"):
        raise InputError(
            f"The data has changed since {context.settings.fork.parent} started: {', '.join(changed)}. "
            "Restore the files. To fork onto other data, give it another path, and name that in the command."
        )
    return changed


def parents_training(context: Context, parent: Settings) -> list[Source]:
    """Returns the parent's training data, as far as it can still be opened."""
    workload = _workload_if_any(_alone(context, parent))
    return [data.splits["train"].source for data in workload.task_data.values()] if workload else []


def refuse_leaks(workload: Workload, before: Sequence[Source], changed: Sequence[str]) -> None:
    """Refuses to hold out places in the files that the parent may have trained on, and the fork does not."""
    for data in workload.task_data.values():
        train = data.splits["train"].source
        for name, split in data.splits.items():
            if name == "train" or data.with_prefix(name) not in changed:
                continue
            # A new file may hold the parent's samples too, at other places.
            divided = files_with_spans([split.source]) & files_with_spans([train]) - files_with_spans(before)
            if divided or shared_places(split.source, before) - shared_places(split.source, [train]):
                raise InputError(
                    f"data.{data.with_prefix(name)}: the parent may have trained on samples that the fork "
                    f"holds out. Name files that it has not seen, with data.{name}=PATH."
                )


def refuse_other_shapes(settings: Settings, checkpoint: Checkpoint, module: nn.Module) -> None:
    """Refuses a model whose tensors are not those of the checkpoint."""
    problems = mismatches(named_tensors(module), checkpoint.tensors.within("model"))
    cure = f"A fork keeps every shape. For another model, {_init_from(settings)} init.strict=false."
    refuse_mismatches(dict(list(problems.items())[:3]), cure)


def refuse_unheeded_options(
    parent: Settings, settings: Settings, checkpoint: Checkpoint, recipe: Recipe, has_new_data: bool
) -> None:
    """Refuses a model option that does not reach the model, and data that changes what the weights mean."""
    saved, recipe = checkpoint.content["model"]["recipe"], json.loads(json.dumps(recipe))
    has_effect = False
    for name, task in settings.each_task().items():
        given, recipes = complete_part(task.model), [recipe_of(each, name) for each in (saved, recipe)]
        asked = {each.key: each for each in differences(complete_part(parent.each_task()[name].model), given)}
        found = {each.key.removeprefix(f"{NETWORK}."): each for each in differences(*recipes)}
        has_effect |= bool(found)
        used = {key: value for key, value, _ in flatten(network_of(recipes[1], given)[0])}
        for key in asked.keys() & used.keys() - found.keys():
            raise InputError(
                f"model.{key}={asked[key].second} would have no effect: the saved model fixes it at "
                f"{used[key]}. Leave it out, or {_init_from(settings)}."
            )
        for key, each in found.items():
            is_binding = not each.rules or each.rules.binds
            if is_binding and key in asked and each.rules:
                log.warning("With model.%s=%s, the saved weights predict something else.", key, each.second)
            elif is_binding and key not in asked and has_new_data:
                raise InputError(
                    f"With this data and loss, the model's {key} is {each.second}, but the weights were "
                    f"trained with {each.first}. Keep the parent's, or {_init_from(settings)}."
                )
    keys = [key for key in changed_keys(parent, settings) if re.match(r"(tasks\.[^.]+\.)?model\b", key)]
    if keys and not has_effect:
        raise InputError(f"{', '.join(keys)} would have no effect: the model stays as it is. Leave it out.")
    if keys and settings.tasks:
        refuse_conflicts(recipe["tasks"], settings.shared)


def refuse_overwritten_tensors(
    context: Context, parent: Settings, checkpoint: Checkpoint, keys: Sequence[str], has_new_samples: bool
) -> None:
    """Refuses `keys` that act through a new model's tensors, since the checkpoint overwrites those.

    It builds the model with the parent's options and with the fork's, and compares the two. Examples are an
    initial scale, and the way in which statistics are measured. Only rank 0 calls it.
    """
    settings = context.settings
    if _parts(parent, "model", "loss", "data") == _parts(settings, "model", "loss", "data"):
        return
    alone, kinds = _alone(context, settings), ["model", "loss"]
    workload = build_workload(alone)
    if not has_new_samples:
        old = _workload_if_any(_alone(context, _with_parts_of(parent, settings, "data")))
        # Data that is drawn otherwise may have other statistics too, but these are not the point of it.
        if old and _are_equal(
            *(_batches(each.plan(settings), Cursor(), _BATCHES_COMPARED) for each in (old, workload))
        ):
            kinds.append("data")
    twin = _alone(context, _with_parts_of(parent, settings, *kinds))
    if twin.settings == settings:
        return
    theirs = _first_tensors(twin, build_workload(twin), checkpoint)
    ours = _first_tensors(alone, workload, checkpoint)
    if name := next((name for name in ours if ours[name] != theirs.get(name)), None):
        raise InputError(
            f"{', '.join(keys) or 'The changed data key'} would not take effect: it decides the initial "
            f"value of {name}, which a fork takes from the checkpoint. Leave it out, or "
            f"{_init_from(settings)}."
        )


def _with_parts_of(parent: Settings, settings: Settings, *kinds: str) -> Settings:
    """Returns the fork's `settings` with these parts of the parent, also in each task."""

    def parts(options: Any) -> dict[str, Any]:
        return {kind: getattr(options, kind) for kind in kinds}

    tasks = {name: replace(task, **parts(parent.tasks[name])) for name, task in settings.tasks.items()}
    return replace(settings, tasks=tasks, **parts(parent))


def _first_tensors(context: Context, workload: Workload, checkpoint: Checkpoint) -> dict[str, str]:
    """Returns a checksum of each tensor that the model has before the checkpoint is loaded."""
    statistics, saved = (
        CachedStatistics(context, workload.watch, may_write=False),
        checkpoint.content["model"],
    )
    recipe = prepare_recipe(context.settings, workload.members, statistics, saved["origins"], saved["recipe"])
    module, _ = models.build_alone(context, workload.members, recipe, is_whole=True)
    return {name: checksum("", {"": tensor}) for name, tensor in named_tensors(module).items()}


def refuse_idle_keys(workload: Workload, timeline: Timeline, state: RunState, parent: Settings) -> None:
    """Refuses a key of the schedule or the batches that changes no step which is still to come."""
    settings = timeline.settings
    changed = changed_keys(parent, settings)
    for key, old in changed.items():
        is_of_schedule = key.startswith("schedule.") and "schedule._target_" not in changed
        if old == ABSENT or not (is_of_schedule or re.match(r"training\.(batch_|rampup)", key)):
            continue
        try:
            without = check_config(apply(settings.as_dict(), {key: old}))
            if is_of_schedule:
                futures = [_rates(each, timeline, state) for each in (settings, without)]
            else:
                plans = timeline.plan, workload.plan(without)
                futures = [_batches(plan, state.cursor, state.total_steps) for plan in plans]
            is_idle = _are_equal(*futures)
        except InputError:  # The other changes need this one.
            continue
        if is_idle:
            raise InputError(
                f"{key} would have no effect: from step {state.step} on, it changes no "
                f"{'learning rate' if is_of_schedule else 'batch'}. Keep it at "
                f"{'null' if old is None else old}, fork from another step, or {_init_from(settings)}."
            )


def _batches(plan: BatchPlan, cursor: Cursor, last_step: int) -> Iterator[Any]:
    return ((source, ids.tobytes()) for source, ids, _ in plan.batches(cursor, last_step))


def _rates(settings: Settings, timeline: Timeline, state: RunState) -> Iterator[Any]:
    """Yields what the schedule of `settings` sets in the remaining steps, taken to be of equal length."""
    schedule = build_schedule(settings.schedule)
    if isinstance(schedule, TorchSchedule):
        schedule.attach({"betas": (0.9, 0.999)}, keeps_momentum=False)
    first, steps = timeline.clock(state.cursor), state.total_steps - state.step
    for clock in (first + step * (state.clock_end - first) // steps for step in range(steps)):
        clock, total, _ = schedule_point(clock, state.clock_end, state.cooldown)
        others = schedule.other_values if isinstance(schedule, TorchSchedule) else schedule.beta1
        yield schedule.learning_rate(clock, total), others(clock, total)


def _are_equal(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return all(ours == theirs for ours, theirs in zip_longest(first, second))
