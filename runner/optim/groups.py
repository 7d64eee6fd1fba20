"""Parameter groups, and the rate, momentum and decay that each has at a given moment."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from runner.base.patterns import select
from runner.config.recipes import build
from runner.config.training import Training
from runner.optim.schedules import Schedule, cosine_between, linear_between


@dataclass(frozen=True)
class Group:
    names: list[str]
    schedule: Schedule
    lr_scale: float = 1.0
    weight_decay: float | None = None


class ParameterGroups:
    def __init__(self, aliases: Mapping[str, str], schedule: Schedule, training: Training) -> None:
        """A parameter is matched by any of its paths, and listed under the name that `aliases` gives them."""
        self._training = training
        self.groups: list[Group] = []
        remaining = dict(aliases)
        for index, rule in enumerate(training.parameter_groups):
            paths = select(remaining, rule.match, f"training.parameter_groups.{index}.match")
            chosen = list(dict.fromkeys(remaining[path] for path in paths))
            own_schedule = build(rule.schedule) or schedule
            self.groups.append(Group(chosen, own_schedule, rule.lr_scale, rule.weight_decay))
            remaining = {alias: name for alias, name in remaining.items() if name not in chosen}
        self.groups.append(Group(list(dict.fromkeys(remaining.values())), schedule))

    def for_optimizer(self, tensors: Mapping[str, torch.Tensor]) -> list[dict[str, Any]]:
        """torch's `param_groups` over the given share of the parameters, without the empty ones."""
        groups = [
            {"params": [(name, tensors[name]) for name in group.names if name in tensors], "index": index}
            for index, group in enumerate(self.groups)
        ]
        return [group for group in groups if group["params"]]

    def schedule(self, optimizer: torch.optim.Optimizer, clock: int, total: int) -> None:
        """Sets the optimizer's hyperparameters for the update at `clock`."""
        for values in optimizer.param_groups:
            group = self.groups[values["index"]]
            values["lr"] = group.lr_scale * group.schedule.learning_rate(clock, total)
            if "betas" in values and (beta1 := group.schedule.beta1(clock, total)) is not None:
                values["betas"] = (beta1, *values["betas"][1:])
            if group.weight_decay is not None:
                values["weight_decay"] = group.weight_decay
            elif (final := self._training.final_weight_decay) is not None:
                between = cosine_between if self._training.weight_decay_curve == "cosine" else linear_between
                values["weight_decay"] = between(optimizer.defaults["weight_decay"], final, clock / total)
