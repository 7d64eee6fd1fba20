"""Lets one of torch's learning-rate schedulers, such as `StepLR`, serve as a schedule.

The scheduler drives a stand-in optimizer, and is stepped once after each update, as in a plain PyTorch loop.
A resumed run steps a new scheduler up to its own step, so there is no state to save.
"""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

import torch

from runner.base.heartbeat import beat
from runner.config.options import OptionError
from runner.config.recipes import arguments_of, build, locate
from runner.config.schedulers import is_torch_scheduler, split_start_lr
from runner.optim.options import ConstantOptions
from runner.optim.schedules import Schedule

log = logging.getLogger(__name__)

_LENGTH_ARGUMENTS = ("total_steps", "T_max", "num_training_steps")
_STEPS_COMPARED = 10


def build_schedule(recipe: Any) -> Any:
    """Returns the schedule that a config describes, or None for a config of None."""
    return TorchSchedule(recipe) if is_torch_scheduler(recipe) else build(recipe)


class _StandIn(torch.optim.Optimizer):
    """Holds one parameter group for a scheduler to change."""

    def step(self, closure: Any = None) -> Any:
        """Does nothing. A scheduler expects the call before each of its own steps."""


class TorchSchedule(Schedule[Any]):
    """Gives the values of the torch scheduler that `recipe` describes, as a function of the step."""

    options_class = ConstantOptions

    def __init__(self, recipe: Mapping[str, Any]) -> None:
        self._recipe, start_lr = split_start_lr(recipe)
        super().__init__(start_lr=start_lr)
        self._name = str(recipe["_target_"]).rpartition(".")[2]
        self.attach({}, keeps_momentum=True)

    def attach(self, defaults: Mapping[str, Any], keeps_momentum: bool) -> None:
        """Takes the `defaults` of the real optimizer, which the scheduler may read and change.

        With `keeps_momentum`, a scheduler that could cycle the momentum is told not to.
        """
        self._defaults = {**defaults, "lr": self.start_lr}
        self._cycles_momentum = not keeps_momentum and bool(defaults.keys() & {"betas", "momentum"})
        self._total: int | None = None

    def learning_rate(self, clock: int, total: int) -> float:
        return float(self._group_at(clock, total)["lr"])

    def other_values(self, clock: int, total: int) -> dict[str, Any]:
        """Returns the other entries of a parameter group that the scheduler has set, such as `betas`."""
        group = self._group_at(clock, total)
        return {key: group[key] for key in self._changed}

    def describe(self, total: int) -> str:
        """Steps through the whole run, to raise now any `OptionError` that would come later."""
        if not total:
            return f"{self._name}: no steps"
        steps = range(min(total, _STEPS_COMPARED))
        rates = [self.learning_rate(step, total) for step in steps]
        last = self.learning_rate(total - 1, total)
        self._total = None
        if rates != [self.learning_rate(step, total) for step in steps]:
            raise self._error("its learning rates differ from one call to the next. Seed its random draws.")
        own_start = self._recipe.get("base_lr", self._recipe.get("max_lr", self.start_lr))
        if own_start != self.start_lr:
            log.warning("schedule.start_lr does not reach %s, which has %s instead.", self._name, own_start)
        return f"{self._name}, stepped after each update: {rates[0]:.3g} to {last:.3g}"

    def _group_at(self, clock: int, total: int) -> dict[str, Any]:
        """Returns the stand-in's parameter group after `clock` steps of the scheduler."""
        try:
            if total != self._total or clock < self._clock:
                self._restart(total)
            while self._clock < clock:
                self._optimizer.step()
                self._scheduler.step()
                self._clock += 1
                self._note_changes()
                beat()
        except (TypeError, ValueError, KeyError) as error:
            self._total = None
            raise self._error(
                f"it fails in a run of {total} steps: {str(error).rstrip('.')}. Correct its arguments. It "
                "counts updates and sees one parameter group; give others in training.parameter_groups."
            ) from error
        return self._optimizer.param_groups[0]

    def _restart(self, total: int) -> None:
        self._optimizer = _StandIn([torch.zeros(())], dict(self._defaults))
        self._scheduler = self._build(self._recipe, total)
        self._total = total
        self._clock: int = 0
        self._changed: set[str] = set()
        self._note_changes()

    def _note_changes(self) -> None:
        group = self._optimizer.param_groups[0]
        self._changed |= {key for key, value in self._defaults.items() if group[key] is not value} - {"lr"}

    def _build(self, value: Any, total: int) -> Any:
        """Builds a recipe, and gives the stand-in to each scheduler in it, as in a `SequentialLR`."""
        if isinstance(value, list):
            return [self._build(item, total) for item in value]
        if not is_torch_scheduler(value):
            return build(value)
        target = locate(value["_target_"])
        step = getattr(target, "step", None)
        if step and "metrics" in inspect.signature(step).parameters:
            raise self._error(
                "it follows a validation metric, but a schedule depends on the step alone. Use MultiStepLR "
                "or schedule=wsd, with best.patience to stop on a plateau."
            )
        arguments = {key: self._build(item, total) for key, item in arguments_of(value).items()}
        if "start_lr" in arguments:
            raise self._error("the schedulers inside it share schedule.start_lr. Remove their own.")
        parameters = inspect.signature(target).parameters
        implied: dict[str, Any] = {"base_lr" if "base_lr" in parameters else "max_lr": self.start_lr}
        if "epochs" not in arguments:
            implied |= dict.fromkeys(_LENGTH_ARGUMENTS, max(total, 1))
        unset = (None, inspect.Parameter.empty)
        implied = {k: v for k, v in implied.items() if k in parameters and parameters[k].default in unset}
        if "cycle_momentum" in parameters and not self._cycles_momentum:
            arguments["cycle_momentum"] = False
        return target(self._optimizer, *build(value.get("_args_", [])), **(implied | arguments))

    def _error(self, problem: str) -> OptionError:
        return OptionError("schedule._target_", self._recipe["_target_"], problem)
