"""What the writer and the reader of an optimizer's tree have in common: places, names and generators."""

import enum
import json
import random
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from functools import reduce
from types import MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Node = Any
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, deque, set, tuple, frozenset)}
ABSENT: Any = object()
"""Stands for a value that does not exist, since None is a value."""


class Place(NamedTuple):
    """Says where in an optimizer a value lies."""

    path: str = ""
    owner: str | None = None
    """The name of the parameter that the value belongs to."""
    group: int | None = None

    def at(self, part: object) -> "Place":
        """Returns the place of an attribute, key or index of this value."""
        return self._replace(path=f"{self.path}.{part}")

    @property
    def key(self) -> str:
        """The value's name, which does not depend on the other parameters that the optimizer has."""
        return f"{self.owner}/{self.path.removeprefix('.state.')}" if self.owner else self.path


def as_bytes(data: Any) -> Tensor:
    """Returns JSON data as a uint8 tensor."""
    return torch.frombuffer(
        bytearray(json.dumps(data, default=np.ndarray.tolist).encode()), dtype=torch.uint8
    )


def from_bytes(tensor: Tensor) -> Any:
    """Inverts `as_bytes`."""
    return json.loads(tensor.numpy().tobytes())


def slots_of(value: Any) -> list[str]:
    """Returns the names in the `__slots__` of an object's class and of its base classes."""
    classes = (each for each in type(value).__mro__ if "__slots__" in vars(each))
    members = (item for each in classes for item in vars(each).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def attributes_of(value: Any) -> dict[str, Any]:
    """Returns an object's attributes by name, whether they are in its `__dict__` or in slots."""
    slots = {name: getattr(value, name) for name in slots_of(value) if hasattr(value, name)}
    return getattr(value, "__dict__", {}) | slots


def name_of(value: Any) -> str | None:
    """Returns the name by which `find_named` finds a class, function, dtype or enum member, if any."""
    if isinstance(value, torch.dtype):
        return str(value).replace(".", ":")
    if isinstance(value, enum.Enum):
        name = f"{name_of(type(value))}.{value.name}"
    else:
        name = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '')}"
    return name if find_named(name) is value else None


def find_named(name: str | None) -> Any:
    """Looks a name up in the modules that are imported already. A checkpoint never makes us import one."""
    module, _, path = (name or "").partition(":")
    return reduce(lambda at, part: getattr(at, part, ABSENT), path.split("."), sys.modules.get(module))


def generator_state(generator: Any) -> Tensor:
    """Returns the state of one of the `GENERATORS`, as a uint8 tensor."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return as_bytes(generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return as_bytes(generator.get_state(legacy=False))
    return as_bytes(generator.bit_generator.state)


def set_generator_state(generator: Any, saved: Tensor) -> None:
    """Gives a generator a result of `generator_state`."""
    if isinstance(generator, torch.Generator):
        generator.set_state(saved)
    elif isinstance(generator, random.Random):
        version, state, gauss = from_bytes(saved)
        generator.setstate((version, tuple(state), gauss))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(from_bytes(saved))
    else:
        generator.bit_generator.state = from_bytes(saved)


class HeldParameters:
    """The tensors that one optimizer was built from, by name, and the names in each of its groups."""

    def __init__(self, groups: Sequence[Mapping[str, Any]]) -> None:
        """Takes the `groups` before an optimizer does, as that changes them."""
        self.tensors: dict[str, Tensor] = {name: p for group in groups for name, p in group["params"]}
        self.names = {id(tensor): name for name, tensor in self.tensors.items()}
        self.groups = {group["index"]: [name for name, _ in group["params"]] for group in groups}

    def within(self, group: int | None) -> list[str]:
        """Returns the names of the parameters of one group, or with None, of all."""
        return list(self.tensors) if group is None else self.groups[group]
