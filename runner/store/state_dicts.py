"""Reads weights that another program saved, for `init_from`."""

import json
import os
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.base.errors import InputError
from runner.store.tensors import SavedTensors

_UNSAFE_LOADING = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
"""The environment variable that makes `torch.load` unpickle anything by default."""


def is_own_format(path: Path) -> bool:
    """Tells whether `path` is a run directory, a checkpoint or a model file of this package."""
    if not path.is_file():
        return not _published_files(path)
    return _is_safetensors(path) and "runner" in SavedTensors([path]).metadata


def _published_files(path: Path) -> list[Path]:
    """Returns the weight files of a folder that `save_pretrained` wrote, or of the index of its shards."""
    index = path / "model.safetensors.index.json" if path.is_dir() else path
    if index.name.endswith(".index.json") and index.exists():
        try:
            names = set(json.loads(index.read_bytes())["weight_map"].values())
            return [index.parent / name for name in sorted(names)]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{index} is not a valid index of weights ({error!r}). Download it again."
            ) from error
    return [path / "model.safetensors"] if (path / "config.json").exists() else []


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_content(path: Path, trust: bool = False) -> Any:
    """Loads a safetensors or PyTorch file, memory-mapped where the format allows.

    No code in the file is run, unless it is a pickle of other objects than tensors and `trust` is set.
    """
    if (files := _published_files(path)) or _is_safetensors(path):
        return SavedTensors(files or [path]).mapped
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # torch has many errors for a file that is cut short or foreign.
        if "weights_only" not in str(error):
            raise InputError(f"init_from={path} cannot be read: {error!r}. Save it again.") from error
        if not trust:
            raise InputError(
                f"init_from={path} holds objects other than tensors, and loading such a pickle can run any "
                "code. If you trust its source, add init.trust=true. Otherwise use a plain state dict."
            ) from error
    return _unpickle(path)


def _unpickle(path: Path) -> Any:
    """Loads a pickle that the user trusts."""
    was_unsafe = _UNSAFE_LOADING in os.environ
    try:
        return torch.load(path, map_location="cpu", weights_only=False)
    except ModuleNotFoundError as error:
        raise InputError(f"init_from={path} needs the package {error.name}. Install it.") from error
    except Exception as error:  # The pickle's own code may raise anything.
        raise InputError(f"init_from={path} cannot be unpickled: {error!r}.") from error
    finally:
        if not was_unsafe:  # A package that the pickle imports may have set it, as MACE does.
            os.environ.pop(_UNSAFE_LOADING, None)


def state_dict_in(content: Any, path: Path) -> dict[str, Tensor]:
    """Returns the state dict in a file's `content`: at the top, or where most training scripts put it."""
    if isinstance(content, nn.Module):
        content = content.state_dict()
    if isinstance(content, Mapping):
        nested = [content.get(key) for key in ("state_dict", "model_state_dict", "model")]
        for candidate in (*nested, content):
            if isinstance(candidate, Mapping) and any(isinstance(v, Tensor) for v in candidate.values()):
                return {str(name): value for name, value in candidate.items() if isinstance(value, Tensor)}
    raise InputError(
        f"init_from={path} holds no state dict. Save one with torch.save(model.state_dict(), ...)."
    )


def in_shape_of(tensor: Tensor, wanted: Tensor) -> Tensor:
    """Gives `tensor` the shape of `wanted`, if the two differ only by leading axes of length 1."""
    short, long = sorted((tuple(tensor.shape), tuple(wanted.shape)), key=len)
    is_padded = short != long and (1,) * (len(long) - len(short)) + short == long
    return tensor.reshape(wanted.shape) if is_padded else tensor


def _prefixes(names: Collection[str]) -> list[str]:
    """Returns every prefix of up to three dot-separated parts that any of the names has."""
    parts = [name.split(".")[:-1] for name in names]
    return list(dict.fromkeys("".join(f"{p}." for p in each[:depth]) for depth in range(4) for each in parts))


def align_names(saved: Collection[str], wanted: Collection[str]) -> tuple[str, str]:
    """Finds how to rename `saved` tensors so that most of them match the `wanted` names.

    Wrappers such as Lightning add a prefix to every name. Returns the prefix to remove, and the one to add.
    """
    common = [prefix for prefix in _prefixes(saved) if all(name.startswith(prefix) for name in saved)]
    pairs = [(old, new) for old in common for new in _prefixes(wanted)]
    return max(pairs, key=lambda pair: sum(pair[1] + name.removeprefix(pair[0]) in wanted for name in saved))
