"""From the tasks' data and loss configs to the streams that the engine draws batches from."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from torch import nn

from runner.base.errors import InputError
from runner.base.keys import derive_key
from runner.base.options import OptionError
from runner.base.recipes import build
from runner.base.settings import Settings, TaskSettings
from runner.contracts import Data, Member, Task
from runner.data.layout import Layout
from runner.data.loader import Loader, seed_host_generators
from runner.data.mix import Mix
from runner.data.options import MixOptions
from runner.data.plan import BatchPlan, Mode, Supply
from runner.data.stream import Split, Stream
from runner.jobs.context import Context
from runner.multitask import BranchTask
from runner.parallel.devices import is_accelerator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workload:
    members: dict[str, Member]
    streams: dict[str, Stream]
    mode: Mode
    steps: int | None = None
    """The run's length, if the tasks' epochs set it."""

    @property
    def inspections(self) -> tuple[int, ...]:
        """The periods, in steps, at which tasks inspect the model. Known once they are prepared."""
        return tuple(filter(None, (member.task.inspect_every_steps for member in self.members.values())))

    def plan(self, settings: Settings) -> BatchPlan:
        supplies = {
            name: Supply(
                sizes=stream.splits["train"].sizes,
                weights=stream.splits["train"].source.sampling_weights(),
                share=stream.share,
                batch_size=stream.batch_size,
            )
            for name, stream in self.streams.items()
        }
        training = settings.training
        if training.steps is None and training.samples is None and training.tokens is None:
            training = replace(training, steps=self.steps)
        return BatchPlan(supplies, training, settings.seed, self.mode)

    def loader(self, context: Context) -> Loader:
        training, world = context.settings.training, context.world
        on_accelerator = is_accelerator(world.device)
        layout = Layout(
            num_ranks=world.data_size,
            micro_batch_size=training.micro_batch_size,
            micro_batch_tokens=training.micro_batch_tokens,
            balance=training.balance,
        )
        return Loader(
            streams=self.streams,
            layout=layout,
            rank=world.data_rank,
            seed=context.settings.seed,
            dtype=context.dtype,
            batch_size=training.batch_size,
            batch_tokens=training.batch_tokens,
            weighs_tokens=training.weighting == "token",
            workers=2 * on_accelerator if training.workers == "auto" else training.workers,
            pin_memory=on_accelerator,
        )


def build_workload(context: Context) -> Workload:
    settings, configs = context.settings, context.settings.each_task()
    with context.world.patient.failing_together():
        built = {name: _build_task(name, config, context) for name, config in configs.items()}
    _warn_of_overlap([stream for _, streams, _ in built.values() for stream in streams])
    if "" in built:
        task, streams, mode = built[""]
        return Workload({"": Member(task, configs[""].model, 1.0)}, {s.name: s for s in streams}, mode)
    chances = {name: _chance(configs[name], streams, settings) for name, (_, streams, _) in built.items()}
    members, all_streams, total = {}, {}, sum(chances.values())
    for name, (task, streams, mode) in built.items():
        if mode != "ratio":
            raise OptionError(f"tasks.{name}.data.mode", mode, "tasks are drawn at random, so use ratio.")
        members[name] = Member(task, configs[name].model, chances[name] / total)
        for stream in streams:
            share = members[name].probability * stream.share / sum(each.share for each in streams)
            all_streams[stream.name] = replace(stream, share=share, task=cast(Task, BranchTask(task, name)))
    by_epochs = all(config.epochs for config in configs.values())
    return Workload(members, all_streams, "random", math.ceil(round(total, 6)) if by_epochs else None)


def _chance(config: TaskSettings, streams: list[Stream], settings: Settings) -> float:
    """Its probability, or else the steps that its epochs take."""
    if config.probability is not None:
        return config.probability
    batches = sum(
        math.ceil(len(s.splits["train"].source) / (s.batch_size or settings.training.batch_size))
        for s in streams
    )
    return batches * (config.epochs or 1)


def _build_task(name: str, config: TaskSettings, context: Context) -> tuple[Task, list[Stream], Mode]:
    settings = context.settings
    # A user's dataset may draw its samples, or its split, when it is made.
    seed_host_generators(derive_key("data"))
    data = build(config.data)
    if not isinstance(data, Data | Mix):
        problem = "is no data config. Use runner.data.Datasets, with this dataset under train."
        raise OptionError("data._target_", config.data["_target_"], problem)
    datasets: Mapping[str, Any] = data.options.sources if isinstance(data, Mix) else {"": data}
    mix = data.options if isinstance(data, Mix) else MixOptions(sources={"only": data})
    task = next(iter(datasets.values())).task(config.loss and _build_loss(config.loss, context), datasets)
    if settings.training.weighting == "token" and not task.weighs_tokens:
        raise OptionError("training.weighting", "token", "this loss defines its own weighting. Use sample.")
    for key, mode in {
        "training.final_bias": settings.training.final_bias,
        "init.bias": settings.init.bias,
    }.items():
        if mode in ("set", "change") and not task.has_output_bias:
            raise OptionError(key, mode, "this model has no output bias to fit. Leave it unset.")
    streams = [
        Stream(
            name="/".join(filter(None, [name, source if len(datasets) > 1 else ""])),
            source_name=source,
            task=task,
            splits=_splits(dataset),
            share=mix.ratios.get(source, 1),
            batch_size=mix.batch_sizes.get(source, config.batch_size),
        )
        for source, dataset in datasets.items()
    ]
    return task, streams, mix.mode


def _build_loss(recipe: Mapping[str, Any], context: Context) -> Any:
    loss = build(recipe)
    is_torchs = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) or recipe["_target_"].startswith("torch.")
    has_weights = getattr(loss, "weight", recipe.get("weight")) is not None
    if is_torchs and has_weights and getattr(loss, "reduction", recipe.get("reduction", "mean")) == "mean":
        problem = (
            "a weighted mean divides by the weights that a piece of the batch happens to hold. Use none."
        )
        raise OptionError("loss.reduction", "mean", problem)
    if isinstance(loss, nn.Module):
        if any(parameter.requires_grad for parameter in loss.parameters()):
            raise InputError(
                "loss: its parameters would be neither trained nor saved. Move them to the model."
            )
        loss.to(context.world.device)
    return loss


def _splits(data: Data) -> dict[str, Split]:
    sources = {
        name: source for name in ("train", "val", "test") if (source := getattr(data, name)) is not None
    }
    for name, source in sources.items():
        if len(source) == 0:
            raise InputError(f"data.{name} holds no samples.")
    return {name: Split(source) for name, source in sources.items()}


def _warn_of_overlap(streams: list[Stream]) -> None:
    trained = defaultdict(list)
    for place, span in (each for s in streams for each in s.splits["train"].source.sample_spans()):
        trained[place].append(span)
    for stream, name in ((s, name) for s in streams for name in s.splits if name != "train"):
        source = stream.splits[name].source
        shared = {
            (place, index)
            for place, span in source.sample_spans()
            for other in trained[place]
            for index in range(max(span.start, other.start), min(span.stop, other.stop))
        }
        if shared:
            problem = (
                f"{len(shared)} of the {len(source)} samples of data.{stream.label(name)} are also trained on"
            )
            log.warning("%s, such as those of %s. Its scores will be too good.", problem, min(shared)[0])
