"""Checks that a custom model, task or domain keeps the runner's promises."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from runner.base.signals import SignalWatch
from runner.config.check import check_config
from runner.config.settings import merge_configs
from runner.config.training import SINGLE_PROCESS
from runner.experiment.launcher import Launcher, run
from runner.store.model_file import read_model
from runner.store.stored_run import StoredRun
from runner.store.upgrade import upgraded_if_saved

__all__ = ["check"]

TOLERANCE = 1e-8
_SPLIT_HINT = (
    "Are the loss terms, counts and scores sums over samples? Dropout and batch statistics must be off."
)
_HINTS = {
    "split batch = whole": _SPLIT_HINT,
    "two ranks = one": _SPLIT_HINT,
    "resumed = unbroken": "Does anything change in training that is neither parameter nor buffer?",
    "loaded = trained": "Does `initialise` put anything into the model that is no persistent buffer?",
}


def check(config: Mapping[str, Any], steps: int = 6) -> None:
    """Trains a config for a few steps in several ways, and checks that all ways give the same result.

    `config` has the form that `runner.run` takes. The runs use float64 on the CPU, in a temporary folder.
    Your classes must be in a module that another process can import. An `AssertionError` names each of these
    equalities that fails:

    - split batch = whole: micro-batches of one sample give the same result as whole batches.
    - two ranks = one: two processes, at the config's ZeRO stage, give the same result as one.
    - resumed = unbroken: a run that stops halfway and resumes gives the same bits as one that does not stop.
    - loaded = trained: the saved model file gives the same metrics as the model that was trained.
    """
    config = upgraded_if_saved(config)
    with tempfile.TemporaryDirectory(prefix="runner-check-") as folder:
        differences = dict(_comparisons(config, steps, Path(folder)))
    failures = [f"{name} fails: {text}. {_HINTS[name]}" for name, text in differences.items() if text]
    if failures:
        raise AssertionError("\n".join(failures))


def _comparisons(config: Mapping[str, Any], steps: int, folder: Path) -> Iterator[tuple[str, str | None]]:
    """Makes the runs, and yields the name of each equality with the first difference that breaks it."""

    def variant(name: str, **training: Any) -> dict[str, Any]:
        return merge_configs(_shortened(config, steps), {"run_dir": str(folder / name), "training": training})

    def results(name: str, **training: Any) -> dict[str, Any]:
        """Trains a variant, and returns its losses, its validation metrics and its weights."""
        metrics = run(variant(name, **training))["val"]
        entries = StoredRun(folder / name).rows
        losses = {f"the loss at step {e['step']}": e["loss"] for e in entries if e["split"] == "train"}
        return losses | _described(metrics) | dict(read_model(folder / name).weights)

    def evaluated(split: str, alone: bool) -> dict[str, Any]:
        """Evaluates the run `whole`. With `alone`, the model is built from its file and nothing else."""
        with SignalWatch() as signals:
            launcher = Launcher(signals, owns_process=False)
            settings = check_config(variant("whole"))
            arguments = {"source": settings.run_dir, "weights": "last", "split": split, "alone": alone}
            return _described(launcher.start("evaluate", settings, **arguments))

    whole = results("whole")
    yield "split batch = whole", _first_difference(results("split", micro_batch_size=1), whole, TOLERANCE)
    yield "two ranks = one", _first_difference(results("ranks", processes=2), whole, TOLERANCE)
    run(variant("resumed", stop_at_step=steps // 2))
    yield "resumed = unbroken", _first_difference(results("resumed"), whole, 0)
    split = "val" if StoredRun(folder / "whole").summary["val"] else "train"
    trained = whole if split == "val" else evaluated(split, alone=False)
    yield "loaded = trained", _first_difference(evaluated(split, alone=True), trained, TOLERANCE)


def _shortened(config: Mapping[str, Any], steps: int) -> dict[str, Any]:
    """Returns the config of a short run in float64, in one process and without micro-batches."""
    training = {
        "steps": steps,
        "precision": "fp64",
        "device": "cpu",
        "compile": False,
        "processes": 1,
        **SINGLE_PROCESS,
        **dict.fromkeys(("micro_batch_size", "micro_batch_tokens", "stop_at_step", "max_minutes")),
    }
    logging = {"every_steps": 1, "tensorboard": False, "plots": False}
    short = merge_configs(config, {"training": training}) | {"logging": logging, "stats": {}, "resume": {}}
    if short.get("schedule", {}).get("warmup_steps"):
        return merge_configs(short, {"schedule": {"warmup_steps": steps // 3}})
    return short


def _described(metrics: Mapping[str, float | None]) -> dict[str, Any]:
    """Returns the metrics under the names that a failure message uses."""
    return {f"the score {name}": value for name, value in metrics.items()}


def _first_difference(actual: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float) -> str | None:
    """Describes the first value that differs from the expected one, or returns None if all agree."""
    for name, value in actual.items():
        first, second = _as_tensor(value), _as_tensor(expected.get(name))
        if not torch.allclose(first, second, rtol=tolerance, atol=tolerance, equal_nan=True):
            return f"{name} differs by {float((first - second).abs().max()):.2g}"
    return None


def _as_tensor(value: Any) -> torch.Tensor:
    """Converts any real or complex value. None becomes NaN, since a summary stores non-finite values so."""
    return torch.as_tensor(torch.nan if value is None else value, dtype=torch.complex128)
