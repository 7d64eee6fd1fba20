"""The job `train`: claims a run's directory, builds or restores the run, trains, and records how it ended."""

import bisect
import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from runner.base.errors import InputError, RunError, explain
from runner.base.fingerprint import fingerprint
from runner.base.followed import following
from runner.base.signals import stopped_by
from runner.config.check import refuse_changes, resume_command
from runner.config.options import OptionError
from runner.config.settings import Resume
from runner.data.task_data import TaskData
from runner.engine.loop import fit
from runner.engine.state import RunState
from runner.jobs.assembly import assemble
from runner.jobs.conclusion import conclude
from runner.jobs.context import Context
from runner.jobs.statistics import CachedStatistics
from runner.jobs.workload import build_workload
from runner.launch import slurm
from runner.parallel.devices import device_name
from runner.parallel.world import raised_by_all
from runner.report.console import logging_to_file
from runner.store.checkpoints import list_checkpoints
from runner.store.code_copy import CodeCopy
from runner.store.code_import import Code, code_in_use
from runner.store.files import DamagedFile
from runner.store.provenance import Provenance, record_failure
from runner.store.run_directory import to_yaml

log = logging.getLogger(__name__)


def train(context: Context, command: Sequence[str] = ()) -> dict[str, Any]:
    """Trains or continues a run on this rank, and returns its summary. The user has typed `command`."""
    world, directory = context.world, context.directory
    with ExitStack() as stack:
        if not world.no_timeout.on_main(lambda: stack.enter_context(_claimed(context))):
            _refuse_other_files(context)
            log.info("%s is finished already. To train on, give resume.extend_to=STEPS.", directory.path)
            return world.no_timeout.on_main(lambda: directory.summary)
        with world.no_timeout.failing_together():
            stack.enter_context(following(directory.path))
        log.info("Run directory: %s", directory.path)
        _describe_layout(context)
        workload = build_workload(context)
        statistics = CachedStatistics(context, workload.watch, may_write=True)
        stack.enter_context(workload.watch.blaming_changed_files())
        fingerprints = world.no_timeout.on_main(partial(_check_data, context, workload.task_data, statistics))
        workload.warn_of_idle_devices(context)
        run = assemble(
            context, workload, statistics, stack, partial(_start, context, fingerprints, command, stack)
        )
        try:
            stop = fit(run)
        except Exception as error:
            if isinstance(error, RunError) and error.on_all_ranks:
                run.writer.wait()
                world.no_timeout.on_main(lambda: directory.update_summary(**run.summary()))
            elif world.size == 1:  # The lock must outlast a checkpoint that is still being written.
                with suppress(RunError, OSError):
                    run.writer.wait()
            raise
        summary = conclude(context, run, workload.members, stop)
    if stop and stop.signal_number:
        consequence = f"Saved at step {run.state.step}. Continue with: {resume_command(directory.path)}"
        raise raised_by_all(stopped_by(stop.signal_number, consequence))
    return summary


@contextmanager
def _claimed(context: Context) -> Iterator[bool]:
    """Holds the directory's lock and log file, on rank 0. Yields whether there is anything left to do.

    It saves a new run's config. If the run then fails before it has started, it removes that config again.
    """
    settings, directory = context.settings, context.directory
    makes_folder = not directory.path.exists()
    if not directory.config_file.exists():
        _refuse_amending_nothing(settings.resume)
    with directory.locked():
        is_new = not directory.config_file.exists()
        if is_new:
            for path in (directory.metrics_file, directory.model_file, directory.checkpoints):
                if path.exists():
                    raise InputError(
                        f"{path} would be overwritten, and belongs to no run. Use another run_dir."
                    )
            directory.write_config(settings.as_dict())
        else:
            refuse_changes(directory.config, settings)
        if _is_done(context):
            yield False
            return
        try:
            with logging_to_file(directory.log_file):
                log.debug("Config:\n%s", to_yaml(settings.as_dict()))
                yield True
        except BaseException as error:
            never_started = is_new and isinstance(error, Exception) and not directory.provenance_file.exists()
            if never_started:
                # Nothing has run, so the corrected command must not be refused as another experiment.
                directory.config_file.unlink()
            if never_started and isinstance(error, InputError):
                directory.log_file.unlink()
                if makes_folder:
                    shutil.rmtree(directory.path, ignore_errors=True)
            elif explain(error)[1] < 128:
                record_failure(directory, explain(error)[0])
            raise


def _is_done(context: Context) -> bool:
    summary, resume = context.directory.summary, context.settings.resume
    return summary.get("status") == "finished" and resume.extend_to in (None, summary["step"])


def _refuse_other_files(context: Context) -> None:
    """Refuses to report a finished run's metrics as those of other data. Its own data may be gone."""
    saved, config = context.directory.config, context.settings.as_dict()
    try:
        workload = build_workload(context)
    except InputError as error:
        if any(saved.get(key) != config[key] for key in ("data", "tasks")):
            raise
        log.warning("The scores are those of the data as it was. %s", error)
        return
    statistics = CachedStatistics(context, workload.watch, may_write=False)
    context.world.no_timeout.on_main(partial(_check_data, context, workload.task_data, statistics))


