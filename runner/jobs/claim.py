"""Claims a run's directory for one start, and refuses a start that does not fit the run that is there."""

import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from runner.base.errors import InputError, explain
from runner.config.check import refuse_changes
from runner.config.options import OptionError
from runner.config.overrides import keys_of
from runner.config.starting import Resume
from runner.data.task_data import TaskData, sources_by_name
from runner.jobs.context import Context
from runner.jobs.statistics import CachedStatistics
from runner.jobs.workload import Workload, build_workload
from runner.parallel.world import raised_by_all
from runner.report.console import logging_to_file
from runner.store.labels import relabel
from runner.store.provenance import record_failure
from runner.store.run_directory import to_yaml

log = logging.getLogger(__name__)


@contextmanager
def claimed(context: Context, command: Sequence[str]) -> Iterator[bool]:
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
            relabel(directory, settings.as_dict(), keys_of(word for word in command if "=" in word))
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


def refuse_other_files(context: Context) -> None:
    """Refuses to report a finished run's metrics as those of other data. Its own data may be gone."""
    saved, config = context.directory.config, context.settings.as_dict()
    try:
        workload = build_workload(context)
    except InputError as error:
        if any(saved.get(key) != config[key] for key in ("data", "tasks")):
            raise
        log.warning(
            "The data cannot be opened now, so the metrics are those of the data as it was. %s", error
        )
        return
    statistics = CachedStatistics(context, workload.watch, may_write=False)
    context.world.no_timeout.on_main(partial(check_data, context, workload.task_data, statistics))


def refuse_unfit_validation(context: Context, workload: Workload) -> None:
    """Refuses a start whose validations are not those that an `after_validation` callback relies on.

    The keys under `validation` are otherwise free to change. But such a callback may act on what it sees.
    """
    if not any("val" in data.splits for data in workload.task_data.values()):
        raise InputError("training.callbacks: after_validation needs validation data. Give data.val.")
    first = context.world.no_timeout.on_main(lambda: context.directory.config["validation"])
    for key in ("every_steps", "max_samples", "limit"):
        if (value := getattr(context.settings.validation, key)) != first.get(key):
            problem = (
                f"the run began with {first.get(key)}, and a callback's after_validation may act on each "
                "validation. Keep the value that the run began with."
            )
            raise raised_by_all(OptionError(f"validation.{key}", value, problem))


def _refuse_amending_nothing(resume: Resume) -> None:
    """Refuses the `resume.*` options for a new run."""
    for key, value in resume.as_dict().items():
        if value:
            problem = "there is no run to continue in run_dir. Name an existing run, or leave this key out."
            raise OptionError(f"resume.{key}", value, problem)


def check_data(
    context: Context, task_data: Mapping[str, TaskData], statistics: CachedStatistics
) -> dict[str, str]:
    """Logs each split, and returns their fingerprints. They must be those that the run began with."""
    for name, source in sources_by_name(task_data.values()).items():
        log.info("Data, %s: %s", name, source.describe())
    fingerprints = statistics.fingerprints(task_data.values())
    before = context.directory.provenance.get("data", fingerprints)
    if changed := [name for name in before | fingerprints if before.get(name) != fingerprints.get(name)]:
        raise InputError(
            f"The data has changed since {context.directory.path} started: {', '.join(changed)}. "
            "Point the data keys at the original files, as `resume` does with the run's own keys, or use "
            "another run_dir."
        )
    return fingerprints
