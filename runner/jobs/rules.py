"""Builds the update rule that the optimizer's config asks for."""

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from runner.base.errors import InputError
from runner.config.options import OptionError
from runner.config.recipes import arguments_of, build, locate
from runner.config.settings import Settings
from runner.contracts import ElementwiseOptimizer, Progress, Task, UpdateRule
from runner.engine.diagnostics import UpdateDiagnostics
from runner.engine.gradient_rule import GradientRule
from runner.engine.kalman_rule import KalmanRule
from runner.engine.scaled_kalman_rule import ScaledKalmanRule
from runner.optim.groups import ParameterGroups
from runner.optim.kalman import LKF
from runner.optim.muon import Muon
from runner.optim.options import LKFOptions
from runner.optim.schedules import Schedule
from runner.parallel.model import ShardedModel
from runner.parallel.optimizer_shards import optimizer_shard

log = logging.getLogger(__name__)


def build_rule(
    settings: Settings,
    model: ShardedModel,
    schedule: Schedule,
    clock_end: int,
    diagnostics: UpdateDiagnostics,
    tasks: Sequence[Task],
    before_step: Sequence[Callable[[Progress], None]],
) -> UpdateRule:
    """Returns a gradient rule around any torch optimizer, or a Kalman rule for LKF.

    `clock_end` is the run's length in the unit that schedules count. `before_step` are the callbacks that see
    the gradients.
    """
    target, options = locate(settings.optimizer["_target_"]), build(arguments_of(settings.optimizer))
    complex_names = [name for name in model.aliases.values() if model.meta_tensors[name].is_complex()]
    if complex_names and inspect.isclass(target) and issubclass(target, LKF | Muon):
        raise InputError(
            f"optimizer: {complex_names[0]} is complex. Use optimizer=adamw, or store real pairs."
        )
    if inspect.isclass(target) and issubclass(target, LKF):
        if before_step or settings.training.places_parameters:
            what = "a callback's before_step" if before_step else "pipeline_parallel or expert_parallel"
            raise InputError(f"optimizer=lkf does not go with {what}. Use another optimizer.")
        shapes = [parameter.shape for parameter in model.trainable.values()]
        kalman = target(shapes, _task_borders(settings, model), **options)
        _refuse_idle_prefactors(kalman.options, tasks)
        log.info(
            "Optimizer: LKF, rule %s, %d blocks of up to %d, %.0f MB a rank. It follows no schedule.",
            kalman.options.rule,
            len(kalman.sizes),
            kalman.block_size,
            kalman.bytes_needed(model.world.size) / 1e6,
        )
        rule = ScaledKalmanRule if kalman.options.rule == "scaled" else KalmanRule
        return rule(model, kalman, diagnostics)
    make = partial(target, lr=schedule.start_lr, **options)
    groups = ParameterGroups(model.aliases, schedule, settings.training)
    _describe_own_schedules(groups, schedule, clock_end)
    _describe_optimizer(make, groups, model)
    is_elementwise = isinstance(target, ElementwiseOptimizer) and target.elementwise
    shard = optimizer_shard(model, settings.training.zero_stage, is_elementwise)
    return GradientRule(model, shard, groups, make, settings.training, diagnostics, before_step)


def _refuse_idle_prefactors(options: LKFOptions, tasks: Sequence[Task]) -> None:
    """Refuses a Kalman prefactor for a kind of measurement that none of the tasks makes."""
    start = Progress(step=0, total_steps=1, lr_ratio=1.0, source="", update_key=0)
    kinds = {measurement.kind for task in tasks for measurement in task.measurements(start, 1, 1)}
    for key, value in options.as_dict().items():
        if "_pref_" in key and value != 1 and key.rpartition("_")[2] not in kinds:
            raise OptionError(f"optimizer.{key}", value, "this run makes no such measurement. Leave it at 1.")


def _describe_own_schedules(groups: ParameterGroups, usual: Schedule, clock_end: int) -> None:
    """Logs, and thereby checks, the schedule of each parameter group that has its own."""
    for index, group in enumerate(groups.groups):
        if group.schedule is not usual:
            key = f"training.parameter_groups.{index}"
            try:
                log.info("Schedule of %s: %s", key, group.schedule.describe(clock_end))
            except OptionError as error:
                raise error.within(key) from error


def _task_borders(settings: Settings, model: ShardedModel) -> set[int]:
    """Returns the indexes of the parameters at which another task's part, or the shared part, begins.

    A covariance block must not span such a border, or an update of one task would move another's head.
    """
    shared = tuple(f"{path}." for path in settings.shared)
    parts = [name.split(".", 2) for name in model.trainable] if settings.tasks else []
    owners = [None if path.startswith(shared) else task for _, task, path in parts]
    return {number for number in range(1, len(owners)) if owners[number] != owners[number - 1]}


def _describe_optimizer(make: Any, groups: ParameterGroups, model: ShardedModel) -> None:
    """Checks and logs the optimizer. It is built over meta tensors, as a rank may hold only some weights."""
    meta_tensors = {name: model.meta_tensors[name].detach() for name in model.aliases.values()}
    try:
        optimizer = make(groups.for_optimizer(meta_tensors))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"optimizer: {make.func.__name__} refuses these parameters or options: {error}"
        ) from error
    routes = optimizer.routes() if isinstance(optimizer, Muon) else {}
    for index, group in enumerate(groups.groups):
        if group.weight_decay and all(routes.get(name) == "adam" for name in group.names):
            problem = "these tensors take the adam route, which has no decay. Route them to adamw."
            raise OptionError(f"training.parameter_groups.{index}.weight_decay", group.weight_decay, problem)
    kinds = Counter(route if isinstance(route, str) else "muon" for route in routes.values())
    tally = ", ".join(f"{count} to {kind}" for kind, count in kinds.items())
    log.info(
        "Optimizer: %s%s", type(optimizer).__name__, f", tensors {tally} (see run.log)" if routes else ""
    )
    for name, route in routes.items():
        log.debug("  %s: %s", name, route if isinstance(route, str) else "muon, {} x ({}, {})".format(*route))
