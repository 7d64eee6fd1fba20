"""Builds the tasks and their data from the config, and from them the batch plan and the loader."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from torch import nn

from runner.base.errors import InputError
from runner.base.seeds import derive_key
from runner.config.options import OptionError
from runner.config.recipes import build, is_recipe, locate, options_class
from runner.config.settings import Settings
from runner.config.tasks import TaskSettings
from runner.config.training import Training
from runner.contracts import Data, Member, Purpose, Task
from runner.data.datasets import Datasets
from runner.data.loader import Loader
from runner.data.metrics import Metrics
from runner.data.mix import Mix
from runner.data.options import MixOptions
from runner.data.plan import BatchPlan, Mode, SourceInfo
from runner.data.shards import Shards
from runner.data.splitter import BatchSplitter
from runner.data.task_data import Split, TaskData
from runner.data.watch import DataWatch
from runner.jobs.context import Context
from runner.jobs.overlap import find_overlap
from runner.launch.processes import cores_of_rank
from runner.launch.watchdog import TIMEOUT_FRACTION
from runner.multitask import BranchTask
from runner.parallel.devices import count_devices, is_accelerator
from runner.parallel.host_generators import seed_host_generators
from runner.parallel.parallelize import uses_cuda_graphs

log = logging.getLogger(__name__)

_SAMPLES_A_WORKER = 8
_TOKENS_A_WORKER = 4096
_MOST_WORKERS = 8
_HOLD_OUT_KEYS = ("val", "num_val", "val_fraction", "held_out", "split_in_time")


@dataclass(frozen=True)
class Workload:
    """The tasks of a run, with their data."""

    members: dict[str, Member]
    """The tasks by name. The only task of a run without `tasks` has the empty name."""
    task_data: dict[str, TaskData]
    """Every data set of every task, by name."""
    mode: Mode
    """How the data sets take turns."""
    watch: DataWatch
    steps: int | None = None
    """The run's length, if the tasks' epochs set it."""

    @property
    def inspections(self) -> tuple[int, ...]:
        """The periods, in steps, at which tasks inspect the model. `Task.prepare` may set them."""
        return tuple(filter(None, (member.task.inspect_every_steps for member in self.members.values())))

    @property
    def has_training(self) -> bool:
        """Whether every data set has a training split."""
        return all("train" in data.splits for data in self.task_data.values())

    def data_of(self, member: str) -> list[TaskData]:
        """Returns the data sets of the task with this name."""
        return [data for name, data in self.task_data.items() if member in ("", name.partition("/")[0])]

    def plan(self, settings: Settings) -> BatchPlan:
        """Returns the plan of which samples each step trains on."""
        sources = {}
        for name, data in self.task_data.items():
            train = data.splits["train"]
            sources[name] = SourceInfo(
                sizes=train.sizes,
                weights=train.source.sampling_weights(),
                ratio=data.ratio,
                batch_size=data.batch_size,
                shards=train.source.order if isinstance(train.source, Shards) else None,
            )
        training = settings.training
        if training.steps is None and training.samples is None and training.tokens is None:
            training = replace(training, steps=self.steps)
        return BatchPlan(sources, training, settings.seed, self.mode)

    def loader(self, context: Context) -> Loader:
        """Returns the loader of this rank's micro-batches."""
        training, world = context.settings.training, context.world
        on_accelerator = is_accelerator(world.device)
        return Loader(
            task_data=self.task_data,
            splitter=BatchSplitter.of(training, world.mesh),
            rank=world.mesh.index("data"),
            seed=context.settings.seed,
            dtype=context.dtype,
            batch_size=training.batch_size,
            batch_tokens=training.batch_tokens,
            weighting=training.weighting,
            evaluation_limit=context.settings.validation.limit,
            workers=self._workers(context) if training.workers == "auto" else training.workers,
            pin_memory=on_accelerator,
            few_shapes=uses_cuda_graphs(context.world, training),
            timeout_seconds=TIMEOUT_FRACTION * 60 * training.timeout_minutes,
        )

    def _workers(self, context: Context) -> int:
        """Chooses the number of loader workers: 0 on a CPU, where they would take cores from the model."""
        world = context.world
        if not is_accelerator(world.device) or not self.has_training:
            return 0
        wanted = 0.0
        for data in self.task_data.values():
            samples = _samples_in_batch(data, context.settings.training) / world.mesh.data
            tokens = samples * data.splits["train"].mean_size
            wanted = max(wanted, samples / _SAMPLES_A_WORKER, tokens / _TOKENS_A_WORKER)
        return max(min(math.ceil(wanted), _MOST_WORKERS, cores_of_rank(world.num_local_ranks) - 1), 0)

    def warn_of_idle_devices(self, context: Context) -> None:
        """Warns if a batch has too few samples to keep all ranks, or all devices, busy."""
        training, world = context.settings.training, context.world
        cure = f"Raise training.{'batch_tokens' if training.batch_tokens else 'batch_size'}"
        splitter = BatchSplitter.of(training, world.mesh)
        for data in self.task_data.values():
            groups = world.mesh.data // splitter.num_slices(data.splits["train"].sizes)
            if (samples := _samples_in_batch(data, training)) < groups:
                idle = (groups - samples) * world.size // groups
                problem = f"a batch of {samples} leaves {idle} of {world.size} ranks idle"
                log.warning("data.%s: %s. %s, or start fewer.", data.with_prefix("train"), problem, cure)
        devices = count_devices(training.device)
        if (
            training.processes == "auto"
            and world.size == context.settings.usable_processes(devices) < devices
        ):
            log.warning("A batch can use only %d of the %d devices. %s for more.", world.size, devices, cure)

    def warn_of_long_samples(self, context: Context) -> None:
        """Warns if `training.context_parallel=auto` has too few ranks to make the longest sample fit."""
        training, ranks = context.settings.training, context.world.mesh.data
        if training.context_parallel != "auto" or not training.micro_batch_tokens:
            return
        longest = max(int(s.sizes.max()) for data in self.task_data.values() for s in data.splits.values())
        if (share := math.ceil(longest / ranks)) > training.micro_batch_tokens:
            log.warning(
                "training.context_parallel=auto: a sample of %d tokens leaves %d on a rank, which is more "
                "than training.micro_batch_tokens. If that exceeds the memory, start more processes.",
                longest,
                share,
            )


