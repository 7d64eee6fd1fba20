"""One start of a run: claim its directory, build it, restore it, fit it, and record how it ended."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
import torchinfo

from runner.base.errors import InputError, RunError, explain
from runner.base.options import OptionError
from runner.base.settings import Resume
from runner.base.signals import stopped_by
from runner.config import refuse_changes
from runner.contracts import named_tensors
from runner.data.stream import Stream
from runner.engine import scoring
from runner.engine.fit import Run, fit, summary_of
from runner.engine.monitor import Monitor
from runner.engine.state import RunState
from runner.engine.stopping import Stop, Stopper
from runner.jobs import assembly
from runner.jobs.context import Context
from runner.jobs.statistics import CachedStatistics
from runner.parallel.devices import device_name
from runner.parallel.model import ShardedModel
from runner.parallel.world import raised_by_all
from runner.report.console import logging_to_file
from runner.report.reporter import MainReporter, Reporter
from runner.store.checkpoints import CheckpointWriter, newest_checkpoint, set_aside
from runner.store.model_file import SavedModel, check_weights
from runner.store.provenance import Provenance, record_failure
from runner.store.run_directory import to_yaml

log = logging.getLogger(__name__)


def train(context: Context) -> dict[str, Any]:
    """Returns the run's summary."""
    world, directory = context.world, context.directory
    with ExitStack() as stack:
        if not world.patient.on_main(lambda: stack.enter_context(_claimed(context))):
            log.info("%s is finished already. To train on, give resume.extend_to=STEPS.", directory.path)
            return world.patient.on_main(directory.read_summary)
        run = _assemble(context, stack)
        try:
            stop = fit(run)
        except RunError as error:
            if error.on_all_ranks:
                run.writer.wait()
                world.patient.on_main(lambda: directory.update_summary(**summary_of(run)))
            raise
        summary = _conclude(context, run, stop)
    if stop and stop.signal_number:
        consequence = (
            f"Saved at step {run.state.step}. Continue with: python -m runner resume {directory.path}"
        )
        raise raised_by_all(stopped_by(stop.signal_number, consequence))
    return summary


@contextmanager
def _claimed(context: Context) -> Iterator[bool]:
    """Holds the directory's lock and log, on rank 0. Yields whether there is anything left to do."""
    settings, directory = context.settings, context.directory
    is_own_folder = not directory.path.exists()
    if directory.config_file.exists():
        refuse_changes(directory.read_config(), settings)
    with directory.locked():
        is_new = not directory.config_file.exists()
        if is_new:
            _refuse_amending_nothing(settings.resume)
            directory.write_config(settings.as_dict())
        else:
            refuse_changes(directory.read_config(), settings)
        if is_done(context):
            yield False
            return
        try:
            with logging_to_file(directory.log_file):
                log.debug("Config:\n%s", to_yaml(settings.as_dict()))
                yield True
        except BaseException as error:
            if is_new and isinstance(error, InputError) and not directory.provenance_file.exists():
                # Nothing has run, so the corrected command must not be refused as another experiment.
                directory.config_file.unlink()
                directory.log_file.unlink()
                if is_own_folder:
                    shutil.rmtree(directory.path, ignore_errors=True)
            elif explain(error)[1] < 128:
                record_failure(directory, explain(error)[0])
            raise


def is_done(context: Context) -> bool:
    summary, resume = context.directory.read_summary(), context.settings.resume
    return summary.get("status") == "finished" and resume.extend_to in (None, summary["step"])


def _refuse_amending_nothing(resume: Resume) -> None:
    for key, value in resume.as_dict().items():
        if value:
            raise OptionError(f"resume.{key}", value, "there is no run to continue in run_dir.")


