"""Builds a run in order: statistics, model, initial weights, freezing, sharding, optimizer, restore."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import torchinfo
from torch import nn

from runner.base.errors import InputError, import_extra
from runner.base.recipes import build
from runner.base.settings import Settings
from runner.contracts import Draw, named_tensors
from runner.data.loader import Loader, read_seeded
from runner.engine import scoring
from runner.engine.best import BestModels
from runner.engine.cost import Cost, measure_cost
from runner.engine.hooks import Hook, Housekeeping, Profiler, UserCallback, WeightAverage
from runner.engine.monitor import Monitor
from runner.engine.probe import Probe
from runner.engine.run import Run
from runner.engine.state import RunState
from runner.engine.stopping import Stopper
from runner.engine.timeline import Timeline
from runner.jobs import models
from runner.jobs.context import Context
from runner.jobs.rules import build_rule
from runner.jobs.statistics import CachedStatistics
from runner.jobs.streams import Workload
from runner.jobs.warm_start import find_origins
from runner.parallel.devices import move
from runner.parallel.model import ShardedModel
from runner.parallel.shards import local
from runner.report.reporter import MainReporter, Reporter
from runner.store.checkpoints import Checkpoint, CheckpointWriter, newest_checkpoint, set_aside
from runner.store.model_file import SavedModel, check_weights

log = logging.getLogger(__name__)


def assemble(
    context: Context,
    workload: Workload,
    statistics: CachedStatistics,
    stack: ExitStack,
    record_start: Callable[[RunState], list[dict[str, Any]]],
) -> Run:
    """`record_start` is called once nothing is left to refuse, and returns the run's amendments."""
    settings, world, directory = context.settings, context.world, context.directory
    checkpoint, damaged = newest_checkpoint(directory.checkpoints, world.patient)
    if not checkpoint and world.patient.on_main(directory.model_file.exists):
        raise InputError(
            f"{directory.path} has a model but no checkpoint to continue from. "
            f"Start a new run from its weights, with init_from={directory.path}."
        )
    module, blank = _initial_module(context, workload, statistics, checkpoint)
    costs = _costs(context, workload, module) if settings.diagnostics.cost else {}
    model = ShardedModel(module, world, settings.training)
    periods = tuple(filter(None, (member.task.inspect_every_steps for member in workload.members.values())))
    timeline = Timeline(settings, workload.plan(settings), build(settings.schedule), periods)
    probe = Probe(model, settings.diagnostics, settings.logging.every_steps)
    rule = build_rule(settings, model, timeline.schedule, probe)
    state = RunState.from_json(checkpoint.content["state"]) if checkpoint else timeline.first_state()
    average = WeightAverage(model, settings.training.ema_decay) if settings.training.ema_decay else None
    hooks = _hooks(context, model) | ({"ema": average} if average else {})
    if checkpoint:
        check_weights(named_tensors(module), checkpoint.tensors.within("model"))
        model.load_weights(checkpoint.tensors.within("model"))
        rule.restore(checkpoint.tensors.within("optimizer"))
        for name, hook in hooks.items():
            hook.restore(checkpoint.tensors.within(name))
    log.info("Schedule: %s", timeline.schedule.describe(state.clock_end))
    _describe_memory(context, workload, model, costs)

    loader = workload.loader(context)
    best = BestModels(settings.best, model, blank, directory, scoring.objective_names(loader))
    best.note_checkpoint(state)
    _try_out(settings, replace(loader, workers=0), model, best)
    amendments, reporter = record_start(state), Reporter()
    if world.is_main:
        set_aside(damaged)
        reporter = stack.enter_context(
            closing(MainReporter(directory, settings, state.step, state.log_bytes))
        )
    if settings.diagnostics.profile_steps:
        profiler = Profiler(settings.diagnostics, directory.path / "profile", world, state.step)
        hooks["profiler"] = stack.enter_context(closing(profiler))
    log.info("%s at step %d of %d.", "Resuming" if checkpoint else "Starting", state.step, state.total_steps)
    shared: dict[str, Any] = {"timeline": timeline, "reporter": reporter, "rule": rule}
    return Run(
        **shared,
        state=state,
        model=model,
        blank=blank,
        hooks=hooks,
        average=average,
        best=best,
        loader=loader,
        stopper=Stopper(settings.training, context.signals, world.host, context.started_at),
        monitor=Monitor(
            **shared,
            streams=workload.streams,
            probe=probe,
            world=world,
            costs=costs,
            started_at=context.started_at,
        ),
        directory=directory,
        writer=CheckpointWriter(directory.checkpoints, settings.checkpoint.keep, world.background),
        amendments=amendments,
        saved_step=state.step if checkpoint else None,
    )


