"""Turns an optimizer into a tree of JSON data, and collects its tensors."""

import enum
import io
import logging
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.base.errors import InputError
from runner.optim.state_tree.nodes import (
    GENERATORS,
    SEQUENCES,
    HeldParameters,
    Node,
    Place,
    attributes_of,
    generator_state,
    name_of,
    slots_of,
)
from runner.store.tensors import can_be_saved


class StateWriter:
    """Makes the `tree` of an optimizer, and collects its tensors.

    It raises an `InputError` for what cannot be saved. `constants` are those of a writer of the newly built
    optimizer: only these can be relied on to exist again.
    """

    def __init__(self, optimizer: Any, held: HeldParameters, constants: set[type] | None = None) -> None:
        self._held, self._allowed = held, constants
        self._seen: dict[int, tuple[str, Any]] = {}
        self.constants: set[type] = set()
        self.tensors: dict[str, tuple[str | None, Tensor]] = {}
        """Each tensor by its key, with the name of the parameter that it belongs to."""
        self.has_generator = False
        self.tree = self._node(optimizer, Place())

    def _node(self, value: Any, place: Place) -> Node:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self._held.names:
            return ["parameter", self._held.names[id(value)], "tensor"]
        if isinstance(value, np.generic):
            return ["scalar", value.dtype.str, value.tobytes().hex()]
        if isinstance(value, torch.device):
            return ["device", value.type == "cpu"]
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            raise _unsaveable(place, "an iterator")
        if id(value) in self._seen:
            return ["same", self._seen[id(value)][0]]
        is_data = isinstance(value, (Tensor, np.ndarray, dict, *GENERATORS, *SEQUENCES.values()))
        # torch files hooks under numbers that differ from one optimizer to the next.
        holds_hooks = isinstance(value, OrderedDict) and value and place.path.endswith("_hooks")
        if holds_hooks or (not is_data and place.path and _is_constant(value)):
            return self._constant(value, place)
        if not isinstance(value, tuple | frozenset):
            self._seen[id(value)] = place.key, value  # While the value lives, no other can take its id.
        if isinstance(value, (Tensor, np.ndarray, *GENERATORS)):
            return self._array(value, place)
        if isinstance(value, dict):
            return self._dict(value, place)
        if is_data:
            return self._sequence(value, place)
        attributes = {name: self._node(item, place.at(name)) for name, item in attributes_of(value).items()}
        return ["object", self._class_name(value, place), attributes]

    def _constant(self, value: Any, place: Place) -> Node:
        if isinstance(value, bytes | complex):
            return ["bytes", value.hex()] if isinstance(value, bytes) else ["complex", value.real, value.imag]
        if not (name := name_of(value)):
            self._rely_on_constructor(value, place)
        return ["constant", name]

    def _class_name(self, value: Any, place: Place) -> str | None:
        if not (name := name_of(type(value))):
            self._rely_on_constructor(value, place)
        return name

    def _rely_on_constructor(self, value: Any, place: Place) -> None:
        self.constants.add(type(value))
        if self._allowed is not None and type(value) not in self._allowed:
            raise _unsaveable(place, f"a {type(value).__name__} that a step has made")

    def _array(self, value: Any, place: Place) -> Node:
        if isinstance(value, GENERATORS):
            self.has_generator = True
            key = f"{place.owner or ''}{place.path}"  # Its state is not sharded like the parameter.
            self.tensors[key] = None, generator_state(value)
            kind = type(getattr(value, "bit_generator", value))
            on_host = not isinstance(value, torch.Generator) or value.device.type == "cpu"
            return ["generator", key, name_of(kind), on_host]
        is_numpy = isinstance(value, np.ndarray)
        tensor = torch.from_numpy(value.copy()) if is_numpy and value.dtype.kind in "biufc" else value
        if not can_be_saved(tensor):
            raise _unsaveable(place, "not a dense tensor of a usual dtype")
        self.tensors[place.key] = place.owner, tensor.detach()
        return ["numpy" if is_numpy else "tensor", place.key, tensor.device.type == "cpu"]

    def _dict(self, value: dict[Any, Any], place: Place) -> Node:
        items = []
        for key, item in value.items():
            label = self._label(key, place)
            is_parameter = isinstance(label, list) and label[0] == "parameter"
            inner = place._replace(owner=label[1]) if is_parameter and not place.owner else place.at(label)
            items.append([label, self._node(item, inner)])
        factory = name_of(value.default_factory) if isinstance(value, defaultdict) else None
        return ["dict", "ordered" if isinstance(value, OrderedDict) else factory, items]

    def _label(self, key: Any, place: Place) -> Node:
        """Returns the node of a dict's key, which may stand for a parameter by its id or by its name."""
        if type(key) is int and key in self._held.names:
            return ["parameter", self._held.names[key], "id"]
        if type(key) is str and key in self._held.tensors and not place.owner and place.group is None:
            return ["parameter", key, "name"]
        return self._node(key, place.at("key"))

    def _sequence(self, value: Any, place: Place) -> Node:
        held = self._held
        if isinstance(value, list) and value and not place.owner:
            if all(id(item) in held.names for item in value):
                return ["parameters", "tensor", [held.names[id(item)] for item in value]]
            if all(isinstance(item, str) and item in held.tensors for item in value):
                return ["parameters", "name", list(value)]
            if self._has_one_for_each(value, place.group):
                pairs = zip(held.within(place.group), value, strict=True)
                return ["each", {name: self._node(item, place._replace(owner=name)) for name, item in pairs}]
            if place.group is None and self._has_one_for_each_group(value):
                places = {index: place.at(index)._replace(group=index) for index in held.groups}
                nodes = map(self._node, value, places.values())
                return ["groups", dict(zip(map(str, places), nodes, strict=True))]
        if hasattr(value, "_fields"):
            kind = self._class_name(value, place)
        else:
            kind = next(name for name, each in SEQUENCES.items() if isinstance(value, each))
        items = [self._node(item, place.at(index)) for index, item in enumerate(value)]
        return ["sequence", kind, getattr(value, "maxlen", None), items]

    def _has_one_for_each(self, value: Any, group: int | None) -> bool:
        """Returns whether `value` is a list with a tensor of the same shape for each parameter."""
        shapes = [self._held.tensors[name].shape for name in self._held.within(group)]
        if not isinstance(value, list):
            return False
        return [item.shape if isinstance(item, Tensor) else None for item in value] == shapes

    def _has_one_for_each_group(self, value: list[Any]) -> bool:
        return len(value) == len(self._held.groups) and all(
            (isinstance(item, dict) and item.get("index") == index) or self._has_one_for_each(item, index)
            for index, item in zip(self._held.groups, value, strict=True)
        )


def _unsaveable(place: Place, what: str) -> InputError:
    return InputError(
        f"optimizer: its {place.path.lstrip('.')} is {what}, so it cannot be saved, and the run could not be "
        "resumed. Keep the optimizer's state in tensors, numbers, lists, dicts and objects that hold these."
    )


def _is_constant(value: Any) -> bool:
    """Returns whether `value` is code or a resource. A new optimizer has its own, so it is not saved."""
    is_code = callable(value) and not isinstance(value, nn.Module)
    kinds = ModuleType | logging.Logger | io.IOBase | enum.Enum
    return is_code or isinstance(value, kinds) or not (hasattr(value, "__dict__") or slots_of(value))
