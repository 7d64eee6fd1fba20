"""Builds the update rule that the optimizer's config asks for."""

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from runner.base.errors import InputError
from runner.config.options import OptionError
from runner.config.recipes import arguments_of, build, locate
from runner.config.settings import Settings
from runner.contracts import ElementwiseOptimizer, Progress, Task, UpdateRule
from runner.engine.diagnostics import UpdateDiagnostics
from runner.engine.gradient_rule import GradientRule
from runner.engine.kalman_rule import KalmanRule
from runner.engine.scaled_kalman_rule import ScaledKalmanRule
from runner.engine.seeding import seed_everything
from runner.engine.state import RunState
from runner.optim.groups import ParameterGroups, gives_momentum
from runner.optim.kalman import LKF
from runner.optim.layers import roles_in
from runner.optim.muon import Muon
from runner.optim.options import LKFOptions, OneCycleOptions
from runner.optim.saved_state import MakeOptimizer, is_built_in
from runner.optim.schedules import OneCycle, Schedule
from runner.optim.torch_schedule import TorchSchedule
from runner.optim.trial import OptimizerTrial
from runner.parallel.model import ShardedModel
from runner.parallel.optimizer_shards import optimizer_shard

log = logging.getLogger(__name__)


def build_rule(
    settings: Settings,
    model: ShardedModel,
    schedule: Schedule,
    state: RunState,
    diagnostics: UpdateDiagnostics,
    tasks: Sequence[Task],
    before_step: Sequence[Callable[[Progress], None]],
    is_new: bool,
) -> UpdateRule:
    """Returns a gradient rule around any torch optimizer, or a Kalman rule for LKF.

    `before_step` are the callbacks that see the gradients. In a run that `is_new`, a custom optimizer is
    tested. All ranks must call it.
    """
    target = locate(settings.optimizer["_target_"])
    complex_names = [name for name in model.aliases.values() if model.meta_tensors[name].is_complex()]
    if complex_names and inspect.isclass(target) and issubclass(target, LKF | Muon):
        raise InputError(
            f"optimizer: {complex_names[0]} is complex, and {target.__name__} updates only real parameters. "
            "Use optimizer=adamw, or store its real and imaginary parts as real numbers."
        )
    if inspect.isclass(target) and issubclass(target, LKF):
        return _kalman_rule(target, settings, model, state, diagnostics, tasks, before_step)
    make = partial(make_optimizer, model, settings.optimizer, schedule.start_lr)
    groups = ParameterGroups(model.aliases, schedule, settings.training, state.cooldown)
    meta_tensors = {name: model.meta_tensors[name].detach() for name in model.aliases.values()}
    described = _describe_optimizer(settings, make, groups, meta_tensors)
    _describe_own_schedules(groups, schedule, state.schedule_length)
    is_elementwise = isinstance(target, ElementwiseOptimizer) and target.elementwise
    is_muon = is_built_in(target) and isinstance(described, Muon)
    by_entry = described.updated_by_entry() if is_muon else ()
    shard = optimizer_shard(model, settings.training.zero_stage, is_elementwise, by_entry)
    make_trial = None
    if not is_built_in(target):
        device = model.world.device
        all_groups = groups.for_optimizer(meta_tensors)
        make_trial = partial(OptimizerTrial, make, all_groups, device, partial(seed_everything, device))
    gradient_rule = GradientRule(
        model, shard, groups, make, settings.training, diagnostics, before_step, make_trial
    )
    if is_new:
        gradient_rule.check_optimizer()
    return gradient_rule


def _kalman_rule(
    target: type[LKF],
    settings: Settings,
    model: ShardedModel,
    state: RunState,
    diagnostics: UpdateDiagnostics,
    tasks: Sequence[Task],
    before_step: Sequence[Callable[[Progress], None]],
) -> UpdateRule:
    """Returns the rule of the Kalman filter `target`, and refuses what it cannot be combined with."""
    if before_step or settings.training.places_parameters:
        what = "a callback's before_step" if before_step else "pipeline_parallel or expert_parallel"
        raise InputError(f"optimizer=lkf cannot be combined with {what}. Use another optimizer.")
    if settings.training.encoder_parallel:
        raise InputError("optimizer=lkf cannot be combined with encoder_parallel. Use another optimizer.")
    if state.cooldown:
        raise InputError(
            "cooldown: the Kalman filter has no learning rate. Leave it out, and give training.steps. Or "
            "cool down with optimizer=adamw resume.reset_optimizer=true."
        )
    shapes = [parameter.shape for parameter in model.trainable.values()]
    kalman = target(shapes, _task_borders(settings, model), **build(arguments_of(settings.optimizer)))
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


