"""Declares the top level of a config, and checks the rules that span several of its sections."""

import re
from dataclasses import replace
from typing import Any

from runner.base.seeds import derive_key
from runner.config.monitoring import Best, Diagnostics, Logging, Validation
from runner.config.options import REQUIRED, OptionError, Options, option
from runner.config.overrides import merge_configs
from runner.config.saving import Checkpointing, StatisticsCache
from runner.config.starting import Fork, Init, Resume
from runner.config.sweep import Sweep
from runner.config.tasks import TaskSettings
from runner.config.training import Training


class Settings(Options):
    """Holds a whole config. `check_config` returns one whose parts are checked and complete."""

    seed: int = option(
        0, "Seeds the initial weights, the order of the data and all other random draws.", minimum=0
    )
    run_dir: str | None = option(
        None,
        "Names the run directory. With null, creates a new one under `outputs/`.",
        path=True,
        machine=True,
    )
    tags: list[str] = option([], "Labels the run, for `compare` and W&B.", machine=True)
    note: str | None = option(None, "Describes the run in your own words.", machine=True)
    model: Any = option(REQUIRED, "Names the model by `_target_`. It may be any `nn.Module`.", part=True)
    loss: Any = option(
        None,
        "Names a loss or a `Task` by `_target_`. It may be null if the data's task needs no loss.",
        part=True,
    )
    data: Any = option(
        None,
        "Names the data set by `_target_`. It is a subclass of `Data`, such as `runner.data.Datasets`.",
        part=True,
    )
    metrics: dict[str, Any] = option(
        {},
        "Adds validation and test metrics, by name. Each is the `_target_` of a torchmetrics class, or of a "
        "function `f(output, target)` that gives one value for each sample.",
        part=True,
    )
    optimizer: Any = option(
        REQUIRED, "Names a torch optimizer or the Kalman filter by `_target_`.", part=True
    )
    schedule: Any = option(REQUIRED, "Names the learning rate schedule by `_target_`.", part=True)
    tasks: dict[str, TaskSettings] = option(
        {}, "Defines the tasks of multi-task training, by name. Each has its own branch of the model."
    )
    shared: list[str] = option(
        [], "Lists the modules that all tasks share, by their dotted paths in the model."
    )
    init_from: str | None = option(
        None,
        "Starts from the pretrained weights in this run directory, checkpoint, model file or state dict.",
        path=True,
    )
    init: Init = option({}, "Says how `init_from` is loaded.")
    best: Best = option({}, "Keeps the best models, and stops the run early.")
    training: Training = option({}, "Sets the length, the batches, the precision and the parallelism.")
    checkpoint: Checkpointing = option({}, "Says when to save checkpoints.", machine=True)
    validation: Validation = option({}, "Says when to validate.", machine=True)
    logging: Logging = option({}, "Says what to log, and where.", machine=True)
    diagnostics: Diagnostics = option(
        {}, "Turns on measurements that do not change the result.", machine=True
    )
    stats: StatisticsCache = option({}, "Configures the cache of data statistics.", machine=True)
    sweep: Sweep = option({}, "Runs a sweep in parallel, and drops its worst jobs early.", machine=True)
    resume: Resume = option({}, "Makes deliberate changes to a run that has already started.", machine=True)
    fork: Fork = option({}, "Records where a fork has branched off. The command `fork` sets these keys.")

    @property
    def model_seed(self) -> int:
        """The seed with which the model is built. It also decides random values that are no weights."""
        return derive_key(self.seed if self.fork.first_seed is None else self.fork.first_seed, "weights")

    def check(self) -> None:
        # A sweep takes these keys out of its jobs' configs.
        self.sweep.refuse_any(
            "only a sweep takes this key. Add -m and an axis, such as seed=0,1, or leave it out."
        )
        if self.init_from is None and self.init != Init(bias=self.init.bias):
            raise OptionError(
                "init_from",
                None,
                "the init.* keys say how to load a pretrained model. Name one here, or leave those keys out.",
            )
        if self.shared and len(self.tasks) < 2:
            raise OptionError(
                "shared",
                self.shared,
                "modules can only be shared by two or more tasks. Define `tasks`, or leave this out.",
            )
        for part in ("data", "loss"):
            is_used = not self.tasks or any(getattr(task, part) is None for task in self.tasks.values())
            if is_used and part == "data" and self.data is None:
                raise OptionError(
                    part, None, "the run has no data. Choose it with data=NAME, or give each task its own."
                )
            if not is_used and getattr(self, part) is not None:
                raise OptionError(
                    part, "...", f"it is unused, since every task has its own {part}. Remove it with ~{part}."
                )
        for metrics in (self.metrics, *(task.metrics or {} for task in self.tasks.values())):
            for name in metrics:
                if not re.fullmatch(r"[\w@.-]+", name) or name in ("step", "split", "ema", "speed"):
                    problem = (
                        "a metric's name may hold letters, digits, _, -, . and @. It cannot be step, "
                        "split, ema or speed."
                    )
                    raise OptionError("metrics", name, problem)
        if self.tasks:
            self._check_tasks()

    def _check_tasks(self) -> None:
        """Refuses settings that are invalid in multi-task training."""
        stages = self.training.pipeline_parallel
        if stages > 1:
            raise OptionError(
                "training.pipeline_parallel",
                stages,
                "pipeline parallelism does not work with `tasks`. Set it to 1.",
            )
        if self.init.branch is not None:
            raise OptionError("init.branch", self.init.branch, "with several tasks, give tasks.NAME.branch.")
        for name, task in self.tasks.items():
            if not re.fullmatch(r"[\w-]+", name):
                raise OptionError("tasks", name, "a task's name is made of letters, digits, _ and -.")
            if task.branch is not None and self.init_from is None:
                raise OptionError(
                    f"tasks.{name}.branch",
                    task.branch,
                    "needs init_from, which names the pretrained model that has this task.",
                )
        num_tasks = len(self.tasks)
        with_probability = sum(task.probability is not None for task in self.tasks.values())
        with_epochs = sum(task.epochs is not None for task in self.tasks.values())
        if (with_probability, with_epochs) not in ((num_tasks, 0), (0, num_tasks), (0, 0)):
            raise OptionError(
                "tasks",
                list(self.tasks),
                "give every task a `probability`, or give every task `epochs`, or give neither to any task.",
            )
        if with_epochs and (self.training.batch_tokens or self.training.rampup.start):
            raise OptionError(
                "tasks",
                list(self.tasks),
                "a task's `epochs` needs a fixed batch size, which training.batch_tokens and "
                "training.rampup do not give. Give each task a `probability` instead.",
            )
        if all(task.probability == 0 for task in self.tasks.values()):
            raise OptionError("tasks", list(self.tasks), "at least one probability must be above 0.")

    def usable_processes(self, num_devices: int) -> int:
        """Returns how many of `num_devices` the largest batch has samples for: `training.processes=auto`."""
        training = self.training
        if training.context_parallel == "auto":  # One sample may be long enough for all devices.
            return num_devices - num_devices % training.min_world_size or num_devices
        # With a token budget the batch size is unknown, so assume that it has a sample for each device.
        default = num_devices if training.batch_tokens else training.batch_size
        largest = max(size for task in self.each_task().values() for size in _batch_sizes(task, default))
        ranks_per_sample = training.tensor_parallel * training.context_parallel * training.pipeline_parallel
        unit = training.min_world_size
        return min(num_devices, max(largest * ranks_per_sample // unit, 1) * unit)

    def each_task(self) -> dict[str, TaskSettings]:
        """Returns each task's settings, with the top-level data, loss and model filled in.

        A run without `tasks` has a single task, whose name is the empty string.
        """
        tasks = self.tasks or {"": TaskSettings(branch=self.init.branch)}
        return {
            name: replace(
                task,
                data=task.data or self.data,
                loss=task.loss or self.loss,
                metrics=self.metrics if task.metrics is None else task.metrics,
                model=merge_configs(self.model, task.model),
            )
            for name, task in tasks.items()
        }


def _batch_sizes(task: TaskSettings, default: int) -> list[int]:
    """Returns the batch size of each of a task's data sources."""
    size = task.batch_size or default
    if task.data["_target_"] != "runner.data.Mix":
        return [size]
    return [task.data["batch_sizes"].get(source, size) for source in task.data["sources"]]
