"""Writes a saved model in a general format, or in a format that the model itself lists."""

import importlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from runner.base.assets import keeping_assets
from runner.base.drafts import replacing
from runner.base.errors import suggest
from runner.config.export_format import ExportFormat, NoOptions
from runner.config.options import OptionError, Options, option
from runner.config.recipes import built_in_targets, locate
from runner.experiment.launcher import Launcher, reopen
from runner.experiment.saved_model import WeightsChoice, config_for, in_one_process, output_folder
from runner.store.code_copy import CodeCopy
from runner.store.files import write_atomically
from runner.store.stored_run import StoredRun

if TYPE_CHECKING:
    from runner.store.model_file import SavedModel

GENERAL_FORMATS = {
    "safetensors": "a model file for runner.load",
    "program": "a program for torch.export.load",
    "onnx": "a model for ONNX Runtime",
    "transformers": "the folder that the model's save_pretrained writes",
}
"""The formats that belong to no domain. A model lists any others in `export_formats`."""


def _describe_formats() -> Iterator[str]:
    """Yields a line of `--help` for each general format, and for each format of a built-in domain."""
    for name, summary in GENERAL_FORMATS.items():
        yield f"  {name}: {summary}"
    for package in dict.fromkeys(target.rpartition(".")[0] for target, _ in built_in_targets()):
        formats = getattr(importlib.import_module(f"{package}.options"), "EXPORT_FORMATS", {})
        for name, each in formats.items():
            yield f"  {name}: {each.summary}"
            yield from (f"    {key}=...: {rules.doc}" for key, (_, rules) in each.options.declared().items())


class ExportOptions(WeightsChoice):
    """Holds the options of the command `export`."""

    format: str = option(
        "safetensors",
        "\n".join(["The format to write. Some formats take further keys.", *_describe_formats()]),
    )
    branch: str | None = option(None, "The task whose model is exported, if the run has several.")
    output: str | None = option(None, "The file or folder to write. With null, it is in the run's `export/`.")

    def output_path(self, path: Path, suffix: str) -> Path:
        """Returns where to write the export of the run or model file at `path`."""
        default = output_folder(path, "export") / f"{self.branch or 'model'}{suffix}"
        return Path(self.output or default).expanduser().resolve()

    def output_file(self, path: Path, suffix: str) -> Path:
        """Returns `output_path`, for a format that is a single file."""
        if (output := self.output_path(path, suffix)).is_dir():
            raise OptionError("output", output, "is a folder. Name a file.")
        return output

    def unused_folder(self, path: Path, suffix: str) -> Path:
        """Returns `output_path`, for a format that is a folder. Only the default one may be replaced."""
        output = self.output_path(path, suffix)
        if self.output and output.exists() and (output.is_file() or any(output.iterdir())):
            raise OptionError(
                "output", output, "is in use: it exists and is not empty. Name a new or empty folder."
            )
        return output


def export_model(
    path: Path, options: ExportOptions, keys: dict[str, Any], launcher: Launcher
) -> tuple[Path, str]:
    """Exports the run or model file at `path`. Returns what it wrote, and any advice on how to use that.

    The further `keys` are the format's own options. For a format that traces the model, they change the
    config of the data that gives the example input.
    """
    from runner.store.model_file import read_model

    options.refuse_untrusted_code(path)
    place = options.locate(path)
    saved = read_model(Path(place["source"]), place["weights"])
    # Only a model file can hold several tasks.
    if options.branch or options.format != "safetensors":
        saved = saved.branch(options.branch, "branch")
    if options.format in ("program", "onnx"):
        return _trace(path, options, keys, launcher), ""
    if options.format == "safetensors":
        _own_options(NoOptions, keys)
        saved.write(output := options.output_file(path, ".safetensors"))
        return output, ""
    run = StoredRun(path)
    if run.config_file.exists():
        reopen(run)
    with _with_assets_of(path):
        if options.format == "transformers":
            _own_options(NoOptions, keys)
            return _save_pretrained(saved, path, options), ""
        return _write_models_format(saved, path, options, keys)


