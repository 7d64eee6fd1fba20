"""Chooses the code that a command runs: the copy that a run or a sweep keeps, or today's files."""

import platform
from pathlib import Path
from typing import Any, Literal

from runner.base import slurm_job
from runner.base.errors import InputError
from runner.config.check import resume_command
from runner.config.options import Options, option
from runner.store.code_copy import CodeCopy
from runner.store.code_import import Code
from runner.store.live_code import digests_of_main
from runner.store.stored_run import SWEEP_FILE, StoredRun, runs_in, starts_in
from runner.store.user_modules import Sources, modules_named, sources_for, with_imports

Choice = Literal["saved", "current"]


class CodeChoice(Options):
    """Holds the option `code`, which every command on a stored run takes."""

    code: Choice = option(
        "saved",
        (
            "The version of your own Python modules to run: the copy that the run has `saved`, or the "
            "`current` files."
        ),
    )


def code_for_first_command(run_dir: object, config: Any, choice: Choice | None = None) -> Code:
    """Returns the code for a command that gives a whole config, and that may have been given before.

    If the run in `run_dir` was trained with other code than today's, the user must give a `choice`.
    """
    if not isinstance(run_dir, str | Path) or not (run := StoredRun(run_dir)).config_file.exists():
        return Code(sources_for(config))
    if choice is None and _failed_before_saving(run):
        return Code(_todays(CodeCopy(run.path), config))
    if choice != "current":
        _refuse_edited_main(run, config)
    # Nobody has typed the command of a job that SLURM starts again.
    if choice is None and not slurm_job.is_restart():
        advice = "runner.run takes the same choice, as code='saved' or code='current'."
        _refuse_edits(_copy_for(run), run.path, advice)
    return code_for_run(run, config, choice or "saved")


def code_for_run(run: StoredRun, config: Any, choice: Choice, weights: Path | None = None) -> Code:
    """Returns the code for a command on a stored run, and prints which files differ from today's.

    If the command's `weights` are those of another run, the modules of that run take precedence.
    """
    copies = {copy.folder: copy for copy in (_copy_for(run), CodeCopy.of_weights(weights or run.path))}
    sources: Sources = {}
    for copy in copies.values():
        sources |= _todays(copy, config) if choice == "current" else copy.read()
        _tell_differences(copy, choice)
    if not sources and (sources := sources_for(config)) and run.provenance["events"]:
        print(f"{run.path} has no copy of its code, so today's files are used.", flush=True)
    code = Code(sources)
    code.include(modules_named(config))
    return code


def plan_sweep(folder: Path, configs: Any, choice: Choice | None) -> None:
    """Copies the code of all the jobs' `configs` into a sweep's folder, unless it keeps its earlier copy."""
    copy = CodeCopy(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if choice is None and not slurm_job.is_restart() and copy.differences():
        started = (job for job in runs_in(folder) if job.summary)
        if not all(map(_failed_before_saving, started)):
            _refuse_edits(
                copy, folder, "To add jobs to the sweep, add code=saved or code=current to this command."
            )
        choice = "current"
    _tell_differences(copy, choice or "saved")
    if choice == "current" or not copy.exists:
        copy.keep(_todays(copy, configs))
    else:
        copy.add(with_imports(modules_named(configs), copy.read()))


def code_for_job(job: StoredRun, choice: Choice | None) -> Code:
    """Returns the code of a sweep's job: its own copy once it has started, and else the sweep's.

    With the choice `current`, `plan_sweep` has made today's files the sweep's copy.
    """
    own, sweeps = CodeCopy(job.path), _copy_of_sweep(job)
    if own.exists and choice != "current" and not _failed_before_saving(job):
        return Code(own.read())
    return Code(sweeps.read(), [sweeps]) if sweeps else Code({})


def _copy_of_sweep(job: StoredRun) -> CodeCopy | None:
    return next((CodeCopy(each) for each in job.path.parents if (each / SWEEP_FILE).is_file()), None)


def _copy_for(run: StoredRun) -> CodeCopy:
    """Returns a run's copy. A sweep's job that has not started yet has the sweep's."""
    is_planned = run.config_file.exists() and not run.provenance["events"]
    own = CodeCopy(run.path)
    return (_copy_of_sweep(run) or own) if is_planned and not own.exists else own


def _todays(copy: CodeCopy, config: Any) -> Sources:
    """Returns the current files of the modules in `copy`, and of any others that `config` may run."""
    sources = copy.todays()
    return sources | sources_for(config, sources)


def _failed_before_saving(run: StoredRun) -> bool:
    """Tells whether a run failed before it saved anything, so that other code can begin it anew."""
    return run.summary.get("status") == "failed" and not any(run.checkpoints.glob("step_*"))


def _tell_differences(copy: CodeCopy, choice: Choice) -> None:
    if changed := ", ".join(copy.differences()):
        used = "Today's are used." if choice == "current" else "The copy is used; code=current takes today's."
        print(f"Today's files differ from those in {copy.path}: {changed}. {used}", flush=True)


def _refuse_edits(copy: CodeCopy, path: Path, advice: str) -> None:
    if changed := copy.differences():
        raise InputError(
            f"The code has changed since {path} started: {', '.join(changed)}.\n"
            "To train anew with today's code, use another folder.\n"
            f"To continue with the code that it began with: {resume_command(path)}\n"
            f"To continue with today's code: {resume_command(path)} code=current\n{advice}"
        )


def _refuse_edited_main(run: StoredRun, config: Any) -> None:
    """Refuses changed classes of a script or notebook. Their bytecode compares within one Python only."""
    starts = starts_in(run.provenance)
    if not starts or starts[-1]["versions"].get("python") != platform.python_version():
        return
    then, now = starts[-1].get("main_code", {}), digests_of_main(config)
    if changed := [name for name in then if name in now and now[name] != then[name]]:
        raise InputError(
            f"The code has changed since {run.path} started: {', '.join(changed)}, or a global variable that "
            "it reads. A run keeps no copy of a script or notebook. Undo the change, or give code='current' "
            "to continue with it. For a new experiment, use another run_dir."
        )
