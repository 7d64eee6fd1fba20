"""`evaluate`, `predict` and `export`."""

from pathlib import Path
from typing import Any, Literal, TypeVar

from runner.base.assets import keeping_assets
from runner.base.errors import InputError
from runner.base.options import OptionError, Options, option
from runner.base.settings import UNSPLIT, Settings
from runner.cli import overrides
from runner.config import check_config
from runner.experiment import Launcher
from runner.store.files import to_json
from runner.store.provenance import Provenance
from runner.store.run_directory import RunDirectory


class _WeightsChoice(Options):
    weights: str = option(
        "last", "`last`, `best`, `ema`, `best_ema`, or the path of a checkpoint or model file."
    )

    def locate(self, directory: RunDirectory) -> dict[str, str]:
        if (path := Path(self.weights).expanduser()).name != self.weights or path.suffix:
            return {"source": str(path.resolve()), "weights": "last"}
        return {"source": str(directory.path), "weights": self.weights}


class EvaluateOptions(_WeightsChoice):
    split: Literal["val", "test"] = option("val", "`val` or `test`. Other data is given as data.val=PATH.")


class PredictOptions(_WeightsChoice):
    output: str | None = option(None, "The folder to write to; by default the run's `predictions/`.")
    steps: int = option(1, "How many lead times a forecast rolls out.", minimum=1)


class ExportOptions(_WeightsChoice):
    format: Literal["safetensors", "program", "transformers"] = option(
        "safetensors", "`safetensors` for runner.load, `program` for torch.export.load, or `transformers`."
    )
    branch: str | None = option(None, "One task's model out of several.")
    output: str | None = option(None, "The file or folder to write; by default in the run's `export/`.")


_SUFFIXES = {"safetensors": ".safetensors", "program": ".pt2", "transformers": ""}

OptionsT = TypeVar("OptionsT", bound=Options)


def take_options(declared: type[OptionsT], keys: dict[str, Any]) -> OptionsT:
    """Removes a verb's own keys from among the config's."""
    return declared.parse({key: keys.pop(key) for key in declared.declared() if key in keys})


def _config(directory: RunDirectory, keys: dict[str, Any], launcher: Launcher) -> dict[str, Any]:
    """In one process unless asked otherwise, holding as many samples at once as a rank did in training."""
    saved = overrides.saved_config(directory)
    if "data.val" in keys and "data" not in keys and isinstance(data := saved.get("data"), dict):
        if "val" not in data:
            problem = (
                "this run's data has no such key. For files, add data=fields or data=atoms, and data.train."
            )
            raise OptionError("data.val", keys["data.val"], problem)
        if "num_val" in data:  # That limit was for the run's own file.
            data["num_val"] = None
    training, processes = saved["training"], Provenance(directory).record.get("processes", 1)
    per_rank = -(-training["batch_size"] // processes) if processes > 1 else None
    layout = {
        "processes": "auto" if launcher.cluster else 1,
        "micro_batch_size": training.get("micro_batch_size") or per_rank,
        "device": "auto",
        "compile": False,
        "compile_mode": "default",
        "activation_checkpointing": False,
        **UNSPLIT,
    }
    return overrides.for_another_start(saved | {"training": training | layout}, keys)


def _alone(verb: str, config: dict[str, Any]) -> Settings:
    if config["training"]["processes"] != 1:
        raise InputError(f"{verb} runs in one process. Leave out training.processes and torchrun.")
    return check_config(config)


def evaluate(path: Path, keys: dict[str, Any], launcher: Launcher) -> int:
    directory, options = RunDirectory(path), take_options(EvaluateOptions, keys)
    settings = check_config(_config(directory, keys, launcher))
    scores = launcher.start("evaluate", settings, split=options.split, **options.locate(directory))
    print(to_json(scores), flush=True)
    return 0


def predict(path: Path, keys: dict[str, Any], launcher: Launcher) -> int:
    directory, options = RunDirectory(path), take_options(PredictOptions, keys)
    settings = _alone("predict", _config(directory, keys, launcher))
    output = str(Path(options.output or directory.path / "predictions").expanduser().resolve())
    files = launcher.start(
        "predict", settings, output=output, steps=options.steps, **options.locate(directory)
    )
    print(*files, sep="\n")
    return 0


def export(path: Path, keys: dict[str, Any], launcher: Launcher) -> int:
    from runner.store.model_file import read_model, write_pretrained

    directory, options = RunDirectory(path), take_options(ExportOptions, keys)
    place, is_program = options.locate(directory), options.format == "program"
    name = (options.branch or "model") + _SUFFIXES[options.format]
    output = Path(options.output or directory.path / "export" / name).expanduser().resolve()
    if options.format == "transformers":
        if options.output and output.exists() and (output.is_file() or any(output.iterdir())):
            raise OptionError("output", output, "is in use. Name a new or empty folder.")
    elif output.is_dir():
        raise OptionError("output", output, "is a folder. Name a file.")
    saved = read_model(Path(place["source"]), place["weights"])
    saved = (
        saved.branch(options.branch, "branch") if options.branch or options.format != "safetensors" else saved
    )
    if is_program:
        config = _config(directory, {"training.device": "cpu", **keys}, launcher)
        if config["training"]["precision"] != "fp64":
            config["training"]["precision"] = "fp32"
        launcher.start(
            "export", _alone("export", config), branch=options.branch or "", output=str(output), **place
        )
    elif options.format == "transformers":
        ExportOptions.parse(keys)
        with keeping_assets(directory.assets, may_write=False):
            write_pretrained(saved.build(), output)
    else:
        ExportOptions.parse(keys)
        saved.write(output)
    print(output)
    return 0