def _weights_fingerprint(path: Path) -> str:
    """Returns a digest of the file, run or checkpoint that `init_from` names."""
    models = [*path.glob("model*.safetensors"), *path.glob("best*/*.safetensors")]
    return fingerprint(None, [path] if path.is_file() else sorted(models or path.rglob("manifest.json")))


def _note_edits_since(source: Path, provenance: Provenance) -> None:
    """Names the modules that differ from those of the run that `init_from` names, whose code never runs."""
    sources = _code().sources
    with suppress(DamagedFile):
        theirs = CodeCopy.of_weights(source).checksums()
        if changed := [s.file for name, s in sources.items() if theirs.get(name, s.sha256) != s.sha256]:
            log.info("init_from: its run had other versions of %s. Today's are used.", ", ".join(changed))
            provenance.record["init_from_edits"] = changed


def _refuse_amending_nothing(resume: Resume) -> None:
    """Refuses the `resume.*` options for a new run."""
    for key, value in resume.as_dict().items():
        if value:
            raise OptionError(f"resume.{key}", value, "there is no run to continue in run_dir.")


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
    context: Context, task_data: Mapping[str, TaskData], statistics: CachedStatistics
) -> dict[str, str]:
    """Logs each split, and returns their fingerprints. They must be those that the run began with."""
    fingerprints = {}
    for data in task_data.values():
        for name, split in data.splits.items():
            log.info("Data, %s: %s", data.with_prefix(name), split.source.describe())
            fingerprints[data.with_prefix(name)] = statistics.fingerprint(split.source)
    before = context.directory.provenance.get("data", fingerprints)
    if changed := [name for name in before | fingerprints if before.get(name) != fingerprints.get(name)]:
        raise InputError(
            f"The data has changed since {context.directory.path} started: {', '.join(changed)}. "
            "Point the data keys at the original files, as `resume` does with the run's own keys, or use "
            "another run_dir."
        )
    return fingerprints


def _amend(amendments: list[dict[str, Any]], resume: Resume, state: RunState) -> None:
    """Adds this start's `resume.*` options to the run's `amendments`, to take effect at the present step."""
    pending = amendments[state.num_amendments :]
    length = max([state.total_steps, *(amendment["extend_to"] or 0 for amendment in pending)])
    if resume.extend_to is not None and resume.extend_to < length:
        raise OptionError("resume.extend_to", resume.extend_to, f"the run is {length} steps long already.")
    # The same command, run again after a pre-emption, must not amend the run a second time.
    is_same = bool(amendments) and resume.as_dict().items() <= amendments[-1].items()
    is_repeat = is_same and (resume.extend_to or slurm.is_restart())
    if resume != Resume() and not is_repeat:
        # The list stays sorted: after a return to an older checkpoint, some amendments lie ahead.
        bisect.insort(amendments, {"step": state.step, **resume.as_dict()}, key=lambda each: each["step"])


def _start(
    context: Context,
    fingerprints: Mapping[str, str],
    command: Sequence[str],
    stack: ExitStack,
    state: RunState,
) -> dict[str, Any]:
    """Records this start, and returns the provenance's essentials. Later imports go to the run's `code/`."""
    essentials = context.world.no_timeout.on_main(
        partial(_record_start, context, state, fingerprints, command)
    )
    code, copy = _code(), CodeCopy(context.directory.path)
    # Any rank or loader worker may be the only one to import a module.
    if not context.world.is_main:
        copy.add(code.sources)
    code.copies.append(copy)
    stack.callback(code.copies.remove, copy)
    return essentials


def _code() -> Code:
    code = code_in_use()
    assert code is not None
    return code


def _record_start(
    context: Context, state: RunState, fingerprints: Mapping[str, str], command: Sequence[str]
) -> dict[str, Any]:
    """Records this start in the provenance and the summary, and returns the provenance's essentials."""
    world, training = context.world, context.settings.training
    provenance = Provenance(context.directory)
    if provenance.damage:
        log.warning("%s It is begun anew from what the newest checkpoint knows.", provenance.damage)
    _amend(provenance.record["amendments"], context.settings.resume, state)
    layout = {
        "device": device_name(world.device),
        "processes": world.size,
        "threads": torch.get_num_threads(),
        "zero_stage": training.zero_stage,
        "micro_batch_size": training.micro_batch_size,
    }
    if context.settings.init_from and "init_from" not in provenance.record:
        provenance.record["init_from"] = _weights_fingerprint(Path(context.settings.init_from))
        _note_edits_since(Path(context.settings.init_from), provenance)
    is_resumed = state.step > 0 or bool(list_checkpoints(context.directory.checkpoints))
    CodeCopy(context.directory.path).keep(_code().sources, state.step if is_resumed else None)
    provenance.record_start(state.step, fingerprints, layout, command, context.settings.as_dict())
    if missing := ", ".join(provenance.record["code_not_kept"]):
        log.info("This run cannot be reproduced from its directory alone, which has no copy of %s.", missing)
    context.directory.update_summary(status="running", step=state.step)
    if context.settings.stats.mode == "update":
        context.index.save()
    if training.requeue and not slurm.job_id():
        log.warning("training.requeue=true has no effect: this is no SLURM job.")
    return provenance.essentials()
