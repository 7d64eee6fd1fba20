"""Repeats a run from its saved config, and tells how the repetition differs from it."""

from collections.abc import Iterator
from typing import Any

from runner.base.errors import InputError
from runner.config.check import check_config, refuse_changes
from runner.config.overrides import Overrides, for_another_start
from runner.experiment.launcher import Launcher, reopen, unique_name
from runner.store.provenance import Provenance
from runner.store.run_directory import RunDirectory
from runner.store.stored_run import StoredRun


def repeat(original: StoredRun, overrides: Overrides, launcher: Launcher) -> StoredRun:
    """Trains the experiment of `original` again, in a new folder, as far as `original` has saved weights."""
    saved, provenance = reopen(original), original.provenance
    defaults = {
        "run_dir": f"outputs/{unique_name()}",
        "stats.file": None,
        "stats.mode": "update",
        "training.stop_at_step": None if original.is_finished else _last_saved_step(original),
    }
    # The bits depend on these two, which the config may have left to the machine.
    defaults |= {f"training.{key}": provenance[key] for key in ("processes", "threads") if key in provenance}
    settings = check_config(for_another_start(saved, {**defaults, **overrides}))
    refuse_changes(saved, settings)
    directory = RunDirectory(str(settings.run_dir))
    if directory.path == original.path or directory.summary_file.exists():
        raise InputError(f"run_dir={directory.path} holds a run already. Name a new folder.")
    if provenance["amendments"]:
        # The new run finds them in its provenance, and applies each at its step.
        planned = Provenance(directory)
        planned.record["amendments"] = provenance["amendments"]
        planned.write()
    launcher.train(settings)
    return directory


def _last_saved_step(run: StoredRun) -> int | None:
    from runner.store.checkpoints import list_checkpoints, step_of

    return max(map(step_of, list_checkpoints(run.checkpoints)), default=None)


def changed_circumstances(then: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    """Yields a sentence for each version, data file or machine setting in which two provenances differ."""
    for section, what in (("versions", "The version of"), ("data", "The data fingerprint of")):
        for name, value in then.get(section, {}).items():
            if (current := now[section].get(name)) != value:
                yield f"{what} {name} has changed: {value} then, {current} now."
    if then.get("init_from") not in (None, now.get("init_from")):
        yield "The weights at init_from have changed."
    starts = [event for event in then["events"] if event["event"] == "start"]
    for key in ("git_commit", "device", "processes", "threads", "zero_stage", "micro_batch_size"):
        values = list(dict.fromkeys(start[key] for start in starts))
        if starts and values != [now[key]]:
            yield f"{key} was {', then '.join(map(str, values))}, and is {now[key]} now."


def changed_results(original: StoredRun, repetition: StoredRun) -> Iterator[str]:
    """Yields a sentence if any weights differ, and one for each final metric that differs."""
    from runner.store.model_file import read_model

    then, now = read_model(original.path).weights, read_model(repetition.path).weights
    gaps = {}
    for name in then.keys() | now.keys():
        if name not in then or name not in now or then[name].shape != now[name].shape:
            gaps[name] = float("inf")
        elif not ((then[name] == now[name]) | (then[name].isnan() & now[name].isnan())).all():
            gaps[name] = float((then[name].double() - now[name].double()).abs().max())
    if gaps:
        worst = max(sorted(gaps), key=gaps.__getitem__)
        yield f"{len(gaps)} of {len(then)} tensors differ, most of all {worst}, by {gaps[worst]:.3g}."
    if original.is_finished:
        metrics = repetition.summary["val"]
        for name, value in original.summary["val"].items():
            if metrics.get(name) != value:
                yield f"{name} was {value}, and is {metrics.get(name)} now."
