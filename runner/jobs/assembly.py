"""Builds a run in order: statistics, model, initial weights, freezing, sharding, optimizer, restore."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torchinfo
from torch import nn

from runner.base.errors import InputError, import_extra
from runner.base.followed import steady
from runner.config.recipes import build
from runner.config.settings import Settings
from runner.contracts import UpdateRule
from runner.data.loader import Loader
from runner.engine.best import BestModels
from runner.engine.diagnostics import UpdateDiagnostics
from runner.engine.evaluation import score
from runner.engine.goal import Goal
from runner.engine.hooks import Hook, Housekeeping, Profiler, SharedBuffers, UserCallback, WeightAverage
from runner.engine.monitor import Monitor
from runner.engine.run import Run
from runner.engine.saving import SavedWeights
from runner.engine.state import RunState
from runner.engine.timeline import Timeline
from runner.jobs import estimates, models
from runner.jobs.claim import refuse_unfit_validation
from runner.jobs.context import Context
from runner.jobs.coupling import settle_couplings
from runner.jobs.fork_start import ForkStart
from runner.jobs.generation import prepare_prompts
from runner.jobs.inspection import refuse_unrepeatable_data, warn_of_doubtful_data
from runner.jobs.overlap import record_overlap
from runner.jobs.recipes import prepare_recipe, warn_of_unheeded_options
from runner.jobs.rules import build_rule
from runner.jobs.split_check import check_split_model
from runner.jobs.start import Start
from runner.jobs.statistics import CachedStatistics
from runner.jobs.verification import refuse_unloadable
from runner.jobs.warm_start import find_pretrained, origins_of
from runner.jobs.workload import Workload
from runner.optim.torch_schedule import build_schedule
from runner.parallel.model import ShardedModel
from runner.report.reporter import MainReporter
from runner.store.best_files import restore_best_files
from runner.store.checkpoints import Checkpoint, CheckpointWriter, newest_checkpoint, set_aside
from runner.store.model_file import SavedModel, foreign_target

log = logging.getLogger(__name__)


def assemble(
    context: Context,
    workload: Workload,
    statistics: CachedStatistics,
    stack: ExitStack,
    record_start: Callable[[RunState], dict[str, Any]],
) -> Run:
    """Builds all that the training loop needs, from the newest checkpoint if there is one.

    `record_start` is called once nothing is left to refuse, and returns the essentials of the provenance.
    Whatever must be closed at the end is registered on `stack`.
    """
    checkpoint, damaged = _checkpoint_to_continue(context)
    is_forking = context.settings.fork.step is not None and not checkpoint
    start = ForkStart(context, workload, statistics) if is_forking else Start(checkpoint)
    run = _build(context, workload, statistics, start)
    _try_out(context.settings, replace(run.loader, workers=0), run.model, run.best)
    run.answer_prompts = prepare_prompts(context, run.model)
    if start.has_new_parts:
        _check_new_run(context, workload, run)

    run.provenance = record_start(run.state)
    data = workload.task_data.values()
    context.world.no_timeout.on_main(
        lambda: record_overlap(context, data, statistics, run.timeline, start.trained_before)
    )
    _open_reports(context, run, damaged, stack)
    action = "Resuming" if checkpoint else "Starting"
    log.info("%s at step %d of %d.", action, run.state.step, run.state.total_steps)
    return run


def _build(context: Context, workload: Workload, statistics: CachedStatistics, start: Start) -> Run:
    """Builds the parts of a run, and restores their state. It neither records the start nor opens logs."""
    settings, world, directory = context.settings, context.world, context.directory
    if start.has_new_parts:
        world.no_timeout.on_main(lambda: refuse_unrepeatable_data(workload.task_data.values()))
    model, model_header = _initial_model(context, workload, statistics, start)
    schedule = build_schedule(settings.schedule)
    timeline = Timeline(settings, workload.plan(settings), schedule, workload.inspections)
    state = start.first_state(timeline)
    rule, hooks, average, diagnostics = _updates(context, workload, model, timeline, state, start)
    flops = estimates.flop_meter(context, workload, model, model_header.recipe, timeline, state)

    loader = workload.loader(context)
    stored_couplings = None if start.has_new_parts else state.couplings
    state.couplings = settle_couplings(context, workload, model, stored_couplings)
    checkpoint = start.checkpoint if start.is_resuming else None  # A fork starts from its parent's.
    writer = CheckpointWriter(directory.checkpoints, settings.checkpoint, world.background, checkpoint)
    weights = SavedWeights(model, model_header, writer, checkpoint)
    return Run(
        state=state,
        model=model,
        model_header=model_header,
        rule=rule,
        hooks=hooks,
        average=average,
        best=_best_models(context, weights, loader, state, start),
        loader=loader,
        timeline=timeline,
        stopper=context.stopper(),
        watch=workload.watch,
        monitor=Monitor(workload.task_data, timeline, rule, diagnostics, world, flops, context.started_at),
        directory=directory,
        writer=writer,
        weights=weights,
        saved_step=state.step if checkpoint else None,
    )


def _checkpoint_to_continue(context: Context) -> tuple[Checkpoint | None, list[Path]]:
    """Returns the newest intact checkpoint, if there is any, and the damaged ones that are newer."""
    directory, channel = context.directory, context.world.no_timeout
    checkpoint, damaged = newest_checkpoint(directory.checkpoints, channel)
    if not checkpoint and channel.on_main(directory.model_file.exists):
        raise InputError(
            f"{directory.path} has a model but no checkpoint to continue from, as after `clean all=true`. "
            f"Start a new run from its weights, with init_from={directory.path}."
        )
    return checkpoint, damaged


class _Updates(NamedTuple):
    """Holds the update rule, which changes the weights in a step, and the hooks that run after it."""

    rule: UpdateRule
    hooks: dict[str, Hook]
    average: WeightAverage | None
    diagnostics: UpdateDiagnostics


def _updates(
    context: Context,
    workload: Workload,
    model: ShardedModel,
    timeline: Timeline,
    state: RunState,
    start: Start,
) -> _Updates:
    """Builds the update rule and the hooks, and gives them the state that the checkpoint has for them."""
    settings = context.settings
    diagnostics = UpdateDiagnostics(model, settings.diagnostics, settings.logging.every_steps)
    tasks = [member.task for member in workload.members.values()]
    hooks = _hooks(context, model)
    callbacks = [hook for hook in hooks.values() if isinstance(hook, UserCallback)]
    if any(callback.sees_metrics for callback in callbacks):
        refuse_unfit_validation(context, workload)
    before_step = [callback.before_step for callback in callbacks if callback.sees_gradients]
    rule = build_rule(
        settings, model, timeline.schedule, state, diagnostics, tasks, before_step, not start.is_resuming
    )
    average = WeightAverage(model, settings.training.ema_decay) if settings.training.ema_decay else None
    if average:
        hooks["ema"] = average
    start.restore(model, rule, hooks)
    log.info("Schedule: %s", timeline.describe(state))
    return _Updates(rule, hooks, average, diagnostics)


def _best_models(
    context: Context, weights: SavedWeights, loader: Loader, state: RunState, start: Start
) -> BestModels:
    """Returns the run's ranking of validated models, after checking the files of the ranked ones."""
    options, directory = context.settings.best, context.directory
    best = BestModels(options, weights, directory, Goal(options, loader.data_with("val")))
    context.world.no_timeout.on_main(lambda: start.take_over_files(best.files(state)))
    if best.files(state):
        context.world.no_timeout.on_main(lambda: restore_best_files(directory, state.rankings, state.step))
    best.note_checkpoint(state)
    return best


