"""Divides the parameters into groups, and sets each group's learning rate, β₁ and weight decay."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from runner.base.patterns import select
from runner.config.recipes import flatten
from runner.config.training import Training
from runner.optim.cooldown import Cooldown, schedule_point
from runner.optim.options import AdamOptions
from runner.optim.schedules import Schedule, cosine_between, linear_between
from runner.optim.torch_schedule import TorchSchedule, build_schedule


def gives_momentum(optimizer: Mapping[str, Any]) -> bool:
    """Returns whether an optimizer's config sets β₁ or a momentum, which a schedule must then leave alone."""
    if str(optimizer["_target_"]).startswith("runner."):  # Its config spells out every default.
        return optimizer.get("adam_beta1") not in (None, AdamOptions().adam_beta1)
    names = (key.rpartition(".")[2] for key, _, _ in flatten(optimizer))
    return any(re.fullmatch(r"(adam_)?(betas|b(eta)?_?1)|momentum", name) for name in names)


@dataclass(frozen=True)
class Group:
    """The parameters, by name, that share a schedule. A `weight_decay` of None follows the optimizer's."""

    names: list[str]
    schedule: Schedule
    lr_scale: float = 1.0
    weight_decay: float | None = None


class ParameterGroups:
    """The groups of `training.parameter_groups`, and a last one with all other trainable parameters."""

    def __init__(
        self,
        aliases: Mapping[str, str],
        schedule: Schedule,
        training: Training,
        cooldown: Cooldown | None = None,
    ) -> None:
        """Puts each parameter into the first group that matches any of its paths.

        `aliases` maps each path to the parameter's name. `schedule` serves the groups that have none.
        """
        self._training, self._cooldown = training, cooldown
        self._keeps_momentum = False
        self.groups: list[Group] = []
        remaining = dict(aliases)
        for index, rule in enumerate(training.parameter_groups):
            paths = select(remaining, rule.match, f"training.parameter_groups.{index}.match")
            chosen = list(dict.fromkeys(remaining[path] for path in paths))
            own_schedule = build_schedule(rule.schedule) or schedule
            self.groups.append(Group(chosen, own_schedule, rule.lr_scale, rule.weight_decay))
            remaining = {alias: name for alias, name in remaining.items() if name not in chosen}
        self.groups.append(Group(list(dict.fromkeys(remaining.values())), schedule))

    def attach(self, defaults: Mapping[str, Any], keeps_momentum: bool) -> None:
        """Tells the schedules the optimizer's `defaults`, and whether its config gives a momentum."""
        self._keeps_momentum = keeps_momentum
        for group in self.groups:
            if isinstance(group.schedule, TorchSchedule):
                group.schedule.attach(defaults, keeps_momentum)

    def cycles_beta1(self, schedule: Schedule) -> bool:
        """Returns whether `schedule` may set β₁."""
        options = getattr(schedule, "options", None)
        return not self._keeps_momentum or getattr(options, "cycle_momentum", None) == "always"

    def for_optimizer(self, tensors: Mapping[str, torch.Tensor]) -> list[dict[str, Any]]:
        """Returns torch's `param_groups` for this rank's `tensors`. Empty groups are left out."""
        groups = [
            {"params": [(name, tensors[name]) for name in group.names if name in tensors], "index": index}
            for index, group in enumerate(self.groups)
        ]
        return [group for group in groups if group["params"]]

    def schedule(self, optimizer: torch.optim.Optimizer, clock: int, total: int) -> None:
        """Sets the optimizer's hyperparameters for the update at `clock`, in a run of length `total`."""
        clock, total, factor = schedule_point(clock, total, self._cooldown)
        for param_group in optimizer.param_groups:
            group = self.groups[param_group["index"]]
            param_group["lr"] = group.lr_scale * group.schedule.learning_rate(clock, total) * factor
            if isinstance(group.schedule, TorchSchedule):
                param_group.update(group.schedule.other_values(clock, total))
            beta1 = group.schedule.beta1(clock, total) if "betas" in param_group else None
            if beta1 is not None and self.cycles_beta1(group.schedule):
                param_group["betas"] = (beta1, *param_group["betas"][1:])
            if group.weight_decay is not None:
                param_group["weight_decay"] = group.weight_decay
            elif (final := self._training.final_weight_decay) is not None:
                between = cosine_between if self._training.weight_decay_curve == "cosine" else linear_between
                initial = optimizer.defaults["weight_decay"]
                param_group["weight_decay"] = between(initial, final, clock / total)
