"""Repeats a run from its saved config, and tells how the repetition differs from it."""

import shutil
from collections.abc import Iterator, Sequence
from typing import Any

from runner.base.drafts import replacing
from runner.base.errors import InputError
from runner.config.check import check_config, refuse_changes
from runner.config.options import OptionError
from runner.config.overrides import Overrides, apply, for_another_start
from runner.experiment.launcher import Launcher, reopen, unique_name
from runner.experiment.run_code import Choice, code_for_run
from runner.store.code_copy import CodeCopy
from runner.store.code_import import Code
from runner.store.provenance import LAYOUT_KEYS, Provenance
from runner.store.run_directory import ORIGIN, RunDirectory
from runner.store.stored_run import StoredRun, starts_in


def repeat(original: StoredRun, overrides: Overrides, launcher: Launcher, choice: Choice) -> StoredRun:
    """Trains the experiment of `original` again, in a new folder, as far as `original` has saved weights."""
    saved, provenance = reopen(original), original.provenance
    defaults = {
        "run_dir": f"outputs/{unique_name()}",
        "stats.file": None,
        "stats.mode": "update",
        "training.requeue": False,
        "training.stop_at_step": None if original.is_finished else last_saved_step(original),
    }
    # The bits depend on these two, which the config may have left to the machine.
    defaults |= {f"training.{key}": provenance[key] for key in ("processes", "threads") if key in provenance}
    config = for_another_start(saved, {**defaults, **overrides})
    newest = code_for_run(original, saved, choice)
    with newest.in_use():
        settings = check_config(config)
        refuse_changes(saved, settings)
    if settings.training.requeue:
        problem = (
            "each restart of the job would begin the reproduction anew. Leave this out, and continue a "
            "stopped reproduction with `resume`."
        )
        raise OptionError("training.requeue", True, problem)
    directory = RunDirectory(str(settings.run_dir))
    if directory.path == original.path or directory.summary_file.exists():
        raise InputError(f"run_dir={directory.path} holds a run already. Name a new folder.")
    if settings.fork.step is not None:
        _copy_origin(original, directory)
    if provenance["amendments"]:
        # The new run finds them in its provenance, and applies each at its step.
        planned = Provenance(directory)
        planned.record["amendments"] = provenance["amendments"]
        planned.write()
    copy_assets(original, directory)
    copy = CodeCopy(original.path)
    versions = earlier_versions(copy) if choice == "saved" else ()
    stages = [(Code(copy.read(version)), step) for version, step in versions]
    _train_in_stages(
        stages, Code(newest.sources) if len(copy.index["steps"]) > 1 else newest, config, launcher
    )
    return directory


def train_run(run: StoredRun, config: dict[str, Any], code: Code, choice: Choice, launcher: Launcher) -> None:
    """Trains or continues a run with `code`.

    A fork repeats its parent's history: if the parent switched to other code at a later step, the fork
    switches at that step too. It stops doing so once it has been given code that its parent never had.
    """
    history = CodeCopy(run.path / ORIGIN)
    numbers = range(1, len(history.index["steps"]) + 1) if choice == "saved" else ()
    versions, own = {number: history.read(number) for number in numbers}, code.sources
    if not any(all(own.get(n, s).sha256 == s.sha256 for n, s in each.items()) for each in versions.values()):
        return _train_in_stages([], code, config, launcher)
    done = last_saved_step(run) or config["fork"]["step"]
    stages = [(Code(own | versions[number]), end) for number, end in earlier_versions(history) if end > done]
    _train_in_stages(stages, Code(own | versions[len(versions)]), config, launcher)


def _train_in_stages(
    stages: Sequence[tuple[Code, int]], last: Code, config: dict[str, Any], launcher: Launcher
) -> None:
    """Trains a run with the code of each stage up to that stage's step, and from there with `last`."""
    last_step = config["training"]["stop_at_step"]
    for code, step in stages:
        stop = step if last_step is None else min(step, last_step)
        with code.in_use():
            summary = launcher.train(check_config(apply(config, {"training.stop_at_step": stop})))
        if stop == last_step or summary["step"] < stop:
            return
        config = config | {"resume": {}}  # These keys act each time they are given.
    with last.in_use():
        launcher.train(check_config(config))


def copy_assets(source: StoredRun, target: StoredRun) -> None:
    """Gives a new run the assets of another. What they were fetched from may be gone, or may have changed."""
    if source.assets.is_dir():
        shutil.copytree(source.assets, target.assets, ignore=_drafts, dirs_exist_ok=True)


def _copy_origin(fork: StoredRun, repetition: StoredRun) -> None:
    from runner.store.origin import Origin

    origin, copy = Origin.of(fork), Origin.of(repetition)
    if not origin.config_file.exists():
        raise InputError(
            f"{origin.path} is missing. It holds the checkpoint that the fork started from, so restore it "
            "from a copy."
        )
    if copy.path.exists() and not copy.config_file.exists():
        raise InputError(f"{copy.path} would be overwritten. Name a new folder as run_dir.")
    with replacing(copy.path) as draft:
        shutil.copytree(origin.path, draft)


def _drafts(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if name.startswith(".draft_") or name.endswith(".lock")]


def earlier_versions(copy: CodeCopy) -> Iterator[tuple[int, int]]:
    """Yields each version of the code that a later one has replaced, and the step up to which it trained."""
    steps = [-1 if step is None else step for step in copy.index["steps"]]
    for version, start in enumerate(steps[:-1], start=1):
        if start < (end := min(steps[version:])):
            yield version, end


def last_saved_step(run: StoredRun) -> int | None:
    """Returns the step of a run's newest checkpoint, or None if it has none."""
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
    starts = starts_in(then)
    for key in ("git_commit", "device", "processes", "threads", *LAYOUT_KEYS):
        # An earlier release recorded fewer keys.
        values = list(dict.fromkeys(str(start[key]) for start in starts if key in start))
        if values and values != [str(now[key])]:
            yield f"{key} was {', then '.join(values)}, and is {now[key]} now."


def added_tensors(original: StoredRun, repetition: StoredRun) -> Iterator[str]:
    """Yields a sentence if the model has gained tensors, such as a newer release may add."""
    from runner.store.model_file import read_model

    if added := sorted(read_model(repetition.path).weights.keys() - read_model(original.path).weights.keys()):
        yield f"The model now also has {', '.join(added)}, which cannot be compared."


def changed_results(original: StoredRun, repetition: StoredRun) -> Iterator[str]:
    """Yields a sentence if any original weights differ, and one for each final metric that differs."""
    from runner.store.model_file import read_model

    then, now = read_model(original.path).weights, read_model(repetition.path).weights
    gaps = {}
    for name in then:
        if name not in now or then[name].shape != now[name].shape:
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
