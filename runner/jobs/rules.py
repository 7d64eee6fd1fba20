"""From the optimizer's config to the update rule."""

import inspect
import logging
from collections import Counter
from functools import partial
from typing import Any

import torch

from runner.base.errors import InputError
from runner.base.recipes import arguments_of, build, locate
from runner.base.settings import Settings
from runner.contracts import UpdateRule
from runner.engine.gradient_rule import GradientRule
from runner.engine.kalman_rule import KalmanRule
from runner.engine.probe import Probe
from runner.optim.groups import ParameterGroups
from runner.optim.kalman import LKF
from runner.optim.muon import Muon
from runner.optim.schedules import Schedule
from runner.parallel.model import ShardedModel
from runner.parallel.shares import share_for

log = logging.getLogger(__name__)


def build_rule(settings: Settings, model: ShardedModel, schedule: Schedule, probe: Probe) -> UpdateRule:
    target, options = locate(settings.optimizer["_target_"]), build(arguments_of(settings.optimizer))
    complex_names = [name for name, parameter in model.trainable.items() if parameter.is_complex()]
    if complex_names and inspect.isclass(target) and issubclass(target, LKF | Muon):
        raise InputError(
            f"optimizer: {complex_names[0]} is complex. Use optimizer=adamw, or store real pairs."
        )
    if inspect.isclass(target) and issubclass(target, LKF):
        kalman = target(
            [parameter.shape for parameter in model.trainable.values()],
            _owner_changes(settings, model),
            **options,
        )
        megabytes = kalman.bytes_needed(model.world.size) / 1e6
        log.info(
            "Optimizer: LKF, %d blocks of up to %d, %.0f MB a rank",
            len(kalman.sizes),
            kalman.block_size,
            megabytes,
        )
        return KalmanRule(model, kalman, probe)
    make = partial(target, lr=schedule.start_lr, **options)
    groups = ParameterGroups(model.trainable, schedule, settings.training)
    _describe_optimizer(make, groups, model)
    share = share_for(model, settings.training.zero_stage, getattr(target, "elementwise", False))
    return GradientRule(model, share, groups, make, settings.training, probe)


def _owner_changes(settings: Settings, model: ShardedModel) -> set[int]:
    """A covariance block that spanned two tasks, or a task and what is shared, would move an idle head."""
    shared = tuple(f"{path}." for path in settings.shared)
    parts = [name.split(".", 2) for name in model.trainable] if settings.tasks else []
    owners = [None if path.startswith(shared) else task for _, task, path in parts]
    return {number for number in range(1, len(owners)) if owners[number] != owners[number - 1]}


def _describe_optimizer(make: Any, groups: ParameterGroups, model: ShardedModel) -> None:
    """From an optimizer over stand-ins of all parameters, since this rank's may hold only some."""
    stand_ins = {
        name: torch.empty(p.shape, dtype=p.dtype, device="meta") for name, p in model.trainable.items()
    }
    try:
        optimizer = make(groups.for_optimizer(stand_ins))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"optimizer: {make.func.__name__} refuses these parameters or options: {error}"
        ) from error
    routes = optimizer.routes() if hasattr(optimizer, "routes") else {}
    kinds = Counter(route if isinstance(route, str) else "muon" for route in routes.values())
    tally = ", ".join(f"{count} to {kind}" for kind, count in kinds.items())
    log.info(
        "Optimizer: %s%s", type(optimizer).__name__, f", tensors {tally} (see run.log)" if routes else ""
    )
    for name, route in routes.items():
        log.debug("  %s: %s", name, route if isinstance(route, str) else "muon, {} x ({}, {})".format(*route))
