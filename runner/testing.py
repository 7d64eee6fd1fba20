"""Checks that a model, task or domain of one's own keeps the runner's promises."""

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
_SPLIT = "Are the loss terms, counts and scores sums over samples? Dropout and batch statistics must be off."
_CURES = {
    "split batch = whole": _SPLIT,
    "two ranks = one": _SPLIT,
    "resumed = unbroken": "Does anything change in training that is neither parameter nor buffer?",
    "loaded = trained": "Does `initialise` put anything into the model that is no persistent buffer?",
}


def check(config: Mapping[str, Any], steps: int = 6) -> None:
    """Trains `config`, as `runner.run` takes it, for a few steps in float64 on the CPU, in several ways.

    Raises an `AssertionError` that names each equality that fails: split batch = whole, two ranks = one (at
    the config's ZeRO stage), resumed = unbroken, loaded = trained. Your classes must be in a module that
    another process can import.
    """
    config = upgraded_if_saved(config)
    with tempfile.TemporaryDirectory(prefix="runner-check-") as folder:
        found = {name: next(gaps, None) for name, gaps in _comparisons(config, steps, Path(folder))}
    if failures := [f"{name} fails: {gap}. {_CURES[name]}" for name, gap in found.items() if gap]:
        raise AssertionError("\n".join(failures))


def _comparisons(config: Mapping[str, Any], steps: int, folder: Path) -> Iterator[tuple[str, Iterator[str]]]:
    def variant(name: str, **training: Any) -> dict[str, Any]:
        return merge_configs(_shortened(config, steps), {"run_dir": str(folder / name), "training": training})

    def results(name: str, **training: Any) -> dict[str, Any]:
        scores = run(variant(name, **training))["val"]
        rows = StoredRun(folder / name).rows
        losses = {f"the loss at step {row['step']}": row["loss"] for row in rows if row["split"] == "train"}
        return losses | _scores(scores) | dict(read_model(folder / name).weights)

    def evaluated(split: str, alone: bool) -> dict[str, Any]:
        with SignalWatch() as signals:
            launcher, settings = Launcher(signals, owns_process=False), check_config(variant("whole"))
            place = {"source": settings.run_dir, "weights": "last", "split": split, "alone": alone}
            return _scores(launcher.start("evaluate", settings, **place))

    whole = results("whole")
    yield "split batch = whole", _gaps(results("split", micro_batch_size=1), whole, TOLERANCE)
    yield "two ranks = one", _gaps(results("ranks", processes=2), whole, TOLERANCE)
    run(variant("resumed", stop_at_step=steps // 2))
    yield "resumed = unbroken", _gaps(results("resumed"), whole, 0)
    split = "val" if StoredRun(folder / "whole").summary["val"] else "train"
    trained = whole if split == "val" else evaluated(split, alone=False)
    yield "loaded = trained", _gaps(evaluated(split, alone=True), trained, TOLERANCE)


def _shortened(config: Mapping[str, Any], steps: int) -> dict[str, Any]:
    training = {
        **{"steps": steps, "precision": "fp64", "device": "cpu", "compile": False},
        "processes": 1,
        **SINGLE_PROCESS,
        **dict.fromkeys(("micro_batch_size", "micro_batch_tokens", "stop_at_step", "max_minutes")),
    }
    logging = {"every_steps": 1, "tensorboard": False, "plots": False}
    short = merge_configs(config, {"training": training}) | {"logging": logging, "stats": {}, "resume": {}}
    has_warmup = short.get("schedule", {}).get("warmup_steps")
    return merge_configs(short, {"schedule": {"warmup_steps": steps // 3}}) if has_warmup else short


def _scores(scores: Mapping[str, float | None]) -> dict[str, Any]:
    return {f"the score {name}": value for name, value in scores.items()}


def _gaps(ours: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float) -> Iterator[str]:
    for name, value in ours.items():
        first, second = (_as_tensor(each) for each in (value, expected.get(name)))
        if not torch.allclose(first, second, rtol=tolerance, atol=tolerance, equal_nan=True):
            yield f"{name} differs by {float((first - second).abs().max()):.2g}"


def _as_tensor(value: Any) -> torch.Tensor:
    """A summary holds null for what is not finite."""
    return torch.as_tensor(torch.nan if value is None else value, dtype=torch.complex128)
