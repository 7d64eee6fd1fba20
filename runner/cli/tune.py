"""`tune`: times a few real steps of each layout, in fresh processes so that peak memory is its own."""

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
from runner.experiment import Launcher
from runner.report.metrics import read_rows
from runner.store.provenance import Provenance
from runner.store.run_directory import RunDirectory


class TuneOptions(Options):
    steps: int = option(6, "Steps of each trial; the first is not timed.", minimum=2)
    memory_gb: float | None = option(
        None, "The most that a rank may use; by default, what does not fail.", above=0
    )


Layout = dict[str, Any]
_SPLITS = ("tensor_parallel", "context_parallel", "pipeline_parallel")


def _overrides(layout: Layout) -> list[str]:
    return [f"training.{key}={value}" for key, value in layout.items()]


def _halvings(share: int) -> list[int | str]:
    return ["null", *(share >> count for count in range(1, share.bit_length()))]


class _Trials:
    def __init__(self, arguments: list[str], options: TuneOptions, folder: Path, launcher: Launcher) -> None:
        self._arguments, self._options, self._folder, self._launcher = arguments, options, folder, launcher
        self._numbers = itertools.count()
        self.seconds: dict[str, float] = {}
        self.last: RunDirectory
        self._done: dict[str, subprocess.CompletedProcess[str]] = {}

    def shrink(self, layout: Layout, sizes: Iterable[int | str]) -> bool:
        """Tries micro-batch sizes until one fits. False if the layout is refused."""
        for size in sizes:
            name = " ".join(_overrides(tried := layout | {"micro_batch_size": size}))
            if (self._done.get(name) or self.run(tried)).returncode == InputError.exit_status:
                return False
            if name in self.seconds:
                break
        return True

    def run(self, layout: Layout) -> subprocess.CompletedProcess[str]:
        keys, options = _overrides(layout), self._options
        self.last = RunDirectory(self._folder / str(next(self._numbers)))
        brief = [f"training.stop_at_step={options.steps}", f"logging.every_steps={options.steps}"]
        brief += ["logging.plots=false", "logging.tensorboard=false", "logging.wandb_project=null"]
        brief += [f"run_dir='{self.last.path}'", f"stats.file='{self._folder}/stats.h5'", "stats.mode=update"]
        # The full batch is the one that has to fit.
        brief += [f"training.rampup.{key}" for key in ("start=null", "increment=1", "samples=1")]
        command = [sys.executable, "-m", "runner", *self._arguments, *brief, *keys]
        done = self._done[" ".join(keys)] = subprocess.run(command, capture_output=True, text=True)
        if number := self._launcher.signals.received:
            raise stopped_by(number, "Tuning was not finished.")
        if done.returncode:
            verdict = f"failed: {(done.stderr.strip().splitlines() or ['killed'])[-1][:100]}"
        else:
            seconds = self.last.read_summary()["seconds_per_step"]
            gigabytes = max(row.get("memory/peak_mb", 0) for row in read_rows(self.last.metrics_file)) / 1e3
            fits = options.memory_gb is None or gigabytes <= options.memory_gb
            verdict = f"{seconds:.4f} s/step, {gigabytes:.2f} GB{'' if fits else ', over the limit'}"
            self.seconds |= {" ".join(keys): seconds} if fits else {}
        print(f"{' '.join(keys)}: {verdict}", flush=True)
        return done


def tune(arguments: list[str], launcher: Launcher) -> int:
    """For each stage and split, with and without recomputation, halves the micro-batch until it fits."""
    if launcher.cluster:
        raise InputError("tune starts its own processes: use training.processes, not torchrun.")
    own = [argument for argument in arguments if argument.partition("=")[0] in TuneOptions.declared()]
    options, arguments = TuneOptions.parse(overrides.parse(own)), [a for a in arguments if a not in own]
    with tempfile.TemporaryDirectory(prefix="runner-tune-") as folder:
        trials = _Trials(arguments, options, Path(folder), launcher)
        lowest = 2 if any(argument.startswith("training.replicas=") for argument in arguments) else 0
        first = {"zero_stage": lowest, "activation_checkpointing": "false", "micro_batch_size": "null"}
        if (done := trials.run(first)).returncode == InputError.exit_status:
            raise InputError(done.stderr.strip().removeprefix("Error: "))
        training = (config := trials.last.read_config())["training"]
        processes = Provenance(trials.last).record.get("processes", training["processes"])
        if processes == "auto":
            from runner.parallel.devices import count_devices

            processes = check_config(config).usable_processes(count_devices(training["device"]))
        _search(trials, Training.parse(training), processes, lowest)
    if not trials.seconds:
        raise RunError("No layout fits. Try more processes, a smaller model, or training.precision=bf16.")
    print(min(trials.seconds, key=trials.seconds.__getitem__))
    return 0


def _search(trials: _Trials, given: Training, processes: int, lowest_stage: int) -> None:
    """Each split is tried alone, at the lowest stage, and at the highest if ranks are left to shard over."""
    num_data_ranks = processes // math.prod(getattr(given, key) for key in _SPLITS)

    def try_out(split: Layout, stages: Iterable[int], ranks: int) -> None:
        sizes = _halvings(-(-given.batch_size // ranks))
        # A pipeline's stages would only take turns on a single micro-batch.
        sizes = sizes[min(split.get("pipeline_parallel", 0).bit_length(), len(sizes) - 1) :]
        for stage, recomputes in itertools.product(stages, ("false", "true")):
            layout = {"zero_stage": stage, "activation_checkpointing": recomputes, **split}
            if not trials.shrink(layout, sizes) and split:
                return

    try_out({}, range(lowest_stage, 4 if processes > 1 else 1), num_data_ranks)
    for key, size in itertools.product(_SPLITS, range(2, num_data_ranks + 1)):
        if getattr(given, key) == 1 and num_data_ranks % size == 0:
            try_out({key: size}, [lowest_stage, 3][: 1 + (size < num_data_ranks)], num_data_ranks // size)