def _with_assets_of(path: Path) -> AbstractContextManager[None]:
    """Lets a model use the assets of the run at `path`, or of the run that holds the file at `path`."""
    folder = CodeCopy.of_weights(path).folder
    return keeping_assets(StoredRun(folder).assets, may_write=False) if folder.is_dir() else nullcontext()


def _own_options(declared: type[Options], keys: dict[str, Any]) -> Options:
    """Parses the options of one format. Any other key is a mistake, since this format reads no data."""
    for key in keys.keys() - declared.declared().keys():
        valid = [*ExportOptions.declared(), *declared.declared()]
        raise OptionError(key, keys[key], f"unknown key for this format. {suggest(key, valid)}")
    return declared.parse(keys)


def _trace(path: Path, options: ExportOptions, keys: dict[str, Any], launcher: Launcher) -> Path:
    """Writes a `torch.export` program or an ONNX model, in a job that reads one validation sample."""
    as_onnx = options.format == "onnx"
    output = options.output_file(path, ".onnx" if as_onnx else ".pt2")
    config = config_for(path, {"training.device": "cpu", **keys}, launcher, "predicting")
    if config["training"]["precision"] != "fp64":
        config["training"]["precision"] = "fp32"
    arguments = {"branch": options.branch or "", "output": str(output), "as_onnx": as_onnx}
    launcher.start("export", in_one_process("export", config), **arguments, **options.locate(path))
    return output


def _save_pretrained(saved: "SavedModel", path: Path, options: ExportOptions) -> Path:
    from runner.store.model_file import write_pretrained

    output = options.unused_folder(path, "")
    write_pretrained(saved.build(), output)
    return output


def _write_models_format(
    saved: "SavedModel", path: Path, options: ExportOptions, keys: dict[str, Any]
) -> tuple[Path, str]:
    """Writes one of the formats in the model's `export_formats`."""
    model = saved.build().eval()
    chosen = _format_of(model, options)
    own_options = _own_options(chosen.options, keys)
    if chosen.is_folder:
        with replacing(output := options.unused_folder(path, chosen.suffix)) as draft:
            return output, locate(chosen.writer)(model, draft, own_options)
    output = options.output_file(path, chosen.suffix)
    content, advice = locate(chosen.writer)(model, _file_of(saved), output, own_options)
    write_atomically(output, content)
    return output, advice


def export_committee(paths: list[Path], options: ExportOptions, keys: dict[str, Any]) -> tuple[Path, str]:
    """Exports several runs or model files as one file. Returns that file, and advice on how to use it."""
    from runner.store.model_file import read_model

    alone = OptionError(
        "format",
        options.format,
        "takes one run or model file, and no committee. Export the models one by one.",
    )
    if options.format in GENERAL_FORMATS:
        raise alone
    models, files = [], []
    for path in paths:
        with options.code_for(path).in_use(), _with_assets_of(path):
            saved = read_model(path, options.weights).branch(options.branch, "branch")
            models.append(saved.build().eval())
        files.append(_file_of(saved))
        chosen = _format_of(models[-1], options)
        if not (writer := chosen.committee_writer or ""):
            raise alone
    own_options = _own_options(chosen.options, keys)
    output = options.output_file(paths[0], f"-committee{chosen.suffix}")
    content, advice = locate(writer)(models, files, output, own_options)
    write_atomically(output, content)
    return output, advice


def _format_of(model: Any, options: ExportOptions) -> ExportFormat:
    """Returns the chosen one of the model's own formats."""
    from runner.contracts import Exportable

    formats = model.export_formats if isinstance(model, Exportable) else {}
    if options.format not in formats:
        valid = suggest(options.format, [*GENERAL_FORMATS, *formats])
        raise OptionError("format", options.format, f"this model cannot be written in that format. {valid}")
    return formats[options.format]


def _file_of(saved: "SavedModel") -> bytes:
    """Returns the bytes of a model's safetensors file."""
    with TemporaryDirectory() as scratch:
        saved.write(model_file := Path(scratch, "model.safetensors"))
        return model_file.read_bytes()
