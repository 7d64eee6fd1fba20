"""`reproduce`: repeats a run from its saved config, and compares the two."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.base.errors import InputError
from runner.cli import overrides
from runner.config.check import check_config, refuse_changes
from runner.experiment import Launcher, unique_name
from runner.store.provenance import Provenance
from runner.store.run_directory import RunDirectory


def reproduce(path: Path, keys: dict[str, Any], launcher: Launcher) -> int:
    original = RunDirectory(path)
    saved, provenance = overrides.saved_config(original), Provenance(original).record
    step = _last_saved_step(original)
    # The bits depend on the layout, so what was left to the machine is taken from the first start.
    layout = {f"training.{key}": provenance[key] for key in ("processes", "threads") if key in provenance}
    fresh = {"run_dir": f"outputs/{unique_name()}", "stats.file": None, "stats.mode": "update"}
    config = overrides.for_another_start(saved, layout | fresh | {"training.stop_at_step": step} | keys)
    settings = check_config(config)
    refuse_changes(saved, settings)
    repeat = RunDirectory(str(settings.run_dir))
    if repeat.path == original.path or repeat.summary_file.exists():
        raise InputError(f"run_dir={repeat.path} holds a run already. Name a new folder.")
    if provenance["amendments"]:
        repeat.path.mkdir(parents=True, exist_ok=True)
        plan = Provenance(repeat)
        plan.record["amendments"] = provenance["amendments"]
        plan.write()
    launcher.train(settings)

    for line in _circumstances(provenance, Provenance(repeat).record):
        print(line)
    if not (original.model_file.exists() or original.checkpoints.exists()):
        print(
            f"{original.path} holds no weights, so there is nothing to compare. The new run is {repeat.path}."
        )
        return 0
    differences = list(_differences(original, repeat))
    print(*differences, "The results differ." if differences else "The results match, bit for bit.", sep="\n")
    return int(bool(differences))


def _last_saved_step(directory: RunDirectory) -> int | None:
    """Where an unfinished run has weights to compare with."""
    from runner.store.checkpoints import list_checkpoints

    steps = [int(folder.name.removeprefix("step_")) for folder in list_checkpoints(directory.checkpoints)]
    return None if directory.is_finished else max(steps, default=None)


def _circumstances(then: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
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


def _differences(original: RunDirectory, repeat: RunDirectory) -> Iterator[str]:
    from runner.store.model_file import read_model

    then, now = (read_model(directory.path).weights for directory in (original, repeat))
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
        scores = repeat.read_summary()["val"]
        for name, value in original.read_summary()["val"].items():
            if scores.get(name) != value:
                yield f"{name} was {value}, and is {scores.get(name)} now."