def _check_new_run(context: Context, workload: Workload, run: Run) -> None:
    """Makes the checks of the model file and of the data that only a run's first start needs."""
    if context.settings.checkpoint.verify_model and foreign_target(run.model_header.recipe):
        refuse_unloadable(context, run.model, run.loader, run.model_header)
    context.world.no_timeout.on_main(lambda: warn_of_doubtful_data(workload.task_data.values()))


def _open_reports(context: Context, run: Run, damaged: list[Path], stack: ExitStack) -> None:
    """Opens the run's logs, and starts a profiler if one is asked for. This changes the run directory."""
    settings, world, directory, state = context.settings, context.world, context.directory, run.state
    with world.no_timeout.failing_together():
        if world.is_main:
            set_aside(damaged)
            reporter = MainReporter(directory, settings, state.step, state.log_bytes, context.signals)
            run.monitor.reporter = stack.enter_context(closing(reporter))
    if settings.diagnostics.profile_steps:
        profiler = Profiler(settings.diagnostics, steady(directory.path / "profile"), world, state.step)
        run.hooks["profiler"] = stack.enter_context(closing(profiler))


def _initial_model(
    context: Context, workload: Workload, statistics: CachedStatistics, start: Start
) -> tuple[ShardedModel, SavedModel]:
    """Returns the sharded model with its first weights, and its header for saving.

    A run that continues takes all from its checkpoint, and no longer needs the source of `init_from`.
    """
    settings, checkpoint = context.settings, start.checkpoint
    pretrained = {}
    if checkpoint:
        saved, origins = checkpoint.content["model"]["recipe"], checkpoint.content["model"]["origins"]
    else:
        with context.world.no_timeout.failing_together():
            pretrained = find_pretrained(settings, workload.members)
        saved, origins = None, origins_of(pretrained)
    recipe = prepare_recipe(settings, workload.members, statistics, origins, saved)
    if not start.is_resuming:
        warn_of_unheeded_options(settings, workload.members, recipe)
    module, deferred = models.build_module(
        context, workload.members, recipe, None if checkpoint else pretrained
    )
    start.check_model(recipe, module)
    log.info("%s", _layer_table(module, depth=4 if settings.tasks else 3))
    weights = checkpoint.tensors.within("model") if checkpoint else None
    model = models.shard_module(context, module, deferred, weights)
    models.hold_layers_still(model.module, settings.training)
    check_split_model(context, workload, model, recipe, is_first_start=not start.is_resuming)
    dtype = str(context.dtype).removeprefix("torch.")
    return model, SavedModel(recipe, dtype, {}, origins, seed=settings.model_seed)


