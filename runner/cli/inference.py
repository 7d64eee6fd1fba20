"""Implements the commands `evaluate`, `predict` and `export`, which use a trained model."""

import re
from pathlib import Path
from typing import Any, Literal

from runner.base.errors import InputError
from runner.cli.overrides import take_options
from runner.config.check import check_config
from runner.config.options import OptionError, option
from runner.experiment.export import ExportOptions, export_committee, export_model
from runner.experiment.launcher import Launcher, reopen
from runner.experiment.saved_model import WeightsChoice, config_for, in_one_process, output_folder
from runner.store.files import to_json
from runner.store.stored_run import StoredRun


class EvaluateOptions(WeightsChoice):
    """Holds the options of the command `evaluate`."""

    split: Literal["val", "test"] | None = option(
        None, "The split to evaluate. With null, it is `test` if you give `data.test`, and otherwise `val`."
    )


class PredictOptions(WeightsChoice):
    """Holds the options of the command `predict`."""

    output: str | None = option(None, "The folder to write to. With null, it is the run's `predictions/`.")
    steps: int | None = option(
        None,
        "The number of time steps to predict ahead. With null, it is one step, or a whole trajectory.",
        minimum=1,
    )


def _keys_of_split(keys: dict[str, Any], split: str) -> list[str]:
    """Returns the keys that give data for a split, such as `data.test` or `data.test_window`."""
    pattern = rf"\bdata\.(sources\.[^.]+\.)?({split}|{split}_window|num_{split})(\.|$)"
    return [key for key, value in keys.items() if value and re.search(pattern, key)]


def evaluate(path: Path, keys: dict[str, Any], launcher: Launcher) -> int:
    """Prints a model's metrics on one split, as a line of JSON."""
    options = take_options(EvaluateOptions, keys)
    options.refuse_untrusted_code(path)
    for_test, for_val = _keys_of_split(keys, "test"), _keys_of_split(keys, "val")
    if for_test and for_val and not options.split:
        raise InputError(f"Both {for_val[0]} and {for_test[0]} are given. Add split=val or split=test.")
    split = options.split or ("test" if for_test else "val")
    with options.code_for(path).in_use():
        settings = check_config(config_for(path, keys, launcher, "scoring"))
        metrics = launcher.start("evaluate", settings, split=split, **options.locate(path))
    print(to_json(metrics), flush=True)
    return 0


def _check_members(paths: list[Path], options: WeightsChoice) -> None:
    """Checks the runs or model files of a command that takes a committee."""
    path, *others = paths
    for each in paths:
        options.refuse_untrusted_code(each)
    for other in filter(Path.is_dir, others):
        reopen(StoredRun(other))
    if others and options.locate(path)["source"] != str(path):
        raise OptionError(
            "weights",
            options.weights,
            (
                "a path names the weights of one model, but a committee has several. Give the model files "
                "in place of the runs."
            ),
        )


def predict(paths: list[Path], keys: dict[str, Any], launcher: Launcher) -> int:
    """Writes predictions and prints their paths. Several `paths` are the members of a committee."""
    options = take_options(PredictOptions, keys)
    if (for_test := _keys_of_split(keys, "test")) and not _keys_of_split(keys, "val"):
        wanted = re.sub(r"test(?=_window|\.|$)", "val", for_test[0])
        raise InputError(f"{for_test[0]}: predict reads the validation split. Give {wanted} instead.")
    path, *others = paths
    _check_members(paths, options)
    output = Path(options.output or output_folder(path, "predictions")).expanduser().resolve()
    arguments = {"output": str(output), "steps": options.steps, "others": list(map(str, others))}
    arguments["code"] = options.code
    with options.code_for(path).in_use():
        settings = in_one_process("predict", config_for(path, keys, launcher, "predicting"))
        print(*launcher.start("predict", settings, **arguments, **options.locate(path)), sep="\n")
    return 0


def export(paths: list[Path], keys: dict[str, Any], launcher: Launcher) -> int:
    """Writes a self-contained model, and prints its path last. Several `paths` form a committee."""
    options = take_options(ExportOptions, keys)
    if len(paths) > 1:
        _check_members(paths, options)
        output, advice = export_committee(paths, options, keys)
    else:
        with options.code_for(paths[0]).in_use():
            output, advice = export_model(paths[0], options, keys, launcher)
    if advice:
        print(advice)
    print(output)
    return 0
