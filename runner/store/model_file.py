"""A model on its own: whole weights, and the recipe that rebuilds it without its run or data."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from runner.base.errors import InputError
from runner.base.recipes import build, locate, targets_in
from runner.contracts import Recipe, named_tensors
from runner.store.checkpoints import list_checkpoints, read_checkpoint
from runner.store.files import FORMAT, DamagedFile, refuse_newer_format, write_atomically
from runner.store.run_directory import RunDirectory
from runner.store.tensors import SavedTensors, snapshot


@dataclass(frozen=True)
class SavedModel:
    recipe: Recipe
    dtype: str
    """`float32` or `float64`: torch's default while the recipe is built."""
    weights: Mapping[str, Tensor]

    def header(self) -> dict[str, object]:
        return {"recipe": self.recipe, "dtype": self.dtype}

    def write(self, path: Path) -> None:
        metadata = {"runner": json.dumps({"format": FORMAT, **self.header()})}
        write_atomically(path, safetensors.torch.save(snapshot(self.weights), metadata))

    def build(self) -> nn.Module:
        previous = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64 if self.dtype == "float64" else torch.float32)
        try:
            with torch.random.fork_rng(devices=[]):
                module = build(self.recipe)
        finally:
            torch.set_default_dtype(previous)
        check_weights(named_tensors(module), self.weights)
        with torch.no_grad():
            for name, tensor in named_tensors(module).items():
                tensor.copy_(self.weights[name])
        return module


def check_weights(tensors: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    """Refuses saved weights that are not exactly those of the model."""
    problems = [f"{name} is missing" for name in tensors if name not in saved]
    problems += [f"{name} is unused" for name in saved if name not in tensors]
    for name, tensor in tensors.items():
        if name in saved and (shape := saved[name].shape) != tensor.shape:
            problems.append(f"{name} has shape {tuple(shape)}, not {tuple(tensor.shape)}")
    if problems:
        more = f"; and {len(problems) - 12} more" if len(problems) > 12 else ""
        raise InputError(f"The saved weights do not fit the model: {'; '.join(problems[:12])}{more}.")


def read_model(path: Path) -> SavedModel:
    """From a model file, a checkpoint, or a run directory, whose last weights are taken."""
    if (path / "manifest.json").exists():
        checkpoint = read_checkpoint(path)
        return SavedModel(**checkpoint.content["model"], weights=checkpoint.tensors.within("model"))
    if path.is_dir():
        return _read_last(RunDirectory(path))
    tensors = SavedTensors([path])
    try:
        header = json.loads(tensors.metadata["runner"])
        refuse_newer_format(path, header["format"])
        return SavedModel(header["recipe"], header["dtype"], tensors)
    except (KeyError, ValueError, TypeError) as error:
        raise InputError(f"{path} holds tensors but no model recipe: runner did not write it.") from error


def _read_last(directory: RunDirectory) -> SavedModel:
    if directory.is_finished and directory.model_file.exists():
        return read_model(directory.model_file)
    if not (checkpoints := list_checkpoints(directory.checkpoints)):
        raise InputError(f"{directory.path} holds no saved weights: neither a model nor a checkpoint.")
    try:
        return read_model(checkpoints[-1])
    except DamagedFile as error:
        raise DamagedFile(f"{error} Resume the run, or name an earlier checkpoint.") from error


def load(path: Path | str, *, trust: bool = False) -> nn.Module:
    """Opens a saved model for inference in physical units: on the CPU, in evaluation mode.

    `path` is a model file, a checkpoint or a run directory. A model made of classes from outside this
    package needs `trust=True`, since building it imports and runs the code that the file names.
    """
    saved = read_model(Path(path).expanduser())
    for target in () if trust else targets_in(saved.recipe):
        if not _is_built_in_module(target):
            raise InputError(f"{path} would run {target}, which is no model of runner's. Pass trust=True.")
    return saved.build().eval()


def _is_built_in_module(target: str) -> bool:
    package, _, name = target.rpartition(".")
    parts = package.split(".")
    if package != "runner.data" and not (len(parts) == 3 and parts[:2] == ["runner", "domains"]):
        return False
    found = locate(target) if name in getattr(locate(package), "__all__", ()) else None
    return isinstance(found, type) and issubclass(found, nn.Module)
