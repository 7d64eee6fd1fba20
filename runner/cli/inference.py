"""`evaluate`, `predict` and `export`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from runner.base.assets import keeping_assets
from runner.base.errors import InputError
from runner.cli import overrides
from runner.cli.saved import WeightsChoice, config_for
from runner.config.check import check_config
from runner.config.options import OptionError, Options, option
from runner.config.settings import Settings
from runner.experiment import Launcher
from runner.store.files import to_json, write_atomically
from runner.store.run_directory import RunDirectory

if TYPE_CHECKING:
    from runner.store.model_file import SavedModel


class EvaluateOptions(WeightsChoice):
    split: Literal["val", "test"] = option("val", "`val` or `test`. Other data is given as data.val=PATH.")


class PredictOptions(WeightsChoice):
    output: str | None = option(None, "The folder to write to; by default the run's `predictions/`.")
    steps: int | None = option(
        None, "How many steps ahead; by default one, or a whole trajectory.", minimum=1
    )


class ExportOptions(WeightsChoice):
    format: Literal["safetensors", "program", "transformers", "deepmd", "lammps", "onnx"] = option(
        "safetensors",
        "`safetensors` for runner.load, `program` for torch.export.load, `transformers`, `deepmd`, `lammps` "
        "or `onnx`.",
    )
    branch: str | None = option(None, "One task's model out of several.")
    output: str | None = option(None, "The file or folder to write; by default in the run's `export/`.")
    inputs: dict[str, list[float]] = option({}, "For `lammps`: fixed inputs, such as {fparam:[300]}.")

    def check(self) -> None:
        if self.inputs and self.format != "lammps":
            raise OptionError("inputs", self.inputs, "is only for format=lammps.")


_SUFFIXES = {"program": ".pt2", "transformers": "", "deepmd": ".dp", "lammps": ".pkl"}
_TRACED = ("program", "onnx")

OptionsT = TypeVar("OptionsT", bound=Options)


def take_options(declared: type[OptionsT], keys: dict[str, Any]) -> OptionsT:
    """Removes a verb's own keys from among the config's."""
    return declared.parse({key: keys.pop(key) for key in declared.declared() if key in keys})


def _alone(verb: str, config: dict[str, Any]) -> Settings:
    if config["training"]["processes"] != 1:
        raise InputError(f"{verb} runs in one process. Leave out training.processes and torchrun.")
    return check_config(config)


def _folder(path: Path, name: str) -> Path:
    return Path(name) if path.is_file() else path / name


def evaluate(path: Path, keys: dict[str, Any], launcher: Launcher) -> int:
    options = take_options(EvaluateOptions, keys)
    options.refuse_foreign_code(path)
    settings = check_config(config_for(path, keys, launcher))
    scores = launcher.start("evaluate", settings, split=options.split, **options.locate(path))
    print(to_json(scores), flush=True)
    return 0


def predict(paths: list[Path], keys: dict[str, Any], launcher: Launcher) -> int:
    options, (path, *others) = take_options(PredictOptions, keys), paths
    for each in paths:
        options.refuse_foreign_code(each)
    for other in filter(Path.is_dir, others):
        overrides.saved_config(RunDirectory(other))
    if others and options.locate(path)["source"] != str(path):
        raise OptionError(
            "weights", options.weights, "names one file. Give a committee's files as its members."
        )
    settings = _alone("predict", config_for(path, keys, launcher, scores=False))
    output = str(Path(options.output or _folder(path, "predictions")).expanduser().resolve())
    arguments = {"output": output, "steps": options.steps, "others": list(map(str, others))}
    print(*launcher.start("predict", settings, **arguments, **options.locate(path)), sep="\n")
    return 0


def export(path: Path, keys: dict[str, Any], launcher: Launcher) -> int:
    from runner.store.model_file import read_model, write_pretrained

    options = take_options(ExportOptions, keys)
    options.refuse_foreign_code(path)
    place, kind = options.locate(path), options.format
    name = (options.branch or "model") + _SUFFIXES.get(kind, f".{kind}")
    output = Path(options.output or _folder(path, "export") / name).expanduser().resolve()
    if kind == "transformers":
        if options.output and output.exists() and (output.is_file() or any(output.iterdir())):
            raise OptionError("output", output, "is in use. Name a new or empty folder.")
    elif output.is_dir():
        raise OptionError("output", output, "is a folder. Name a file.")
    saved = read_model(Path(place["source"]), place["weights"])
    saved = saved.branch(options.branch, "branch") if options.branch or kind != "safetensors" else saved
    if kind not in _TRACED:
        ExportOptions.parse(keys)  # Only tracing reads data, so any key that is left is unknown.
    if kind in _TRACED:
        config = config_for(path, {"training.device": "cpu", **keys}, launcher, scores=False)
        if config["training"]["precision"] != "fp64":
            config["training"]["precision"] = "fp32"
        arguments = {"branch": options.branch or "", "output": str(output), "as_onnx": kind == "onnx"}
        launcher.start("export", _alone("export", config), **arguments, **place)
    elif kind == "safetensors":
        saved.write(output)
    else:
        if (directory := RunDirectory(path)).config_file.exists():
            overrides.saved_config(directory)
        with keeping_assets(directory.assets, may_write=False):
            if kind == "transformers":
                write_pretrained(saved.build(), output)
            else:
                _export_by_model(saved, options, output)
    print(output)
    return 0


def _export_by_model(saved: "SavedModel", options: ExportOptions, output: Path) -> None:
    from runner.config.recipes import locate
    from runner.contracts import Exportable

    model = saved.build().eval()
    if not isinstance(model, Exportable):
        raise OptionError("format", options.format, "is for models of atoms. Use safetensors or program.")
    chosen = model.export_formats[options.format]
    with TemporaryDirectory() as scratch:
        saved.write(model_file := Path(scratch, "model.safetensors"))
        own = chosen.options.parse({"inputs": options.inputs} if options.inputs else {})
        content, advice = locate(chosen.writer)(model, model_file.read_bytes(), output, own)
    write_atomically(output, content)
    print(advice)