def _assemble(context: Context, stack: ExitStack) -> Run:
    settings, world, directory = context.settings, context.world, context.directory
    log.info("Run directory: %s", directory.path)
    _describe_layout(context)
    streams, mode = assembly.build_streams(context)
    statistics = CachedStatistics(context, may_write=True)
    fingerprints = world.patient.on_main(lambda: _check_data(context, streams, statistics))
    recipe = next(iter(streams.values())).task.prepare(settings.model, statistics)
    module = assembly.build_module(context, streams, recipe)
    assembly.freeze(module, settings.training.freeze)
    log.info("%s", torchinfo.summary(module, depth=3, verbose=0))

    checkpoint, damaged = newest_checkpoint(directory.checkpoints, world.patient)
    model = ShardedModel(module, world, settings.training)
    timeline = assembly.build_timeline(settings, streams, mode)
    rule = assembly.build_rule(settings, model, timeline.schedule)
    state = RunState.from_json(checkpoint.content["state"]) if checkpoint else timeline.first_state()
    if checkpoint:
        check_weights(named_tensors(module), checkpoint.tensors.within("model"))
        model.load_weights(checkpoint.tensors.within("model"))
        rule.restore(checkpoint.tensors.within("optimizer"))
    log.info("Schedule: %s", timeline.schedule.describe(state.clock_end))
    loader = assembly.build_loader(context, streams)
    scoring.try_validation(model, loader, settings.validation.sanity_batches)

    amendments = world.patient.on_main(lambda: _record_start(context, state, fingerprints))
    reporter = Reporter()
    if world.is_main:
        set_aside(damaged)
        reporter = MainReporter(directory, settings.logging, state.step, state.metrics_bytes)
    log.info(
        "%s step %d of %d.", "Resuming at" if checkpoint else "Starting at", state.step, state.total_steps
    )
    return Run(
        state=state,
        model=model,
        model_header=SavedModel(recipe, str(context.dtype).removeprefix("torch."), {}).header(),
        rule=rule,
        loader=loader,
        timeline=timeline,
        stopper=Stopper(settings.training, context.signals, world.host, context.started_at),
        monitor=Monitor(streams, timeline, reporter, rule, world, context.started_at),
        reporter=stack.enter_context(closing(reporter)),
        directory=directory,
        writer=CheckpointWriter(directory.checkpoints, settings.checkpoint.keep, world.background),
        amendments=amendments,
        saved_step=state.step if checkpoint else None,
    )


def _describe_layout(context: Context) -> None:
    world, training = context.world, context.settings.training
    note = " (a world of one: there is nothing to shard)" if world.size == 1 and training.zero_stage else ""
    log.info(
        "Layout: %d %s on %s, %s, ZeRO stage %d%s",
        world.size,
        "process" if world.size == 1 else "processes",
        device_name(world.device),
        training.precision,
        training.zero_stage,
        note,
    )


def _check_data(
    context: Context, streams: Mapping[str, Stream], statistics: CachedStatistics
) -> dict[str, str]:
    fingerprints = {}
    for stream in streams.values():
        for name, split in stream.splits.items():
            log.info("Data, %s: %s", stream.label(name), split.source.describe())
            fingerprints[stream.label(name)] = statistics.fingerprint(split.source)
    Provenance(context.directory).refuse_other_data(fingerprints)
    return fingerprints


def _record_start(context: Context, state: RunState, fingerprints: Mapping[str, str]) -> list[dict[str, Any]]:
    """Returns all amendments of the run, this start's included."""
    world, training, resume = context.world, context.settings.training, context.settings.resume
    provenance = Provenance(context.directory)
    amendments = provenance.record["amendments"]
    length = max([state.total_steps, *(amendment["extend_to"] or 0 for amendment in amendments)])
    if resume.extend_to is not None and resume.extend_to < length:
        raise OptionError("resume.extend_to", resume.extend_to, f"the run is {length} steps long already.")
    # The same command, run again after a pre-emption, must not amend the run a second time.
    is_repeat = bool(amendments) and resume.as_dict().items() <= amendments[-1].items() and resume.extend_to
    if resume != Resume() and not is_repeat:
        amendments.append({"step": state.step, **resume.as_dict()})
    layout = {
        "device": device_name(world.device),
        "processes": world.size,
        "threads": torch.get_num_threads(),
        "zero_stage": training.zero_stage,
        "micro_batch_size": training.micro_batch_size,
    }
    provenance.started(state.step, fingerprints, layout)
    context.directory.update_summary(status="running", step=state.step)
    return amendments


def _conclude(context: Context, run: Run, stop: Stop | None) -> dict[str, Any]:
    directory, step = context.directory, run.state.step
    weights = {} if stop else run.model.weights()
    if context.settings.logging.plots and not (stop and stop.signal_number):
        _draw(run)

    def record() -> dict[str, Any]:
        if not stop:
            SavedModel(**run.model_header, weights=weights).write(directory.model_file)
        run.reporter.sync()
        Provenance(directory).stopped(step, stop.reason if stop else "finished")
        log.info(
            "%s at step %d: %s", f"Stopped by {stop.reason}" if stop else "Finished", step, directory.path
        )
        return directory.update_summary(status="stopped" if stop else "finished", **summary_of(run))

    return context.world.patient.on_main(record)


def _draw(run: Run) -> None:
    for name, figure in scoring.figures(run.model, run.loader):
        run.reporter.figure(run.state.step, name, figure)
    if run.reporter.rows:
        from runner.report.plots import learning_curves

        curves = learning_curves({"": run.reporter.rows}, scoring.objective_names(run.loader))
        run.reporter.figure(run.state.step, "learning_curve", curves)
