"""The table of verbs."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path

from runner.base.errors import InputError
from runner.cli import overrides
from runner.experiment import Launcher


@dataclass(frozen=True)
class Verb:
    function: str
    """Imported on use, so that --help stays quick. It takes the paths, the keys and the launcher."""
    summary: str
    paths: str = "RUN"
    options: str | None = None


VERBS = {
    "resume": Verb("resume:resume", "Continues a run, or every unfinished job of a sweep."),
    "reproduce": Verb(
        "reproduce:reproduce", "Repeats a run from its saved config, into run_dir=NEW, and compares."
    ),
    "evaluate": Verb(
        "inference:evaluate",
        "Scores a run or a model file; the last line is JSON.",
        options="EvaluateOptions",
    ),
    "predict": Verb(
        "inference:predict",
        "Writes predictions for data.val in its field's format. Several potentials form a committee.",
        "RUN...",
        options="PredictOptions",
    ),
    "export": Verb("inference:export", "Writes a self-contained model.", options="ExportOptions"),
    "compare": Verb(
        "compare:compare", "Tabulates and plots runs, or a sweep's jobs.", "RUN...", "CompareOptions"
    ),
    "convert": Verb(
        "convert:convert", "Turns a DeePMD-kit input into an experiment.", "INPUT", "ConvertOptions"
    ),
    "inspect": Verb("inspect:inspect", "Shows the data that a run would see.", "", "InspectOptions"),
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
        if ("=" not in a and not (index and a.startswith("~") and "/" not in a))
        or (Path(a).exists() and (not index or "." in verb.paths))
    ]
    if not names or (len(names) > 1 and "..." not in verb.paths):
        raise InputError(f"Usage: {usage}")
    paths = [Path(name).expanduser().resolve() for name in names]
    keys = overrides.parse([argument for argument in arguments if argument not in names])
    return function(paths if "..." in verb.paths else paths[0], keys, launcher)
