"""Builds a run's objects from its settings. Config ends here."""

import inspect
import logging
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from runner.base.errors import InputError
from runner.base.keys import derive_key
from runner.base.options import OptionError
from runner.base.patterns import select
from runner.base.recipes import arguments_of, build, locate
from runner.base.settings import Settings
from runner.contracts import Data, Recipe, UpdateRule
from runner.data.layout import Layout
from runner.data.loader import Loader, seed_host_generators
from runner.data.mix import Mix
from runner.data.plan import BatchPlan, Mode, Supply
from runner.data.stream import Split, Stream
from runner.engine.gradient_rule import GradientRule
from runner.engine.kalman_rule import KalmanRule
from runner.engine.timeline import Timeline
from runner.jobs.context import Context
from runner.optim.groups import ParameterGroups
from runner.optim.kalman import LKF
from runner.optim.schedules import Schedule
from runner.parallel.devices import is_accelerator
from runner.parallel.model import ShardedModel
from runner.parallel.shares import share_for

log = logging.getLogger(__name__)


def build_streams(context: Context) -> tuple[dict[str, Stream], Mode]:
    settings = context.settings
    with context.world.patient.failing_together():
        # A user's dataset may draw its samples, or its split, when it is made.
        seed_host_generators(derive_key("data"))
        data = build(settings.data)
        if not isinstance(data, Data | Mix):
            problem = "gives no data config. Name a dataset under train: in one with _target_: runner.data.Datasets."
            raise OptionError("data._target_", settings.data["_target_"], problem)
        mix = data.options if isinstance(data, Mix) else Mix(sources={"only": data}).options
        datasets = mix.sources if isinstance(data, Mix) else {"": data}
        task = next(iter(datasets.values())).task(build(settings.loss), datasets)
        streams = [
            Stream(
                name=name if len(datasets) > 1 else "",
                source_name=name,
                task=task,
                splits=_splits(dataset),
                share=mix.ratios.get(name, 1),
                batch_size=mix.batch_sizes.get(name),
            )
            for name, dataset in datasets.items()
        ]
    return {stream.name: stream for stream in streams}, mix.mode


def _splits(data: Data) -> dict[str, Split]:
    splits = {name: Split(source) for name in ("train", "val") if (source := getattr(data, name)) is not None}
    for name, split in splits.items():
        if len(split.source) == 0:
            raise InputError(f"data.{name} holds no samples.")
    return splits


def build_loader(context: Context, streams: Mapping[str, Stream]) -> Loader:
    training, world = context.settings.training, context.world
    on_accelerator = is_accelerator(world.device)
    layout = Layout(
        num_ranks=world.data_size,
        micro_batch_size=training.micro_batch_size,
        micro_batch_tokens=training.micro_batch_tokens,
        balance=training.balance,
    )
    return Loader(
        streams=streams,
        layout=layout,
        rank=world.data_rank,
        seed=context.settings.seed,
        dtype=context.dtype,
        batch_size=training.batch_size,
        batch_tokens=training.batch_tokens,
        workers=2 * on_accelerator if training.workers == "auto" else training.workers,
        pin_memory=on_accelerator,
    )


def build_timeline(settings: Settings, streams: Mapping[str, Stream], mode: Mode) -> Timeline:
    supplies = {
        name: Supply(
            sizes=stream.splits["train"].sizes,
            weights=stream.splits["train"].source.sampling_weights(),
            share=stream.share,
            batch_size=stream.batch_size,
        )
        for name, stream in streams.items()
    }
    plan = BatchPlan(supplies, settings.training, settings.seed, mode)
    periods = tuple(filter(None, (stream.task.inspect_every_steps for stream in streams.values())))
    return Timeline(settings, plan, build(settings.schedule), periods)


def build_module(context: Context, streams: Mapping[str, Stream], recipe: Recipe) -> nn.Module:
    """With its initial weights, the same on every rank, and the data's statistics."""
    with context.world.patient.failing_together():
        seed_host_generators(derive_key(context.settings.seed, "weights"))
        module = build(recipe)
        if not isinstance(module, nn.Module):
            raise OptionError("model._target_", recipe["_target_"], "gives no torch.nn.Module.")
        next(iter(streams.values())).task.initialise(module)
    return module


def freeze(module: nn.Module, patterns: list[str]) -> None:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        for name in select(parameters, pattern, "training.freeze"):
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise OptionError("training.freeze", patterns, "the model has no parameter left to train.")


def build_rule(settings: Settings, model: ShardedModel, schedule: Schedule) -> UpdateRule:
    target, options = locate(settings.optimizer["_target_"]), build(arguments_of(settings.optimizer))
    if inspect.isclass(target) and issubclass(target, LKF):
        kalman = target([parameter.shape for parameter in model.trainable.values()], **options)
        megabytes = kalman.bytes_needed(model.world.size) / 1e6
        log.info(
            "Optimizer: LKF, %d blocks of up to %d, %.0f MB a rank",
            len(kalman.sizes),
            kalman.block_size,
            megabytes,
        )
        return KalmanRule(model, kalman)
    make = partial(target, lr=schedule.start_lr, **options)
    groups = ParameterGroups(model.trainable, schedule, settings.training)
    _describe_optimizer(make, groups, model)
    share = share_for(model, settings.training.zero_stage, getattr(target, "elementwise", False))
    return GradientRule(model, share, groups, make, settings.training)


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
