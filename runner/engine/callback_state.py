"""Stores a callback's `state_dict` as tensors, and gives each entry its own type back."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.config.options import OptionError
from runner.parallel.shards import full_tensor
from runner.store.tensors import can_be_saved

TYPES = "__types__"
"""The entry that names the type of each value that was no tensor, as the bytes of a JSON object."""


def as_tensors(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns a state as tensors, and refuses an entry that cannot be saved. All ranks must call it."""
    tensors, types = {}, {}
    for name, value in state.items():
        if not isinstance(value, Tensor):
            types[name] = "none" if value is None else "array" if isinstance(value, np.ndarray) else "plain"
        if value is None:
            continue
        with suppress(TypeError, ValueError):
            tensors[name] = torch.from_numpy(np.array(value)) if name in types else full_tensor(value)
        if not can_be_saved(tensors.get(name)):
            problem = (
                "this entry of a callback's state_dict cannot be saved. Keep only tensors, arrays, numbers, "
                "lists of numbers and None there."
            )
            raise OptionError("training.callbacks", name, problem)
    if types:
        tensors[TYPES] = torch.tensor(list(json.dumps(types).encode()), dtype=torch.uint8)
    return tensors


def from_tensors(saved: Mapping[str, Tensor], device: torch.device) -> dict[str, Any]:
    """Inverts `as_tensors`. The entries that were tensors are put on `device`."""
    types = json.loads(bytes(saved[TYPES].tolist())) if TYPES in saved else {}
    state: dict[str, Any] = {name: saved[name].to(device) for name in saved if name not in (TYPES, *types)}
    for name, kind in types.items():
        array = None if kind == "none" else saved[name].numpy().copy()
        state[name] = array.tolist() if array is not None and kind == "plain" else array
    return state