def make_optimizer(
    model: ShardedModel, recipe: Mapping[str, Any], start_lr: float, groups: list[dict[str, Any]]
) -> Any:
    """Builds the optimizer of `recipe` for these parameter groups.

    Its arguments are built anew each time, so that no two optimizers share one, such as a generator.
    """
    optimizer = locate(recipe["_target_"])(groups, lr=start_lr, **build(arguments_of(recipe)))
    # The recipe of a user's subclass has only the keys that the user gave, and its routes stay as they were.
    by_layer, is_ours = recipe.get("route_by_layer"), is_built_in(type(optimizer))
    if isinstance(optimizer, Muon) and (by_layer or is_ours):
        roles = roles_in(model.module, model.aliases, model.meta_tensors) if by_layer else {}
        optimizer.assign_routes(roles, model.meta_tensors if is_ours else None)
    return optimizer


def _refuse_idle_prefactors(options: LKFOptions, tasks: Sequence[Task]) -> None:
    """Refuses a Kalman prefactor for a kind of measurement that none of the tasks makes."""
    start = Progress(step=0, total_steps=1, lr_ratio=1.0, source="", update_key=0)
    kinds = {measurement.kind for task in tasks for measurement in task.measurements(start, 1, 1)}
    for key, value in options.as_dict().items():
        if "_pref_" in key and value != 1 and key.rpartition("_")[2] not in kinds:
            raise OptionError(f"optimizer.{key}", value, "this run makes no such measurement. Leave it at 1.")


def _describe_own_schedules(groups: ParameterGroups, usual: Schedule, clock_end: int) -> None:
    """Checks and logs the schedule of each parameter group that has its own."""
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


def _describe_optimizer(
    settings: Settings, make: MakeOptimizer, groups: ParameterGroups, meta_tensors: Mapping[str, torch.Tensor]
) -> Any:
    """Checks, logs and returns an optimizer over meta tensors, as a rank may hold only some weights."""
    name = settings.optimizer["_target_"].rpartition(".")[2]
    try:
        optimizer = make(groups.for_optimizer(meta_tensors))
    except (TypeError, ValueError) as error:
        raise InputError(f"optimizer: {name} refuses these parameters or options: {error}") from error
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise InputError(f"optimizer: the step of {name} needs a closure. Use an optimizer that needs none.")
    groups.attach(getattr(optimizer, "defaults", {}), gives_momentum(settings.optimizer))
    _refuse_idle_options(settings, groups, optimizer.param_groups[0])
    routes = optimizer.routes() if isinstance(optimizer, Muon) else {}
    for index, group in enumerate(groups.groups):
        if group.weight_decay and all(routes.get(name) == "adam" for name in group.names):
            problem = "these tensors take the adam route, which has no decay. Route them to adamw."
            raise OptionError(f"training.parameter_groups.{index}.weight_decay", group.weight_decay, problem)
    kinds = Counter(route if isinstance(route, str) else "muon" for route in routes.values())
    tally = ", ".join(f"{kind} for {count}" for kind, count in kinds.items())
    note = f" ({tally} tensors, which run.log lists)" if routes else ""
    log.info("Optimizer: %s%s", type(optimizer).__name__, note)
    for name, route in routes.items():
        log.debug("  %s: %s", name, route if isinstance(route, str) else "muon, {} x ({}, {})".format(*route))
    return optimizer


def _refuse_idle_options(settings: Settings, groups: ParameterGroups, entries: Mapping[str, Any]) -> None:
    """Refuses the options that this optimizer or schedule would ignore. `entries` is a parameter group."""
    training = settings.training
    decays = {
        f"training.parameter_groups.{index}.weight_decay": group.weight_decay
        for index, group in enumerate(training.parameter_groups)
    }
    for key, value in (decays | {"training.final_weight_decay": training.final_weight_decay}).items():
        if value and "weight_decay" not in entries:
            raise OptionError(
                key, value, "the optimizer's param_groups have no weight_decay. Leave it unset."
            )
    for schedule in (group.schedule for group in groups.groups):
        if isinstance(schedule, TorchSchedule) and training.clock != "steps":
            raise OptionError(
                "training.clock", training.clock, "torch's schedulers count updates. Use steps."
            )
        if isinstance(schedule, OneCycle) and not ("betas" in entries and groups.cycles_beta1(schedule)):
            for key in ("base_momentum", "max_momentum"):
                if (value := getattr(schedule.options, key)) != OneCycleOptions.defaults()[key]:
                    problem = (
                        "the optimizer has no betas, or its config gives them. Leave this unset, or add "
                        "schedule.cycle_momentum=always."
                    )
                    raise OptionError(f"schedule.{key}", value, problem)
