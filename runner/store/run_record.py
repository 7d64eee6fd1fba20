"""Describes a stored run in plain values: its keys, what it was trained on, and how it has ended.

It imports neither torch nor the code that a config names, so it is quick, and safe on a stranger's runs.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

from runner.base.errors import InputError
from runner.base.secrets import without_secrets
from runner.config.check import experiment_values
from runner.config.options import section_class
from runner.config.recipes import flatten
from runner.config.settings import Settings
from runner.config.tasks import TaskSettings
from runner.store.code_copy import CodeCopy
from runner.store.stored_run import StoredRun, starts_in

STATUSES = ("finished", "not finite", "failed", "dropped", "stopped", "running", "planned", "damaged")
INITIAL_WEIGHTS = "initial weights"
"""The key of a checksum of the weights that a script's live model began with."""
_FOREIGN_TARGET = "_foreign_target_"
_OF_ONE_START = re.compile(r"run_dir|resume\.|training\.(stop_at_step|max_minutes)")
"""A saved config has these keys as its first start had them, so they say nothing about the run."""


@dataclass(eq=False, kw_only=True)
class RunRecord:
    """One run's facts. Keys are dotted, a `_target_` has its section's key, and secrets are masked."""

    run: StoredRun
    name: str
    status: str
    """One of `STATUSES`. A run that reached its end with a NaN objective is `not finite`."""
    problem: str = ""
    """Why a damaged run cannot be read."""
    experiment: dict[str, Any] = field(default_factory=dict)
    """The keys that decide the result, with the `resume.*` options that the run has used."""
    machine: dict[str, Any] = field(default_factory=dict)
    step: int = 0
    objective: float | None = None
    objective_step: int | None = None
    """The step at which the objective was measured. In an unfinished run it may lie before `step`."""
    objective_names: tuple[str, ...] | None = None
    """The metrics whose mean is the objective. It is None until the run has said which they are."""
    mode: str = "min"
    metrics: dict[str, float | None] = field(default_factory=dict)
    """The metrics of the model that the run stands for, as `val/NAME` and `test/NAME`."""
    subset: int | None = None
    """The number of samples behind the validation metrics, if those are not all."""
    seconds_per_step: float | None = None
    data: dict[str, str] = field(default_factory=dict)
    """The fingerprint of each split. It is empty if the run has never started."""
    pretrained: str | None = None
    """The fingerprint of the weights that the run started from."""
    code: dict[str, Any] = field(default_factory=dict)
    """For each part of the code, such as a user's file, a value that tells its versions apart."""
    started: str = ""
    """The time of the first start."""

    @property
    def is_finished(self) -> bool:
        return self.status == "finished"


def read_record(run: StoredRun, name: str = "") -> RunRecord:
    """Reads a run, which may be live. One that cannot be read has the status `damaged`."""
    try:
        return _read(run, name)
    except InputError as error:
        problem = str(error)
    except (LookupError, TypeError, ValueError, AttributeError, OSError) as error:
        problem = f"{run.path} has a file with unexpected content ({error!r})."
    return RunRecord(run=run, name=name, status="damaged", problem=problem)


def _read(run: StoredRun, name: str) -> RunRecord:
    experiment, machine = config_keys(run.config)
    summary = run.summary
    provenance, damage = run.read_provenance()
    if not summary and run.summary_file.exists():
        raise InputError(f"{run.summary_file} cannot be read. `resume` writes it anew.")
    status = summary.get("status", "stopped" if provenance["events"] else "planned")
    if status == "finished" and "data" not in provenance:
        raise InputError(f"{damage or f'{run.provenance_file} is missing.'} The run's data is not known.")
    if status not in STATUSES:
        raise ValueError(f"status {status}")
    val = summary.get("best_val") or summary.get("val") or {}
    names, mode, objective = _objective(summary, experiment, val)
    if status == "stopped" and summary.get("dropped_at_step", -1) == summary.get("step"):
        status = "dropped"
    objective_step = summary.get("objective_step", summary.get("step"))
    if status != "finished" and str(summary.get("step")) in summary.get("rungs", {}):
        objective, objective_step = _number(summary["rungs"][str(summary["step"])]), summary["step"]
    if weights := provenance.get("initial_weights"):
        experiment[INITIAL_WEIGHTS] = str(weights)[:8]
    if status == "finished" and names and objective is None:
        status = "not finite"
    subset = summary.get("val", {}).get("subset_samples")
    splits = {"val": val, "test": summary.get("test") or {}}
    starts = starts_in(provenance)
    return RunRecord(
        run=run,
        name=name,
        status=status,
        experiment=experiment | _amendments(provenance["amendments"]),
        machine=machine,
        step=int(summary.get("step", 0)),
        objective=objective,
        objective_step=objective_step,
        objective_names=names,
        mode=mode,
        metrics={f"{split}/{key}": _number(v) for split, each in splits.items() for key, v in each.items()},
        subset=None if subset is None else int(subset),
        seconds_per_step=_number(summary.get("seconds_per_step")),
        data={split: str(digest) for split, digest in provenance.get("data", {}).items()},
        pretrained=provenance.get("init_from"),
        code=dict(_code(run, starts, experiment)),
        started=str(starts[0]["time"]) if starts else "",
    )


