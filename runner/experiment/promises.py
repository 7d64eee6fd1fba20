"""Tests the runner's promises on one experiment, by training it for a few steps in several ways."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from runner.base.errors import RunError, explain
from runner.config.check import check_config
from runner.config.overrides import merge_configs
from runner.config.settings import Settings
from runner.config.training import SINGLE_PROCESS, Rampup
from runner.experiment.launcher import Launcher
from runner.jobs.probing import rounding_tolerance
from runner.parallel.devices import count_devices, device_type
from runner.store.model_file import read_model
from runner.store.stored_run import StoredRun

TOLERANCE = 1e-8
"""How far two float64 runs may differ that add the same numbers in another order."""

_VALIDATION_SAMPLES = 16
_SPLIT_HINT = (
    "Are the loss terms, counts and metrics sums over samples? For a loss that compares samples, give "
    "training.coupling=batch. The model must draw no random numbers outside torch's dropout layers, and use "
    "no batch statistics outside its batch normalisation."
)
_HINTS = {
    "micro": _SPLIT_HINT,
    "ranks": _SPLIT_HINT,
    "resume": "Does anything change in training that is neither parameter nor buffer?",
    "load": "Does the model's output depend on anything that is neither parameter nor persistent buffer?",
    "device": "Does the model draw random numbers on the device, or compute in less than float64?",
}


class Row(NamedTuple):
    """The outcome of the test of one promise."""

    name: str
    verdict: Literal["ok", "FAILED", "skipped"]
    detail: str


class _Results(NamedTuple):
    """What a short run has given, each by the name that a failure is reported with."""

    values: dict[str, Any]
    """The loss of each step, and the validation metrics."""
    weights: Mapping[str, Any]


class Promises:
    """Trains variants of one experiment in `folder`, and compares them.

    The rows on resuming and loading use the experiment as it is. The others are about rounding errors, so
    they use float64, a batch that one process can hold, and neither dropout nor batch statistics.
    """

    def __init__(self, settings: Settings, launcher: Launcher, steps: int, folder: Path) -> None:
        self._launcher, self._steps, self._folder = launcher, steps, folder
        training = settings.training
        self._on_accelerator = device_type(training.device) != "cpu"
        self._ranks = launcher.cluster.size if launcher.cluster else training.processes
        if self._ranks == "auto":
            self._ranks = settings.usable_processes(count_devices(training.device))
        self._config = _shortened(settings, steps, folder)
        # One process must hold the whole batch. One sample more than the ranks divide gives unequal parts.
        in_a_pass = training.micro_batch_size or training.batch_size // int(self._ranks)
        batch_size = min(training.batch_size, max(in_a_pass, 2 * max(int(self._ranks), 2) + 1))
        exact = {"precision": "fp64", "dropout": False, "batch_statistics": False, "batch_size": batch_size}
        exact |= {"compile": False, "compile_mode": "default", "rampup": Rampup().as_dict()}
        alone = (
            exact | SINGLE_PROCESS | {"processes": 1, "micro_batch_size": None, "micro_batch_tokens": None}
        )
        self._variants: dict[str, dict[str, Any]] = {
            "whole": alone,
            "micro": alone | {"micro_batch_size": 1},
            "cpu": alone | {"device": "cpu", "backend": None},
            "ranks": exact,
            "unbroken": {},
            "resumed": {},
        }
        if self._ranks == 1:
            self._variants["ranks"] = exact | {"processes": 2, "device": "cpu", "backend": None}
        self._results = cache(self._train)

    def rows(self, skip: Collection[str] = ()) -> Iterator[Row]:
        """Yields a row for each promise, as soon as it is tested. `skip` names rows by their short names.

        It raises the error of an experiment that cannot even start.
        """
        tests = {
            "micro": ("split batch = whole", self._micro_batches),
            "ranks": (
                "two ranks = one" if self._ranks in (1, 2) else f"{self._ranks} ranks = one",
                self._layout,
            ),
            "resume": ("resumed = unbroken", self._resuming),
            "load": ("loaded = trained", self._loading),
            "device": ("device = CPU", self._device),
        }
        if not {"micro", "ranks"} <= set(skip):
            self._refuse_bad_input()
        for key, (name, test) in tests.items():
            if key in skip or (key == "device" and not self._on_accelerator):
                yield Row(name, "skipped", "as asked" if key in skip else "the run is on the CPU")
                continue
            try:
                yield Row(name, "ok", test())
            except _Difference as difference:
                yield Row(name, "FAILED", f"{difference}. {_HINTS[key]}")
            except Exception as error:
                message, status = explain(error)
                if status > 128:
                    raise
                yield Row(name, "FAILED", message)

    def _refuse_bad_input(self) -> None:
        """Makes the plainest run, and raises its error if that is a mistake in the config or the data."""
        try:
            self._results("whole")
        except RunError as error:
            if error.exit_status != 1:
                raise

    def _micro_batches(self) -> str:
        return f"micro-batches of one sample: {_compare(self._results('micro'), self._results('whole'))}"

    def _layout(self) -> str:
        is_on_cpu = self._ranks == 1 and self._on_accelerator
        result = _compare(self._results("ranks"), self._results("cpu" if is_on_cpu else "whole"))
        return f"on the CPU, as there is one device: {result}" if is_on_cpu else result

    def _device(self) -> str:
        return _compare(self._results("whole"), self._results("cpu"))

    def _resuming(self) -> str:
        self._run("resumed", stop_at_step=self._steps // 2)
        for found, expected in zip(self._results("resumed"), self._results("unbroken"), strict=True):
            _largest_gap(found, expected, 0)
        return "bit for bit"

    def _loading(self) -> str:
        trained, settings = self._results("unbroken").values, self._settings("unbroken")
        split = "val" if StoredRun(str(settings.run_dir)).summary["val"] else "train"

        def evaluated(alone: bool) -> dict[str, Any]:
            """With `alone`, the model is built from its file and nothing else."""
            arguments = {"source": settings.run_dir, "weights": "last", "split": split, "alone": alone}
            return _described(self._launcher.start("evaluate", settings, **arguments))

        tolerance = max(rounding_tolerance(settings.training), TOLERANCE)
        gap = _largest_gap(evaluated(True), trained if split == "val" else evaluated(False), tolerance)
        return f"the metrics differ by {gap:.1g}"

    def _settings(self, variant: str, **training: Any) -> Settings:
        changes = {"run_dir": str(self._folder / variant), "training": self._variants[variant] | training}
        return check_config(merge_configs(self._config, changes))

    def _run(self, variant: str, **changes: Any) -> StoredRun:
        settings = self._settings(variant, **changes)
        # Under torchrun, rank 0 makes the runs of one process by itself.
        is_alone = self._variants[variant].get("processes")
        (replace(self._launcher, cluster=None) if is_alone else self._launcher).train(settings)
        return StoredRun(str(settings.run_dir))

    def _train(self, variant: str) -> _Results:
        run = self._run(variant)
        losses = {f"the loss at step {e['step']}": e.get("loss") for e in run.rows if e["split"] == "train"}
        return _Results(losses | _described(run.summary["val"]), read_model(run.path).weights)


class _Difference(Exception):
    """Says which value differs between two runs."""


def _shortened(settings: Settings, steps: int, folder: Path) -> dict[str, Any]:
    """Returns the config of a run of a few steps, which writes only into `folder`."""
    training = {"steps": steps, "deterministic": True, "requeue": False}
    short = merge_configs(
        settings.as_dict(), {"training": training | {"stop_at_step": None, "max_minutes": None}}
    )
    short |= {
        "logging": {"every_steps": 1, "tensorboard": False, "plots": False},
        "validation": {"every_steps": steps, "limit": _VALIDATION_SAMPLES},
        "best": {"score": settings.best.score, "mode": settings.best.mode},
        "stats": {"file": str(folder / "stats.h5")},
        "checkpoint": {"verify_model": False},  # It has its own row, and must not fail the others.
        "diagnostics": {},
        "resume": {},
    }
    if short["schedule"].get("warmup_steps"):
        return merge_configs(short, {"schedule": {"warmup_steps": steps // 3}})
    return short


def _described(metrics: Mapping[str, float | None]) -> dict[str, Any]:
    return {f"the metric {name}": value for name, value in metrics.items()}


def _compare(found: _Results, expected: _Results) -> str:
    """Describes how closely two float64 runs agree, or raises a `_Difference`.

    An optimizer such as Adam turns a gradient that is only rounding noise into full steps. Such weights do
    not act on the predictions, so they are named, but fail no test.
    """
    gap = _largest_gap(found.values, expected.values, TOLERANCE)
    try:
        return f"they differ by {max(gap, _largest_gap(found.weights, expected.weights, TOLERANCE)):.1g}"
    except _Difference as difference:
        return f"losses and metrics differ by {gap:.1g}, though {difference}"


def _largest_gap(found: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float) -> float:
    """Returns the largest difference of any value, or raises a `_Difference` if one is too large."""
    largest = 0.0
    for name, value in found.items():
        first, second = _as_tensor(value), _as_tensor(expected.get(name))
        gap = float((first - second).abs().nan_to_num().max()) if first.numel() else 0.0
        if not torch.allclose(first, second, rtol=tolerance, atol=tolerance, equal_nan=True):
            raise _Difference(f"{name} differs by {gap:.2g}")
        largest = max(largest, gap)
    return largest


def _as_tensor(value: Any) -> torch.Tensor:
    """Converts any real or complex value. None becomes NaN, since a summary stores non-finite values so."""
    return torch.as_tensor(torch.nan if value is None else value, dtype=torch.complex128)
