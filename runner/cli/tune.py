"""Implements the command `tune`, which times a few steps of several layouts and prints the fastest.

Each trial runs in a new process, so that its peak memory is its own.
"""

import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from runner.base.errors import InputError, RunError
from runner.base.signals import SignalWatch, stopped_by
from runner.cli import overrides, training
from runner.config.options import Options, option
from runner.config.settings import Settings
from runner.config.training import SINGLE_PROCESS, Training
from runner.experiment.launcher import Launcher
from runner.launch.processes import how_it_ended
from runner.store.stored_run import StoredRun

if TYPE_CHECKING:
    from runner.experiment.layout_search import Layout, Search

_HEADER = f"{'estimated':>20}{'measured':>20}\n" + f"{'s/step':>11}{'GB':>9}" * 2 + "  layout"


class TuneOptions(Options):
    """Holds the options of the command `tune`."""

    steps: int = option(6, "The number of steps in each trial. The first is not timed.", minimum=2)
    trials: int = option(
        8,
        "The number of layouts to try. If none fits in memory, further trials follow that need less.",
        minimum=1,
    )
    memory_gb: float | None = option(
        None,
        (
            "The most memory that one process may use, in GB. With null, any trial fits that does not run "
            "out of memory."
        ),
        above=0,
    )


def tune(arguments: list[str], launcher: Launcher) -> int:
    """Estimates each combination of the layout's keys that the arguments leave open, and tries the best."""
    if launcher.cluster:
        raise InputError("tune starts its own processes: use training.processes, not torchrun.")
    options, arguments = overrides.split_options(TuneOptions, arguments)
    typed = {key.lstrip("+"): value for key, _, value in (each.partition("=") for each in arguments)}
    fixed = {key.removeprefix("training.") for key in typed}
    fixed |= {"zero_stage"} if "sharding" in typed else set()
    # Replicas need a stage that shards, which the search may still raise.
    is_stage_open = typed.get("training.replicas", "1") != "1" and "zero_stage" not in fixed
    with tempfile.TemporaryDirectory(prefix="runner-tune-") as name:
        folder = Path(name)
        added = [f"training.stop_at_step={options.steps}", f"logging.every_steps={options.steps}"]
        added += ["logging.plots=false", "logging.tensorboard=false", "logging.wandb_project=null"]
        added += [f"run_dir='{folder}/run'", f"stats.file='{folder}/stats.h5'", "stats.mode=update"]
        # The full batch is the one that has to fit.
        added += [f"training.rampup.{key}" for key in ("start=null", "increment=1", "samples=1")]
        arguments = _overridden(arguments, added + ["training.zero_stage=2"] * is_stage_open)

        def search(settings: Settings) -> None:
            defaults = Training().as_dict()
            preset = {key for key, value in settings.training.as_dict().items() if value != defaults[key]}
            # A preset's micro-batch suits some other machine, so it is only one of the candidates.
            preset -= {"micro_batch_size", "micro_batch_tokens", *["zero_stage"] * is_stage_open}
            found = _plan(settings, fixed | preset, options, launcher)
            print(_overrides(_try_layouts(found, options, partial(_trial, arguments, folder, launcher))))

        return training.run_hydra(arguments, launcher, instead=search, own_keys=TuneOptions.declared())


def _overridden(arguments: list[str], added: list[str]) -> list[str]:
    """Inserts the `added` overrides after a command line's own, since Hydra wants all in one stretch."""
    ends = (place + 1 for place, each in enumerate(arguments) if "=" in each and not each.startswith("-"))
    end = max(ends, default=len(arguments))
    return [*arguments[:end], *added, *arguments[end:]]


def _plan(settings: Settings, fixed: set[str], options: TuneOptions, launcher: Launcher) -> "Search":
    """Surveys the model, and returns the search over the layouts that keep the `fixed` keys."""
    from runner.experiment.layout_search import Search, list_layouts
    from runner.jobs.survey import Survey

    launcher.count_processes(settings)  # It refuses keys that no layout could keep.
    alone = replace(settings, training=replace(settings.training, processes=1, **SINGLE_PROCESS))
    survey = Survey(**replace(launcher, isolates_jobs=True).start("survey", alone, steps=options.steps))
    layouts = list_layouts(
        survey,
        settings.training,
        fixed,
        lambda each: launcher.count_processes(replace(settings, training=each)),
    )
    print(f"Layouts to choose from: {len(layouts)}\n{_HEADER}", flush=True)
    return Search(survey, layouts, options.memory_gb and options.memory_gb * 1e9)