def _layer_table(module: nn.Module, depth: int) -> str:
    """Returns a table of the model's layers and their parameter counts."""
    table = torchinfo.summary(module, depth=depth, verbose=0)
    # Its own totals count a tied weight once for each layer that uses it.
    table.total_params = sum(parameter.numel() for parameter in module.parameters())
    table.trainable_params = sum(p.numel() for p in module.parameters() if p.requires_grad)
    return str(table)


def _hooks(context: Context, model: ShardedModel) -> dict[str, Hook]:
    """Returns what runs after each update, by the name under which a checkpoint stores its state."""
    training = context.settings.training
    hooks: dict[str, Hook] = {}
    if context.world.size > 1 and model.running_buffers():
        hooks["buffers"] = SharedBuffers(model)
    for index, callback in enumerate(build(training.callbacks)):
        name = f"callback_{index}"
        hooks[name] = UserCallback(model, callback, name)
    if training.gc_every_steps or training.empty_cache_every_steps:
        hooks["housekeeping"] = Housekeeping(training, context.world)
    return hooks


def _try_out(settings: Settings, loader: Loader, model: ShardedModel, best: BestModels) -> None:
    """Runs the task's checks and a short validation, to find a fault now and not after hours of training."""
    tasks = {id(data.task): data.task for data in loader.task_data.values()}  # A mix's sources share one.
    with model.evaluating():
        for task in tasks.values():
            task.check_at_start(model, model.to_device)
    goal, is_needed = best.goal, best.is_enabled or bool(settings.best.score)
    if num_batches := max(settings.validation.sanity_batches, is_needed):
        metrics = score(model, loader, "val", num_batches=num_batches) or {}
        if goal.value(metrics) is None:  # These few batches may lack the labels of the objective.
            metrics = score(model, loader, "val") or {}
        if metrics or is_needed:
            goal.required_value(metrics)
    if goal.names:
        log.info("Objective: %s %s", goal.mode, ", ".join(goal.names))
    if settings.logging.wandb_project:
        import_extra("wandb", "wandb")
