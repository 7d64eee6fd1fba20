"""The table of verbs, and `resume`."""

import os
import pkgutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from runner.base.errors import InputError
from runner.base.options import OptionError
from runner.cli import overrides
from runner.experiment import Launcher
from runner.store.run_directory import RunDirectory


def resume(path: Path, keys: dict[str, Any], launcher: Launcher) -> int:
    """Continues a run, or every unfinished job of a sweep. Machine keys and resume.* may be given."""
    from runner.cli import sweeps, training

    if "run_dir" in keys:
        raise OptionError("run_dir", keys["run_dir"], "a run continues where it is. Copy its folder first.")
    # The first start's process count need not be the launcher's.
    keys = ({"training.processes": "auto"} if launcher.cluster else {}) | keys
    if not (sweep := sweeps.read_sweep(path)):
        launcher.train(overrides.for_another_start(overrides.saved_config(RunDirectory(path)), keys))
        return 0
    adjust = partial(overrides.for_another_start, overrides=keys)
    # The sweep's own classes are imported from where it was started.
    sys.path.append(sweep["working_directory"])
    if sweep["is_planned"]:
        return sweeps.finish(path, launcher, adjust)
    with suppress(OSError):
        os.chdir(sweep["working_directory"])
    folder = str(path).replace("\\", "\\\\").replace("'", "\\'")
    arguments = [argument for argument in sweep["arguments"] if not argument.startswith("hydra.sweep.dir=")]
    place = next(
        (index for index, argument in enumerate(arguments) if "=" in argument and argument[0] != "-"), 0
    )
    arguments.insert(place, f"hydra.sweep.dir='{folder}'")
    return training.run_hydra(arguments, launcher, adjust)


@dataclass(frozen=True)
class Verb:
    function: str
    """Imported on use, so that --help stays quick. It takes the paths, the keys and the launcher."""
    summary: str
    paths: str = "RUN"
    options: str | None = None


VERBS = {
    "resume": Verb("verbs:resume", "Continues a run, or every unfinished job of a sweep."),
    "reproduce": Verb(
        "reproduce:reproduce", "Repeats a run from its saved config, into run_dir=NEW, and compares."
    ),
    "evaluate": Verb(
        "inference:evaluate", "Scores saved weights; the last line is JSON.", options="EvaluateOptions"
    ),
    "predict": Verb(
        "inference:predict",
        "Writes predictions for data.val in its field's format.",
        options="PredictOptions",
    ),
    "export": Verb("inference:export", "Writes a self-contained model.", options="ExportOptions"),
    "compare": Verb(
        "compare:compare", "Tabulates and plots runs, or a sweep's jobs.", "RUN...", "CompareOptions"
    ),
    "convert": Verb(
        "convert:convert", "Turns a DeePMD-kit input into an experiment.", "INPUT", "ConvertOptions"
    ),
    "tune": Verb(
        "tune:tune", "Times layouts for these overrides; the last line is the fastest.", "", "TuneOptions"
    ),
}


def run_verb(name: str, arguments: list[str], launcher: Launcher) -> int:
    verb = VERBS[name]
    usage = f"python -m runner {name} {verb.paths} [key=value ...]".replace("  ", " ")
    if {"-h", "--help"} & set(arguments):
        module = verb.function.partition(":")[0]
        own = pkgutil.resolve_name(f"runner.cli.{module}:{verb.options}").declared() if verb.options else {}
        print(
            usage, "", verb.summary, *(f"  {key}: {rules.doc}" for key, (_, rules) in own.items()), sep="\n"
        )
        return 0
    function = pkgutil.resolve_name(f"runner.cli.{verb.function}")
    if not verb.paths:
        return function(arguments, launcher)
    # A folder's name may hold an equals sign.
    names = [
        a
        for index, a in enumerate(arguments)
        if "=" not in a or (Path(a).exists() and (not index or "." in verb.paths))
    ]
    if not names or (len(names) > 1 and "..." not in verb.paths):
        raise InputError(f"Usage: {usage}")
    paths = [Path(name).expanduser().resolve() for name in names]
    keys = overrides.parse([argument for argument in arguments if argument not in names])
    return function(paths if "..." in verb.paths else paths[0], keys, launcher)
