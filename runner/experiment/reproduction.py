"""Repeats a run from its saved config, and tells how the repetition differs from it."""

import shutil
from collections.abc import Iterator
from typing import Any

from runner.base.errors import InputError
from runner.config.check import check_config, refuse_changes
from runner.config.overrides import Overrides, apply, for_another_start
from runner.experiment.launcher import Launcher, reopen, unique_name
from runner.experiment.run_code import Choice, code_for_run
from runner.store.code_copy import CodeCopy
from runner.store.code_import import Code
from runner.store.provenance import Provenance
from runner.store.run_directory import RunDirectory
from runner.store.stored_run import StoredRun


def repeat(original: StoredRun, overrides: Overrides, launcher: Launcher, choice: Choice) -> StoredRun:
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
    config = for_another_start(saved, {**defaults, **overrides})
    newest = code_for_run(original, saved, choice)
    with newest.in_use():
        settings = check_config(config)
        refuse_changes(saved, settings)
    directory = RunDirectory(str(settings.run_dir))
    if directory.path == original.path or directory.summary_file.exists():
        raise InputError(f"run_dir={directory.path} holds a run already. Name a new folder.")
    if provenance["amendments"]:
        # The new run finds them in its provenance, and applies each at its step.
        planned = Provenance(directory)
        planned.record["amendments"] = provenance["amendments"]
        planned.write()
    if original.assets.is_dir():
        # What they were fetched from may be gone, or may have changed.
        shutil.copytree(original.assets, directory.assets, ignore=_drafts, dirs_exist_ok=True)
    copy, last_step = CodeCopy(original.path), settings.training.stop_at_step
    for version, step in _earlier_versions(copy) if choice == "saved" else ():
        stop = step if last_step is None else min(step, last_step)
        with Code(copy.read(version)).in_use():
            launcher.train(check_config(apply(config, {"training.stop_at_step": stop})))
        if stop == last_step or directory.summary["step"] < stop:
            return directory
    with Code(newest.sources).in_use() if len(copy.index["steps"]) > 1 else newest.in_use():
        launcher.train(settings)
    return directory


def _drafts(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if name.startswith(".draft_") or name.endswith(".lock")]


def _earlier_versions(copy: CodeCopy) -> Iterator[tuple[int, int]]:
    """Yields each version of the code that a later one has replaced, and the step up to which it trained."""
    steps = [-1 if step is None else step for step in copy.index["steps"]]
    for version, start in enumerate(steps[:-1], start=1):
        if start < (end := min(steps[version:])):
            yield version, end


def _last_saved_step(run: StoredRun) -> int | None:
    from runner.store.checkpoints import list_checkpoints, step_of

    return max(map(step_of, list_checkpoints(run.checkpoints)), default=None)


def changed_circumstances(then: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    """Yields a sentence for each version, data file or machine setting in which two provenances differ."""
    for section, what in (("versions", "The version of"), ("data", "The data fingerprint of")):
        for name, value in then.get(section, {}).items():
            # A package that the repetition has not imported cannot have changed it.
            if (current := now[section].get(name)) != value and (current or section != "versions"):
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