def config_keys(config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the experiment keys and the machine keys of a saved config, with the defaults that it lacks.

    All options of a custom part count as experiment keys, since only its code could say otherwise.
    """
    experiment: dict[str, Any] = {}
    machine: dict[str, Any] = {}
    for name, value in (_default_config() | dict(config)).items():
        if not _OF_ONE_START.match(f"{name}."):
            decisive, others = _section_keys(str(name), json.dumps(_plain(value)))
            experiment |= decisive
            machine |= others
    # Validation decides the result if it stops the run early, or chooses its best models.
    for key in _decisive_validation(experiment["best.keep"], experiment["best.patience"]):
        experiment[key] = machine.pop(key)
    return experiment, machine


@cache
def _default_config() -> dict[str, Any]:
    return Settings.defaults()


@cache
def _decisive_validation(keep: int | None, patience: int | None) -> list[str]:
    config = _default_config() | {"best": {"keep": keep, "patience": patience}}
    return [key for key in experiment_values(config) if key.startswith("validation.")]


@lru_cache(maxsize=256)
def _section_keys(name: str, text: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Does the work of `config_keys` for one top-level key. A sweep's jobs have most of these in common."""
    annotation, outer = Settings.declared().get(name, (None, None))
    value = without_secrets(json.loads(text), name)
    if name == "tasks":
        value = {task: TaskSettings.defaults() | keys for task, keys in value.items()}
    section = section_class(annotation)
    experiment: dict[str, Any] = {}
    machine: dict[str, Any] = {}
    for key, item, rules in flatten(value, section, f"{name}.") if section else flatten({name: value}):
        is_machine = any(each and each.machine for each in (outer, rules))
        key = key.removesuffix("._target_").removesuffix(f".{_FOREIGN_TARGET}")
        if not _OF_ONE_START.match(key):
            (machine if is_machine else experiment)[key] = item
    return experiment, machine


def _plain(value: Any) -> Any:
    """Returns JSON data, in which no `_target_` is left that `flatten` would import."""
    if isinstance(value, list):
        items = [_plain(item) for item in value]
        return dict(enumerate(items)) if any(isinstance(item, dict) for item in items) else items
    if isinstance(value, dict):
        is_built_in = str(value.get("_target_")).startswith("runner.")
        return {
            _FOREIGN_TARGET if key == "_target_" and not is_built_in else str(key): _plain(item)
            for key, item in value.items()
        }
    is_json = value is None or isinstance(value, int | str) or _number(value) is not None
    return value if is_json else str(value)


def _number(value: Any) -> Any:
    """Returns `value` if it is a finite number, and else None."""
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _objective(
    summary: Mapping[str, Any], keys: Mapping[str, Any], val: Mapping[str, Any]
) -> tuple[tuple[str, ...] | None, str, float | None]:
    """Returns the names of the objective's metrics, its direction and its value."""
    names, mode = summary.get("objective_scores"), summary.get("objective_mode")
    if mode is None and keys["best.score"] and keys["best.mode"] and names:
        # A summary that states no direction has the task's main metric, whatever the config asks for.
        return (keys["best.score"],), keys["best.mode"], _number(val.get(keys["best.score"]))
    names = None if names is None else tuple(map(str, names))
    return names, mode or keys["best.mode"] or "min", _number(summary.get("objective"))


def _amendments(amendments: list[dict[str, Any]]) -> dict[str, str]:
    """Returns each `resume.*` option that was used, with its values and their steps as text."""
    uses: dict[str, list[str]] = {}
    for amendment in amendments:
        for key, value in amendment.items():
            if value and key != "step":
                prefix = "" if value is True else f"{value} "
                uses.setdefault(f"resume.{key}", []).append(f"{prefix}at step {amendment['step']}")
    return {key: ", ".join(texts) for key, texts in uses.items()}


def _code(run: StoredRun, starts: list[dict[str, Any]], keys: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields each part of the code that has trained the run, with its versions in their order."""
    index = CodeCopy(run.path).index
    steps = index["steps"]
    history: dict[str, list[Any]] = {}
    for version, step in enumerate(steps, 1):
        # A later version may have gone back to an earlier checkpoint, and trained these steps again.
        if all((later or 0) > (step or 0) for later in steps[version:]):
            for path, checksum in index["files"].items():
                _, number, file = re.split(r"^(?:version-(\d+)/)?", path, maxsplit=1)
                if int(number or 1) == version and history.setdefault(file, [])[-1:] != [checksum]:
                    history[file] += [step, checksum] if history[file] else [checksum]
    yield from ((file, tuple(versions)) for file, versions in history.items())
    if starts:
        yield from starts[-1].get("main_code", {}).items()
        if release := starts[0]["versions"].get("runner"):
            yield "the version of runner", release
        # Without a copy of the user's code, the commit is all that is known of it.
        is_custom = not str(keys.get("model")).startswith(("runner.", "torch."))
        if is_custom and not steps and starts[0]["git_commit"]:
            yield "the git commit", starts[0]["git_commit"]


def as_text(value: Any) -> str:
    """Writes a config's value as a user would type it."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_text, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)