def _try_layouts(
    search: "Search", options: TuneOptions, trial: Callable[["Layout"], tuple[float, float]]
) -> "Layout":
    """Runs the trials, prints a line for each, and returns the fastest layout that fits."""
    num_trials, last_error = 0, ""
    while (num_trials < options.trials or not search.seconds) and (layout := search.next()):
        expected = _columns(*search.expected(layout))
        try:
            result = trial(layout)
        except MemoryError:
            search.note_out_of_memory(layout)
            outcome, remark = f"{'out of memory':>20}", ""
        except RunError as failure:
            # What fails alike in two layouts, or without any axis, before a trial has run, is the config.
            is_hopeless = not search.has_run and (not layout.axes or str(failure) == last_error)
            if is_hopeless or failure.exit_status > 128:
                raise
            search.note_refusal(layout, last_error := str(failure))
            print(f"{expected}{'failed':>20}  {_overrides(layout)}: {last_error.splitlines()[-1][:200]}")
            continue
        else:
            outcome = _columns(*result)
            remark = "" if search.note_result(layout, *result) else ": over the limit"
        num_trials += 1
        print(f"{expected}{outcome}  {_overrides(layout)}{remark}", flush=True)
    if not search.seconds:
        limit = f" memory_gb={options.memory_gb:g}" if options.memory_gb else ""
        cures = "more processes, a smaller model or smaller samples, or training.precision=bf16"
        raise RunError(f"No layout fits{limit}. Try {'a higher limit, ' * search.has_run}{cures}.")
    return min(search.seconds, key=search.seconds.__getitem__)


def _trial(arguments: list[str], folder: Path, launcher: Launcher, layout: "Layout") -> tuple[float, float]:
    """Runs one trial, and returns the seconds of a step and the peak bytes of a rank.

    It raises a `MemoryError` if the trial has run out of memory, and a `RunError` if it has failed otherwise.
    """
    run = StoredRun(folder / "run")
    shutil.rmtree(run.path, ignore_errors=True)  # The checkpoints of a large model would fill the disk.
    command = [sys.executable, "-m", "runner", *_overridden(arguments, _overrides(layout).split())]
    status, errors = _run(command, launcher.signals)
    if status == -signal.SIGKILL or re.search("Out of memory|killed by SIGKILL", errors):
        raise MemoryError
    if status:
        message = re.split(r"(?m)^Error: ", errors)[-1].strip() or how_it_ended(status)
        raise InputError(message) if status == InputError.exit_status else RunError(message)
    if not (seconds := run.summary["seconds_per_step"]):
        raise InputError("tune has no step to time. Give training.steps a value above 0.")
    return seconds, 1e6 * max(row.get("memory/peak_mb", 0) for row in run.rows)


def _run(command: list[str], signals: SignalWatch) -> tuple[int, str]:
    """Returns a command's exit status and its error output.

    A stop signal kills it with its ranks, which would otherwise save a checkpoint that nobody needs.
    """
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        while not signals.received:
            with suppress(subprocess.TimeoutExpired):
                errors = process.communicate(timeout=0.2)[1]
                if not signals.received:
                    return process.returncode, errors
        if process.poll() is None:
            for each in (process, *psutil.Process(process.pid).children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.communicate()  # The ranks hold the pipe until they are gone.
    raise stopped_by(signals.received, "Tuning was not finished.")


def _columns(seconds: float, num_bytes: float) -> str:
    return f"{seconds:11.4f}{num_bytes / 1e9:9.3g}"


def _overrides(layout: "Layout") -> str:
    keys = {key: getattr(layout.training, key) for key in ("zero_stage", "activation_checkpointing")}
    texts = {
        key: "null" if value is None else str(value).lower() for key, value in (keys | layout.keys).items()
    }
    return " ".join(f"training.{key}={text}" for key, text in texts.items())