def _initial_module(
    context: Context, workload: Workload, statistics: CachedStatistics, checkpoint: Checkpoint | None
) -> tuple[nn.Module, SavedModel]:
    """A run that continues no longer needs the model that it started from."""
    settings, origins = context.settings, {}
    if settings.init_from and not checkpoint:
        with context.world.patient.failing_together():
            origins = find_origins(settings, {name: member.task for name, member in workload.members.items()})
    recipes = {name: origin.recipe for name, origin in origins.items() if origin.recipe}
    recipes = checkpoint.content["model"]["origins"] if checkpoint else recipes
    recipe = models.prepare_recipe(settings, workload.members, statistics, recipes)
    module = models.build_module(context, workload.members, recipe, None if checkpoint else origins)
    models.freeze(module, settings.training.freeze)
    log.info("%s", torchinfo.summary(module, depth=3 + bool(settings.tasks), verbose=0))
    return module, SavedModel(recipe, str(context.dtype).removeprefix("torch."), {}, recipes)


def _hooks(context: Context, model: ShardedModel) -> dict[str, Hook]:
    training = context.settings.training
    callbacks = enumerate(build(training.callbacks))
    hooks: dict[str, Hook] = {f"callback_{index}": UserCallback(model, each) for index, each in callbacks}
    if training.gc_every_steps or training.empty_cache_every_steps:
        hooks["housekeeping"] = Housekeeping(training, context.world)
    return hooks


def _try_out(settings: Settings, loader: Loader, model: ShardedModel, best: BestModels) -> None:
    """Shows up, before hours of training, a fault that would only come later. Changes nothing."""
    if num_batches := settings.validation.sanity_batches:
        scores = scoring.score(model, loader, "val", num_batches=num_batches) or {}
        # A score may lack labels in these few batches.
        if best.is_on and settings.best.score not in (None, *scores):
            best.value(scoring.score(model, loader, "val") or {})
    if best.is_on and not best.objectives:
        best.value({})
    if settings.logging.wandb_project:
        import_extra("wandb", "wandb")


def _costs(context: Context, workload: Workload, module: nn.Module) -> dict[str, Cost]:
    costs = {}
    for name, stream in workload.streams.items():
        split = stream.splits["train"]
        draw = Draw(
            source=stream.source_name, training=True, dtype=context.dtype, update_key=0, sample_keys=[0]
        )
        batch = move(stream.task.collate(read_seeded(split.source, [0], [0]), draw), context.world.device)
        costs[name] = measure_cost(module, partial(_loss_sums, stream.task, batch), int(split.sizes[0]))
    return costs


def _loss_sums(task: Any, batch: Any, module: nn.Module) -> Any:
    return task.loss_sums(module, batch)


def _describe_memory(
    context: Context, workload: Workload, model: ShardedModel, costs: Mapping[str, Cost]
) -> None:
    training, world = context.settings.training, context.world
    weights = sum(local(parameter).nbytes for parameter in model.parameters.values())
    gradients = sum(local(parameter).nbytes for parameter in model.trainable.values())
    for name, cost in costs.items():
        stream = workload.streams[name]
        share = -(-(stream.batch_size or training.batch_size) // world.data_size)
        tokens = min(share, training.micro_batch_size or share) * int(stream.splits["train"].sizes.max())
        log.info(
            "%s: %.3g FLOPs a token. Estimated for a rank: weights %.1f MB, gradients %.1f MB, activations "
            "%.1f MB (full precision, none recomputed).",
            stream.label("Cost"),
            cost.flops,
            weights / 1e6,
            gradients / 1e6,
            cost.activation_bytes
            * min(tokens, training.micro_batch_tokens or tokens)
            / world.context_size
            / 1e6,
        )
