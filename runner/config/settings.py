"""The config keys that belong to no model, loss, optimizer or data."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from runner.config.options import REQUIRED, OptionError, Options, option
from runner.config.training import Training


class Checkpointing(Options):
    every_steps: int | None = option(500, "Updates between checkpoints; null: on leaving only.", minimum=1)
    every_minutes: float | None = option(None, "Also saves this long after the last checkpoint.", above=0)
    keep: int | None = option(3, "How many of the newest to keep; null keeps all.", minimum=1)


class Validation(Options):
    every_steps: int | None = option(
        None, "Updates between validations; null: each epoch. The end is always validated.", minimum=1
    )
    max_samples: int | None = option(
        None, "Validates on a fixed subset of this size during the run, and on all at its end.", minimum=1
    )
    sanity_batches: int = option(2, "Validation batches tried before training.", minimum=0)


class Logging(Options):
    every_steps: int = option(100, "Updates between rows of `metrics.jsonl`.", minimum=1)
    tensorboard: bool = option(True, "Writes `tensorboard/`.")
    plots: bool = option(True, "Draws `plots/` at the end.")
    wandb_project: str | None = option(None, "Also logs to this Weights & Biases project.")
    wandb_entity: str | None = option(None, "Its team or user; null: your own.")
    wandb_name: str | None = option(None, "The name that it shows.")
    wandb_id: str | None = option(
        None, "Continues the run of this id; null: each start is a run, in one group."
    )
    wandb_images: bool = option(True, "Sends it the plots too.")

    def idle(self) -> dict[str, str]:
        keys = ("wandb_entity", "wandb_name", "wandb_id", "wandb_images")
        return {} if self.wandb_project else dict.fromkeys(keys, "a wandb_project")


class Diagnostics(Options):
    norms: bool = option(False, "Norms of gradients and weights by module, and zero counts, on logged steps.")
    norm_depth: int = option(3, "Parts of a parameter's name that make up its module.", minimum=1)
    timers: Literal[0, 1, 2] = option(
        0,
        "0 times the step and the wait for data; 1 adds phases and 2 passes, waiting for the device.",
    )
    cost: bool = option(False, "Counts FLOPs and activation memory on one sample, and logs FLOP/s.")
    system: bool = option(False, "CPU, RAM and device use.")
    samples: bool = option(False, "Records each step's sample ids in `samples.jsonl`.")
    profile_steps: list[int] | None = option(
        None, "[first, end): traces these steps into `profile/`.", minimum=0
    )
    profile_memory: bool = option(False, "Adds allocations to the trace and, on CUDA, a snapshot.")

    def idle(self) -> dict[str, str]:
        return {} if self.norms else {"norm_depth": "norms=true"}

    def check(self) -> None:
        window = self.profile_steps
        if window is not None and (len(window) != 2 or window[0] >= window[1]):
            raise OptionError("profile_steps", window, "expected [first, end], such as [10, 12].")
        if self.profile_memory and window is None:
            raise OptionError(
                "profile_memory", "true", "give the window too: diagnostics.profile_steps=[0,2]."
            )


class Best(Options):
    keep: int = option(0, "How many of the best validated models to keep, in `best/`.", minimum=0)
    score: str | None = option(None, "The validation score that ranks them; null is the task's main one.")
    mode: Literal["min", "max"] = option("min", "Which end of it is good.")
    start_step: int = option(0, "Earlier validations do not count.", minimum=0)
    patience: int | None = option(None, "Finishes after so many validations with no new best.", minimum=1)

    def check(self) -> None:
        if not self.keep and self.patience is None and (self.score or self.mode != "min" or self.start_step):
            raise OptionError("keep", 0, "nothing is ranked without it, or best.patience. Try best.keep=1.")


Weights = Literal["last", "best", "ema", "best_ema"]


class Init(Options):
    weights: Weights = option("last", "Which weights of a run directory to start from.")
    branch: str | None = option(None, "Which task's model, if the source has several.")
    architecture: bool = option(
        False, "Takes the options that the weights depend on from the source, not from `model`."
    )
    strict: bool = option(True, "Refuses missing, unused or misshapen tensors; false lists them and goes on.")
    fresh: list[str] = option([], "Name patterns of tensors that start anew, such as a head's.")
    bias: Literal["auto", "keep", "set", "change"] = option(
        "auto", "Fits the output bias to the new data; `auto` changes a kept head's and sets a fresh one's."
    )


class TaskSettings(Options):
    data: Any = option(None, "Its data; null is the top-level `data`.", part=True)
    loss: Any = option(None, "Its loss; null is the top-level `loss`.", part=True)
    model: dict[str, Any] = option({}, "Keys that differ from the top-level `model`.", part=True)
    probability: float | None = option(
        None, "Relative chance to train at a step; null follows its size.", minimum=0
    )
    epochs: float | None = option(
        None, "Passes over its data, on average; sets the chances and the length.", above=0
    )
    batch_size: int | None = option(None, "In place of `training.batch_size`.", minimum=1)
    branch: str | None = option(None, "Its task in `init_from`; null is the one of the same name, if any.")


class StatisticsCache(Options):
    mode: Literal["update", "read"] = option("update", "`read` needs a complete cache and never writes.")
    file: str | None = option(None, "The cache, which runs may share; null is the run's own.", path=True)


class Resume(Options):
    reset_optimizer: bool = option(False, "Drops the optimizer's state at the step where the run continues.")
    restart_data: bool = option(False, "Starts the data order again at the step where the run continues.")
    extend_to: int | None = option(
        None, "A new, larger number of steps; the schedule is stretched to it.", minimum=1
    )


class Settings(Options):
    seed: int = option(0, "Decides the initial weights, the data order and all other draws.", minimum=0)
    run_dir: str | None = option(
        None, "The run's folder; null makes a new one under `outputs/`.", path=True, machine=True
    )
    model: Any = option(REQUIRED, "Any `nn.Module`, by `_target_`.", part=True)
    loss: Any = option(
        None, "A loss or a `Task`, by `_target_`; null if the data's task needs none.", part=True
    )
    data: Any = option(None, "A `Data`, by `_target_`.", part=True)
    optimizer: Any = option(REQUIRED, "A torch optimizer or the Kalman filter, by `_target_`.", part=True)
    schedule: Any = option(REQUIRED, "The learning rate's schedule, by `_target_`.", part=True)
    tasks: dict[str, TaskSettings] = option({}, "Several tasks by name, each with a branch of the model.")
    shared: list[str] = option([], "Paths of the modules that all tasks have in common.")
    init_from: str | None = option(
        None, "Starts from the weights of a run, checkpoint, model file or state dict.", path=True
    )
    init: Init = option({}, "How `init_from` is loaded.")
    best: Best = option({}, "The best models, and early stopping.")
    training: Training = option({}, "Length, batches, precision and layout.")
    checkpoint: Checkpointing = option({}, "When to save.", machine=True)
    validation: Validation = option({}, "When to validate.", machine=True)
    logging: Logging = option({}, "What to report.", machine=True)
    diagnostics: Diagnostics = option({}, "Measurements that change no result.", machine=True)
    stats: StatisticsCache = option({}, "The cache of data statistics.", machine=True)
    resume: Resume = option({}, "Deliberate changes to a run that has started.", machine=True)

    def check(self) -> None:
        if self.init_from is None and self.init != Init():
            raise OptionError("init_from", None, "the init.* keys need a source to start from.")
        if self.shared and len(self.tasks) < 2:
            raise OptionError("shared", self.shared, "there must be two or more tasks to share it.")
        for part in ("data", "loss"):
            is_used = not self.tasks or any(getattr(task, part) is None for task in self.tasks.values())
            if is_used and part == "data" and self.data is None:
                raise OptionError(part, None, "choose one with data=NAME, or give one to every task.")
            if not is_used and getattr(self, part) is not None:
                raise OptionError(part, "...", f"every task has its own. Remove this one with ~{part}.")
        if self.tasks:
            self._check_tasks()

    def _check_tasks(self) -> None:
        if (stages := self.training.pipeline_parallel) > 1:
            raise OptionError("training.pipeline_parallel", stages, "a pipeline serves one task.")
        if self.init.branch is not None:
            raise OptionError("init.branch", self.init.branch, "with several tasks, give tasks.NAME.branch.")
        for name, task in self.tasks.items():
            if not re.fullmatch(r"[\w-]+", name):
                raise OptionError("tasks", name, "a task's name is made of letters, digits, _ and -.")
            if task.branch is not None and self.init_from is None:
                raise OptionError(f"tasks.{name}.branch", task.branch, "needs init_from.")
        given = {(task.probability is not None, task.epochs is not None) for task in self.tasks.values()}
        if len(given) > 1 or given == {(True, True)}:
            raise OptionError("tasks", list(self.tasks), "give all a probability, or all epochs, or neither.")
        if given == {(False, True)} and (self.training.batch_tokens or self.training.rampup.start):
            raise OptionError("tasks", list(self.tasks), "with batches of varying size, give probabilities.")
        if all(task.probability == 0 for task in self.tasks.values()):
            raise OptionError("tasks", list(self.tasks), "at least one probability must be above 0.")

    def usable_processes(self, num_devices: int) -> int:
        """As many as the largest batch has samples for."""
        training = self.training
        sizes = [
            size
            for task in self.each_task().values()
            for size in _batch_sizes(task, num_devices if training.batch_tokens else training.batch_size)
        ]
        ranks_a_sample = training.tensor_parallel * training.context_parallel * training.pipeline_parallel
        unit = training.min_world_size
        return min(num_devices, max(max(sizes) * ranks_a_sample // unit, 1) * unit)

    def each_task(self) -> dict[str, TaskSettings]:
        """With the top-level parts filled in. A run without `tasks` has one, named ""."""
        return {
            name: replace(
                task,
                data=task.data or self.data,
                loss=task.loss or self.loss,
                model=merge_configs(self.model, task.model),
            )
            for name, task in (self.tasks or {"": TaskSettings(branch=self.init.branch)}).items()
        }


def _batch_sizes(task: TaskSettings, usual: int) -> list[int]:
    is_mix = task.data["_target_"] == "runner.data.Mix"
    own, sources = (task.data["batch_sizes"], task.data["sources"]) if is_mix else ({}, [""])
    return [own.get(source, task.batch_size or usual) for source in sources]


def merge_configs(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Section by section. A part with another `_target_` replaces the old one whole."""
    if changes.get("_target_", base.get("_target_")) != base.get("_target_"):
        return dict(changes)
    result = dict(base)
    for key, value in changes.items():
        both_sections = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merge_configs(base[key], value) if both_sections else value
    return result
