"""The command `tune`: times a few real steps of each parallel layout, and prints the fastest that fits.

Each trial runs in a new process, so that its peak memory is its own.
"""

import itertools
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from runner.base.errors import InputError, RunError
from runner.base.signals import stopped_by
from runner.cli import overrides
from runner.config.check import check_config
from runner.config.options import Options, option
from runner.config.training import Training
from runner.experiment.launcher import Launcher
from runner.store.stored_run import StoredRun


class TuneOptions(Options):
    """The keys that `tune` itself takes."""

    steps: int = option(6, "The number of steps in each trial. The first is not timed.", minimum=2)
    memory_gb: float | None = option(
        None, "The most memory that a rank may use, in GB. By default, any trial fits that runs.", above=0
    )


TrainingKeys = dict[str, Any]
"""The values of `training.*` that make one trial."""

_MODEL_PARALLEL_KEYS = ("tensor_parallel", "context_parallel", "pipeline_parallel")


def _overrides(keys: TrainingKeys) -> list[str]:
    return [f"training.{key}={value}" for key, value in keys.items()]


class _Trials:
    """Runs trials of the command's `arguments` in `folder`, and keeps the times of those that fit."""

    def __init__(self, arguments: list[str], options: TuneOptions, folder: Path, launcher: Launcher) -> None:
        self._arguments, self._options, self._folder, self._launcher = arguments, options, folder, launcher
        self._numbers = itertools.count()
        self._done: dict[str, subprocess.CompletedProcess[str]] = {}
        self.seconds: dict[str, float] = {}
        """The time of a step in each trial that fits, by its overrides."""
        self.last: StoredRun

    def shrink_until_it_fits(self, keys: TrainingKeys, sizes: Iterable[int | str]) -> bool:
        """Tries the micro-batch `sizes` in turn, until one fits. Returns False if the keys are refused."""
        for size in sizes:
            trial = keys | {"micro_batch_size": size}
            name = " ".join(_overrides(trial))
            done = self._done.get(name) or self.run(trial)
            if done.returncode == InputError.exit_status:
                return False
            if name in self.seconds:
                break
        return True

    def run(self, keys: TrainingKeys) -> subprocess.CompletedProcess[str]:
        """Runs one trial, and prints a line with its time and memory."""
        name, steps = " ".join(_overrides(keys)), self._options.steps
        self.last = StoredRun(self._folder / str(next(self._numbers)))
        brief = [f"training.stop_at_step={steps}", f"logging.every_steps={steps}"]
        brief += ["logging.plots=false", "logging.tensorboard=false", "logging.wandb_project=null"]
        brief += [f"run_dir='{self.last.path}'", f"stats.file='{self._folder}/stats.h5'", "stats.mode=update"]
        # The full batch is the one that has to fit.
        brief += [f"training.rampup.{key}" for key in ("start=null", "increment=1", "samples=1")]
        command = [sys.executable, "-m", "runner", *self._arguments, *brief, *_overrides(keys)]
        done = self._done[name] = subprocess.run(command, capture_output=True, text=True)
        if number := self._launcher.signals.received:
            raise stopped_by(number, "Tuning was not finished.")
        if done.returncode:
            cause = (done.stderr.strip().splitlines() or ["killed"])[-1]
            verdict = f"failed: {cause[:100]}"
        else:
            seconds = self.last.summary["seconds_per_step"]
            gigabytes = max(row.get("memory/peak_mb", 0) for row in self.last.rows) / 1e3
            verdict = f"{seconds:.4f} s/step, {gigabytes:.2f} GB"
            if self._options.memory_gb is None or gigabytes <= self._options.memory_gb:
                self.seconds[name] = seconds
            else:
                verdict += ", over the limit"
        print(f"{name}: {verdict}", flush=True)
        return done


def tune(arguments: list[str], launcher: Launcher) -> int:
    """Tries each ZeRO stage and kind of model parallelism, with and without activation checkpointing."""
    if launcher.cluster:
        raise InputError("tune starts its own processes: use training.processes, not torchrun.")
    options, arguments = overrides.split_options(TuneOptions, arguments)
    has_replicas = any(argument.startswith("training.replicas=") for argument in arguments)
    lowest_stage = 2 if has_replicas else 0
    with tempfile.TemporaryDirectory(prefix="runner-tune-") as folder:
        trials = _Trials(arguments, options, Path(folder), launcher)
        # The first trial also composes the config, from which the others are planned.
        first = {"zero_stage": lowest_stage, "activation_checkpointing": "false", "micro_batch_size": "null"}
        if (done := trials.run(first)).returncode == InputError.exit_status:
            raise InputError(done.stderr.strip().removeprefix("Error: "))
        config = trials.last.config
        training = Training.parse(config["training"])
        processes = trials.last.provenance.get("processes", training.processes)
        if processes == "auto":
            from runner.parallel.devices import count_devices

            processes = check_config(config).usable_processes(count_devices(training.device))
        _search(trials, training, processes, lowest_stage)
    if not trials.seconds:
        raise RunError("No layout fits. Try more processes, a smaller model, or training.precision=bf16.")
    print(min(trials.seconds, key=trials.seconds.__getitem__))
    return 0


def _search(trials: _Trials, given: Training, processes: int, lowest_stage: int) -> None:
    """Tries data parallelism at every stage, and then each kind of model parallelism alone.

    The latter is tried at the lowest stage, and also at stage 3 if ranks are left to shard over.
    """
    num_data_ranks = processes // math.prod(getattr(given, key) for key in _MODEL_PARALLEL_KEYS)

    def try_stages(model_parallel: TrainingKeys, stages: Iterable[int], num_ranks: int) -> None:
        per_rank = -(-given.batch_size // num_ranks)
        sizes: list[int | str] = ["null", *(per_rank >> count for count in range(1, per_rank.bit_length()))]
        # A pipeline needs several micro-batches, or its stages would only take turns.
        num_skipped = min(model_parallel.get("pipeline_parallel", 0).bit_length(), len(sizes) - 1)
        for stage, recomputes in itertools.product(stages, ("false", "true")):
            keys = {"zero_stage": stage, "activation_checkpointing": recomputes, **model_parallel}
            if not trials.shrink_until_it_fits(keys, sizes[num_skipped:]) and model_parallel:
                return

    try_stages({}, range(lowest_stage, 4 if processes > 1 else 1), num_data_ranks)
    for key, size in itertools.product(_MODEL_PARALLEL_KEYS, range(2, num_data_ranks + 1)):
        if getattr(given, key) == 1 and num_data_ranks % size == 0:
            stages = [lowest_stage, 3] if size < num_data_ranks else [lowest_stage]
            try_stages({key: size}, stages, num_data_ranks // size)
