"""Weights that another program saved."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.base.errors import InputError
from runner.store.tensors import SavedTensors


def is_own_format(path: Path) -> bool:
    return not path.is_file() or (_is_safetensors(path) and "runner" in SavedTensors([path]).metadata)


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_content(path: Path) -> Any:
    if _is_safetensors(path):
        return dict(SavedTensors([path]))
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch has many errors for a file that is cut short or foreign.
        cause = "it holds objects other than tensors" if "weights_only" in str(error) else repr(error)
        raise InputError(f"init_from={path} cannot be read: {cause}. Save a plain state dict.") from error


def state_dict_in(content: Any, path: Path) -> dict[str, Tensor]:
    """The tensors at the top, or where Lightning and most training scripts put them."""
    if isinstance(content, Mapping):
        for candidate in (
            *(content.get(key) for key in ("state_dict", "model_state_dict", "model")),
            content,
        ):
            if isinstance(candidate, Mapping) and any(isinstance(v, Tensor) for v in candidate.values()):
                return {str(name): value for name, value in candidate.items() if isinstance(value, Tensor)}
    raise InputError(
        f"init_from={path} holds no state dict. Save one with torch.save(model.state_dict(), ...)."
    )


def _prefixes(names: Collection[str]) -> list[str]:
    parts = [name.split(".")[:-1] for name in names]
    return list(dict.fromkeys("".join(f"{p}." for p in each[:depth]) for depth in range(4) for each in parts))


def align_names(saved: Collection[str], wanted: Collection[str]) -> tuple[str, str]:
    """The prefix to remove from all saved names, as wrappers add them, and the one to put in its place."""
    common = [prefix for prefix in _prefixes(saved) if all(name.startswith(prefix) for name in saved)]
    pairs = [(old, new) for old in common for new in _prefixes(wanted)]
    return max(pairs, key=lambda pair: sum(pair[1] + name.removeprefix(pair[0]) in wanted for name in saved))
