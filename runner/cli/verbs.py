"""The commands that work on saved runs."""

import argparse
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from runner.base.errors import InputError
from runner.base.options import OptionError, Options, option
from runner.cli import overrides
from runner.experiment import Launcher
from runner.store.files import to_json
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


def reproduce(path: Path, keys: dict[str, Any], launcher: Launcher) -> int:
    """Runs it again from its saved config, into run_dir=NEW, and says whether the results match."""
    from runner.cli.reproduce import reproduce

    return reproduce(RunDirectory(path), keys, launcher)


class _WeightsChoice(Options):
    weights: str = option("last", "`last`, or the path of a checkpoint or model file.")

    def locate(self, directory: RunDirectory) -> str:
        return str(directory.path if self.weights == "last" else Path(self.weights).expanduser().resolve())


class _PredictOptions(_WeightsChoice):
    output: str | None = option(None, "The folder to write to; null is the run's `predictions/`.")
    steps: int = option(1, "How many lead times a forecast rolls out.", minimum=1)


def _take(declared: type[Options], keys: dict[str, Any]) -> Any:
    return declared.parse({key: keys.pop(key) for key in declared.declared() if key in keys})


def _config_for_inference(
    directory: RunDirectory, keys: dict[str, Any], launcher: Launcher
) -> dict[str, Any]:
    """In one process unless asked otherwise, holding as many samples at once as a rank did in training."""
    from runner.store.provenance import Provenance

    saved = overrides.saved_config(directory)
    training = saved["training"]
    per_rank = -(-training["batch_size"] // Provenance(directory).record.get("processes", 1))
    layout = {
        "processes": "auto" if launcher.cluster else 1,
        "micro_batch_size": training.get("micro_batch_size") or per_rank,
        "device": "auto",
        **dict.fromkeys(("replicas", "tensor_parallel", "context_parallel"), 1),
    }
    return overrides.for_another_start(saved | {"training": training | layout}, keys)


def evaluate(path: Path, keys: dict[str, Any], launcher: Launcher) -> int:
    """Scores saved weights, on other data if given (data.val=...). The last line is the scores as JSON."""
    directory, choice = RunDirectory(path), _take(_WeightsChoice, keys)
    config = _config_for_inference(directory, keys, launcher)
    print(to_json(launcher.start("evaluate", config, weights=choice.locate(directory))), flush=True)
    return 0


def predict(path: Path, keys: dict[str, Any], launcher: Launcher) -> int:
    """Writes predictions for the validation data (or data.val=...) in the field's own format."""
    directory, options = RunDirectory(path), _take(_PredictOptions, keys)
    config = _config_for_inference(directory, keys, launcher)
    if config["training"]["processes"] != 1:
        raise InputError("predict runs in one process. Leave out training.processes and torchrun.")
    output = Path(options.output or directory.path / "predictions").expanduser().resolve()
    arguments = {"weights": options.locate(directory), "output": str(output), "steps": options.steps}
    print(*launcher.start("predict", config, **arguments), sep="\n")
    return 0


def compare(paths: list[Path], keys: dict[str, Any], launcher: Launcher) -> int:
    """Prints a table of runs or of a sweep's jobs, and plots their curves (plot=FILE.png)."""
    from runner.cli.compare import compare

    return compare(paths, keys)


VERBS: dict[str, Callable[..., int]] = {
    "resume": resume,
    "reproduce": reproduce,
    "evaluate": evaluate,
    "predict": predict,
    "compare": compare,
}
_OWN_KEYS: dict[str, type[Options]] = {"evaluate": _WeightsChoice, "predict": _PredictOptions}


def run_verb(name: str, arguments: list[str], launcher: Launcher) -> int:
    own = _OWN_KEYS[name].declared() if name in _OWN_KEYS else {}
    parser = argparse.ArgumentParser(
        f"python -m runner {name}",
        description=VERBS[name].__doc__,
        epilog="\n".join(f"{key}: {rules.doc}" for key, (_, rules) in own.items()),
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("path", metavar="RUN")
    parser.add_argument("rest", metavar="key=value", nargs="*", default=[])
    parsed = parser.parse_args(arguments)
    path = Path(parsed.path).expanduser().resolve()
    if name != "compare":
        return VERBS[name](path, overrides.parse(parsed.rest), launcher)
    more = [argument for argument in parsed.rest if "=" not in argument or Path(argument).exists()]
    keys = overrides.parse([argument for argument in parsed.rest if argument not in more])
    return compare([path, *(Path(argument).expanduser().resolve() for argument in more)], keys, launcher)