def _samples_in_batch(data: TaskData, training: Training) -> int:
    """Returns the number of samples in a typical full batch."""
    split = data.splits["train"]
    usual = training.batch_size
    if training.batch_tokens:
        usual = max(int(training.batch_tokens / split.mean_size), 1)
    return min(data.batch_size or usual, len(split.sizes))


def build_workload(
    context: Context, purpose: Purpose = "training", trained: Mapping[str, Any] | None = None
) -> Workload:
    """Opens the data and makes the tasks. All ranks must call it.

    `trained` is the config of a finished run. The samples that it held out stay out of the training split.
    """
    settings, configs = context.settings, context.settings.each_task()
    with context.world.no_timeout.failing_together():
        built = {name: _build_task(name, each, context, purpose, trained) for name, each in configs.items()}
        everything = [data for _, task_data, _ in built.values() for data in task_data]
        watch = DataWatch((s.source for data in everything for s in data.splits.values()), context.world)
    watch.take_checksums()
    if all("train" in data.splits for data in everything):
        if purpose == "scoring":  # A training run does this later, and records the result.
            context.world.no_timeout.on_main(lambda: find_overlap(everything))
    elif purpose == "training" or "" not in built:
        problem = "give the training data. Only `evaluate` and `predict` of a single task work without it."
        raise OptionError("data.train", None, problem)
    if "" in built:
        task, task_data, mode = built[""]
        return Workload(
            {"": Member(task, configs[""].model, 1.0)}, {s.name: s for s in task_data}, mode, watch
        )
    chances = {name: _chance(configs[name], task_data, settings) for name, (_, task_data, _) in built.items()}
    total = sum(chances.values())
    members, all_data = {}, {}
    for name, (task, task_data, mode) in built.items():
        if mode != "ratio":
            raise OptionError(f"tasks.{name}.data.mode", mode, "tasks are drawn at random, so use ratio.")
        members[name] = Member(task, configs[name].model, chances[name] / total)
        on_branch = cast(Task, BranchTask(task, name))
        for data in task_data:
            ratio = members[name].probability * data.ratio / sum(each.ratio for each in task_data)
            all_data[data.name] = replace(data, ratio=ratio, task=on_branch)
    by_epochs = all(config.epochs for config in configs.values())
    return Workload(members, all_data, "random", watch, math.ceil(round(total, 6)) if by_epochs else None)


def _chance(config: TaskSettings, task_data: list[TaskData], settings: Settings) -> float:
    """Returns a task's relative chance to train at a step: its probability, or the steps of its epochs."""
    if config.probability is not None:
        return config.probability
    batches = sum(
        math.ceil(len(s.splits["train"].source) / (s.batch_size or settings.training.batch_size))
        for s in task_data
    )
    return batches * (config.epochs or 1)


def _with_purpose(value: Any, purpose: Purpose) -> Any:
    """Adds the argument `purpose` to each data recipe whose class takes it, also inside a mix."""
    if not isinstance(value, Mapping):
        return value
    target = locate(value["_target_"]) if is_recipe(value) else None
    if isinstance(target, type) and issubclass(target, Data) and target.takes_purpose:
        return {**value, "purpose": purpose}
    return {key: _with_purpose(item, purpose) for key, item in value.items()}


