"""Gives a fork its parent's optimizer state, or refuses the changed keys that this state does not fit."""

import inspect
import re
from collections.abc import Iterable, Mapping
from functools import partial

import torch

from runner.base.errors import InputError
from runner.config.forks import changed_keys
from runner.config.recipes import locate
from runner.config.settings import Settings
from runner.contracts import UpdateRule
from runner.engine.gradient_rule import GradientRule, OldOptimizer
from runner.engine.state import RunState
from runner.jobs.rules import make_optimizer
from runner.optim.adam import Adam, AdamW
from runner.optim.groups import ParameterGroups, gives_momentum
from runner.optim.handover import needs_reset
from runner.optim.kalman import LKF
from runner.optim.muon import Muon
from runner.optim.saved_state import is_built_in
from runner.optim.torch_schedule import build_schedule
from runner.parallel.model import ShardedModel


def restore_changed_rule(
    rule: UpdateRule,
    saved: Mapping[str, torch.Tensor],
    model: ShardedModel,
    old: Settings,
    new: Settings,
    state: RunState,
) -> None:
    """Gives a fork's `rule` the state that its parent has `saved` in `state`, with the settings `old`.

    The `new` settings take effect. If the state does not fit them, it raises an `InputError`. All ranks must
    call it.
    """
    changed = changed_keys(old, new)
    with model.world.no_timeout.failing_together():
        _refuse_unfit_state(model, old, new, changed)
    if not isinstance(rule, GradientRule):
        return rule.restore(saved)
    pattern = r"optimizer|schedule|training\.(parameter_groups|final_weight_decay)"
    if is_built_in(locate(new.optimizer["_target_"])) or not any(re.match(pattern, key) for key in changed):
        rule.restore(saved)
    else:
        schedule = build_schedule(old.schedule)
        make = partial(make_optimizer, model, old.optimizer, schedule.start_lr)
        groups = ParameterGroups(model.aliases, schedule, old.training, state.cooldown)

        def schedule_last_step(optimizer: torch.optim.Optimizer) -> None:
            groups.attach(getattr(optimizer, "defaults", {}), gives_momentum(old.optimizer))
            groups.schedule(optimizer, max(state.clock_end - 1, 0), max(state.clock_end, 1))

        rule.restore(saved, OldOptimizer(make, groups, schedule_last_step))
    if "training.precision" in changed:
        rule.reset_loss_scale()


def _refuse_unfit_state(model: ShardedModel, old: Settings, new: Settings, changed: Iterable[str]) -> None:
    """Refuses the changes after which an optimizer's saved state would mean something else."""
    before, target = (locate(each.optimizer["_target_"]) for each in (old, new))
    if before is not target and {before, target} != {Adam, AdamW}:
        raise needs_reset(f"the state is that of {old.optimizer['_target_']}")
    fixed = []
    if inspect.isclass(target) and issubclass(target, LKF):
        if key := next((key for key in changed if key.startswith("schedule.")), None):
            raise InputError(
                f"{key} would have no effect: the Kalman filter has no learning rate. Leave it out."
            )
        fixed = [
            "training.freeze",
            *(f"optimizer.{key}" for key in ("rule", "kf_blocksize", "kalman_lambda")),
        ]
    elif not is_built_in(target):
        changes_type = (old.training.precision == "fp64") != (new.training.precision == "fp64")
        fixed = ["training.freeze", *["training.precision"] * changes_type]
    elif issubclass(target, Muon) and old.optimizer != new.optimizer:
        tensors = [
            (name, model.meta_tensors[name].detach()) for name in dict.fromkeys(model.aliases.values())
        ]
        then, now = (
            make_optimizer(model, each.optimizer, 1.0, [{"params": tensors}]).routes() for each in (old, new)
        )
        for name, route in now.items():
            if route != then[name] and {route, then[name]} != {"adam", "adamw"}:
                raise needs_reset(f"{name} takes another route")
    if key := next((key for key in changed if key in fixed), None):
        raise needs_reset(f"the state depends on {key}")