def _keep_hold_out(
    data: Data, recipe: Mapping[str, Any], before: Mapping[str, Any], purpose: Purpose
) -> None:
    """Gives `data` the training split of a run with the data config `before`, if that run held samples out.

    Other validation files would otherwise return those samples to the training split.
    """
    if before.get("_target_") != recipe["_target_"] or before.get("val") or not recipe.get("train"):
        return
    declared = options_class(recipe["_target_"])
    changed = {key: before[key] for key in _HOLD_OUT_KEYS if key in before and before[key] != recipe.get(key)}
    if changed and declared and declared.without_training:
        data.train = build(_with_purpose({**recipe, **changed}, purpose)).train


def _build_task(
    name: str, config: TaskSettings, context: Context, purpose: Purpose, trained: Mapping[str, Any] | None
) -> tuple[Task, list[TaskData], Mode]:
    """Returns one task, its data sets, and the way in which those take turns."""
    settings = context.settings
    # A user's dataset may draw its samples, or its split, when it is made.
    seed_host_generators(derive_key("data"))
    data = build(_with_purpose(config.data, purpose))
    if not isinstance(data, Data | Mix):
        problem = "is no data config. Use runner.data.Datasets, with this dataset under train."
        raise OptionError("data._target_", config.data["_target_"], problem)
    datasets: Mapping[str, Any] = data.options.sources if isinstance(data, Mix) else {"": data}
    before = trained or {}
    for key in ("tasks", name, "data") if name else ("data",):
        before = before.get(key) or {}
    for source, dataset in datasets.items():
        if isinstance(dataset, Datasets):
            dataset.watch_named_files(config.data["sources"][source] if source else config.data)
        elif source and source in before.get("sources", {}) and source in config.data.get("sources", {}):
            _keep_hold_out(dataset, config.data["sources"][source], before["sources"][source], purpose)
        elif not source:
            _keep_hold_out(dataset, config.data, before, purpose)
    mix = data.options if isinstance(data, Mix) else MixOptions(sources={"only": data})
    task = next(iter(datasets.values())).task(config.loss and _build_loss(config.loss, context), datasets)
    task.seed = settings.seed
    weighting = settings.training.weighting
    if not {"token": task.weighs_tokens, "label": task.weighs_labels}.get(weighting, True):
        raise OptionError(
            "training.weighting", weighting, "this loss defines its own weighting. Set it to sample."
        )
    is_sliced = max(context.world.mesh.slice_counts(settings.training.context_parallel)) > 1
    if is_sliced and not task.slices_tokens:
        problem = f"{type(task).__name__} cannot slice the tokens of a sample. Set it to 1."
        raise OptionError("training.context_parallel", settings.training.context_parallel, problem)
    bias_modes = {"training.final_bias": settings.training.final_bias, "init.bias": settings.init.bias}
    for key, mode in bias_modes.items():
        if mode in ("set", "change") and not task.has_output_bias:
            raise OptionError(key, mode, "this model has no output bias to fit. Leave it unset.")
    metrics = _build_metrics(config.metrics, context) if config.metrics else None
    task_data = [
        TaskData(
            name="/".join(filter(None, [name, source if len(datasets) > 1 else ""])),
            source_name=source,
            task=task,
            splits=_splits(dataset),
            ratio=mix.ratios.get(source, 1),
            batch_size=mix.batch_sizes.get(source, config.batch_size),
            metrics=metrics,
        )
        for source, dataset in datasets.items()
    ]
    return task, task_data, mix.mode


def _build_loss(recipe: Mapping[str, Any], context: Context) -> Any:
    """Builds a loss, and refuses one with parameters."""
    loss = build(recipe)
    if isinstance(loss, nn.Module):
        if any(parameter.requires_grad for parameter in loss.parameters()):
            raise InputError(
                "loss: its parameters would be neither trained nor saved. Move them to the model."
            )
        loss.to(context.world.device)
    return loss


def _build_metrics(recipes: Mapping[str, Any], context: Context) -> Metrics:
    metrics = {}
    for name, recipe in recipes.items():
        try:
            metrics[name] = build(recipe)
        except (TypeError, ValueError) as error:
            cure = "A function needs _partial_: true, and a class its arguments."
            raise InputError(f"metrics.{name} cannot be built: {error}. {cure}") from error
    return Metrics(metrics, context.world)


def _splits(data: Data) -> dict[str, Split]:
    """Returns the splits that the data has, by name. An empty one is refused."""
    splits = {"train": data.train, "val": data.val, "test": data.test}
    sources = {name: source for name, source in splits.items() if source is not None}
    for name, source in sources.items():
        if len(source) == 0:
            raise InputError(f"data.{name} holds no samples. Check its files and options.")
    return {name: Split(source) for name, source in sources.items()}
