"""Saves and restores all that an optimizer holds: its `state`, its parameter groups and its attributes.

`StateWriter` turns the optimizer into a *tree* of JSON data, with its tensors beside it. What belongs to a
parameter is filed under that parameter's name, so the trees of several ranks can be merged, and divided anew.
`StateReader` writes a tree into a newly built optimizer. It changes objects in place, so that what the
constructor has linked stays linked, such as the `param_groups` of a wrapper and of its inner optimizer.

A node of a tree is None, a number, a string, or a list that starts with the name of its kind.
"""

import enum
import io
import json
import logging
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from types import MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from runner.base.errors import InputError
from runner.store.tensors import can_be_saved

Node = Any
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, deque, set, tuple, frozenset)}
_ABSENT: Any = object()


class TreeConflict(Exception):
    """Raised if the trees of several ranks hold different values for one thing."""


class _Place(NamedTuple):
    """Says where in an optimizer a value lies."""

    path: str = ""
    owner: str | None = None
    """The name of the parameter that the value belongs to."""
    group: int | None = None

    def at(self, part: object) -> "_Place":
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


def _is_constant(value: Any) -> bool:
    """Returns whether `value` is code or a resource. A new optimizer has its own, so it is not saved."""
    is_code = callable(value) and not isinstance(value, nn.Module)
    kinds = ModuleType | logging.Logger | io.IOBase | enum.Enum
    return is_code or isinstance(value, kinds) or not (hasattr(value, "__dict__") or _slots(value))


def _slots(value: Any) -> list[str]:
    classes = (each for each in type(value).__mro__ if "__slots__" in vars(each))
    members = (item for each in classes for item in vars(each).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _attributes(value: Any) -> dict[str, Any]:
    slots = {name: getattr(value, name) for name in _slots(value) if hasattr(value, name)}
    return getattr(value, "__dict__", {}) | slots


def _name_of(value: Any) -> str | None:
    """Returns the name by which `_named` finds a class, function, dtype or enum member, if there is one."""
    if isinstance(value, torch.dtype):
        return str(value).replace(".", ":")
    if isinstance(value, enum.Enum):
        name = f"{_name_of(type(value))}.{value.name}"
    else:
        name = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '')}"
    return name if _named(name) is value else None


def _named(name: str | None) -> Any:
    """Looks a name up in the modules that are imported already. A checkpoint never makes us import one."""
    module, _, path = (name or "").partition(":")
    return reduce(lambda at, part: getattr(at, part, _ABSENT), path.split("."), sys.modules.get(module))


def _generator_state(generator: Any) -> Tensor:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return as_bytes(generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return as_bytes(generator.get_state(legacy=False))
    return as_bytes(generator.bit_generator.state)


def _set_generator_state(generator: Any, saved: Tensor) -> None:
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
        self.tree = self._node(optimizer, _Place())

    def _node(self, value: Any, place: _Place) -> Node:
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
        is_data = isinstance(value, (Tensor, np.ndarray, dict, *_GENERATORS, *_SEQUENCES.values()))
        # torch files hooks under numbers that differ from one optimizer to the next.
        holds_hooks = isinstance(value, OrderedDict) and value and place.path.endswith("_hooks")
        if holds_hooks or (not is_data and place.path and _is_constant(value)):
            return self._constant(value, place)
        if not isinstance(value, tuple | frozenset):
            self._seen[id(value)] = place.key, value  # While the value lives, no other can take its id.
        if isinstance(value, (Tensor, np.ndarray, *_GENERATORS)):
            return self._array(value, place)
        if isinstance(value, dict):
            return self._dict(value, place)
        if is_data:
            return self._sequence(value, place)
        attributes = {name: self._node(item, place.at(name)) for name, item in _attributes(value).items()}
        return ["object", self._class_name(value, place), attributes]

    def _constant(self, value: Any, place: _Place) -> Node:
        if isinstance(value, bytes | complex):
            return ["bytes", value.hex()] if isinstance(value, bytes) else ["complex", value.real, value.imag]
        if not (name := _name_of(value)):
            self._rely_on_constructor(value, place)
        return ["constant", name]

    def _class_name(self, value: Any, place: _Place) -> str | None:
        if not (name := _name_of(type(value))):
            self._rely_on_constructor(value, place)
        return name

    def _rely_on_constructor(self, value: Any, place: _Place) -> None:
        self.constants.add(type(value))
        if self._allowed is not None and type(value) not in self._allowed:
            raise _unsaveable(place, f"a {type(value).__name__} that a step has made")

    def _array(self, value: Any, place: _Place) -> Node:
        if isinstance(value, _GENERATORS):
            self.has_generator = True
            key = f"{place.owner or ''}{place.path}"  # Its state is not sharded like the parameter.
            self.tensors[key] = None, _generator_state(value)
            kind = type(getattr(value, "bit_generator", value))
            on_host = not isinstance(value, torch.Generator) or value.device.type == "cpu"
            return ["generator", key, _name_of(kind), on_host]
        is_numpy = isinstance(value, np.ndarray)
        tensor = torch.from_numpy(value.copy()) if is_numpy and value.dtype.kind in "biufc" else value
        if not can_be_saved(tensor):
            raise _unsaveable(place, "no plain tensor")
        self.tensors[place.key] = place.owner, tensor.detach()
        return ["numpy" if is_numpy else "tensor", place.key, tensor.device.type == "cpu"]

    def _dict(self, value: dict[Any, Any], place: _Place) -> Node:
        items = []
        for key, item in value.items():
            label = self._label(key, place)
            is_parameter = isinstance(label, list) and label[0] == "parameter"
            inner = place._replace(owner=label[1]) if is_parameter and not place.owner else place.at(label)
            items.append([label, self._node(item, inner)])
        factory = _name_of(value.default_factory) if isinstance(value, defaultdict) else None
        return ["dict", "ordered" if isinstance(value, OrderedDict) else factory, items]

    def _label(self, key: Any, place: _Place) -> Node:
        """Returns the node of a dict's key, which may stand for a parameter by its id or by its name."""
        if type(key) is int and key in self._held.names:
            return ["parameter", self._held.names[key], "id"]
        if type(key) is str and key in self._held.tensors and not place.owner and place.group is None:
            return ["parameter", key, "name"]
        return self._node(key, place.at("key"))

    def _sequence(self, value: Any, place: _Place) -> Node:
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
            kind = next(name for name, each in _SEQUENCES.items() if isinstance(value, each))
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


def _unsaveable(place: _Place, what: str) -> InputError:
    return InputError(
        f"optimizer: its {place.path.lstrip('.')} is {what}, so it cannot be saved, and the run could not be "
        "resumed. Keep the optimizer's state in tensors, numbers, lists, dicts and objects that hold these."
    )


def merge_trees(trees: Sequence[Node], path: str = "") -> Node:
    """Joins the trees of optimizers that hold different parameters. Raises `TreeConflict` with the path."""
    first = trees[0]
    kinds = {tree[0] if isinstance(tree, list) else None for tree in trees}
    if kinds in ({"each"}, {"groups"}, {"object"}):
        names = dict.fromkeys(name for tree in trees for name in tree[-1])
        parts = {name: [tree[-1][name] for tree in trees if name in tree[-1]] for name in names}
        return [*first[:-1], {name: merge_trees(part, f"{path}.{name}") for name, part in parts.items()}]
    if kinds == {"dict"}:
        by_label = defaultdict(list)
        for label, item in (pair for tree in trees for pair in tree[-1]):
            by_label[json.dumps(label)].append(item)
        items = [[json.loads(key), merge_trees(part, f"{path}[{key}]")] for key, part in by_label.items()]
        return [*first[:-1], items]
    if kinds == {"parameters"}:
        return [*first[:-1], list(dict.fromkeys(name for tree in trees for name in tree[-1]))]
    if kinds == {"sequence"} and len({len(tree[-1]) for tree in trees}) == 1:
        columns = enumerate(zip(*(tree[-1] for tree in trees), strict=True))
        return [*first[:-1], [merge_trees(column, f"{path}[{index}]") for index, column in columns]]
    if len({json.dumps(tree) for tree in trees}) > 1:
        raise TreeConflict(path.lstrip("."))
    return first


class StateReader:
    """Writes a tree into an optimizer, and leaves out what belongs to parameters that it does not hold.

    `read` takes a tensor's key and the name of the parameter that the tensor belongs to, and returns it.
    """

    def __init__(self, held: HeldParameters, read: Callable[[str, str | None], Tensor]) -> None:
        self._held, self._read = held, read
        self._device = next(iter(held.tensors.values())).device
        self._made: dict[str, Any] = {}
        self._reused: set[int] = set()

    def restore(self, tree: Node, optimizer: Any) -> None:
        """Gives `optimizer` the content of `tree`."""
        with torch.no_grad():
            self._value(["object", _name_of(type(optimizer)), tree[-1]], optimizer, _Place())

    def _value(self, node: Node, old: Any, place: _Place) -> Any:
        """Returns the value of a node. If it can, it changes `old`, the new optimizer's value, into that."""
        if not isinstance(node, list):
            return node
        kind, *content = node
        if id(old) in self._reused and kind not in ("same", "constant"):
            old = _ABSENT  # Two names for one object have come apart since the constructor.
        return getattr(self, f"_read_{kind}")(*content, old=old, place=place)

    def _keep(self, value: Any, place: _Place) -> Any:
        self._made[place.key] = value
        self._reused.add(id(value))
        return value

    def _read_same(self, key: str, old: Any, place: _Place) -> Any:
        return self._made[key]

    def _read_parameter(self, name: str, form: str, old: Any, place: _Place) -> Any:
        tensor = self._held.tensors[name]
        return {"tensor": tensor, "id": id(tensor), "name": name}[form]

    def _read_scalar(self, dtype: str, content: str, old: Any, place: _Place) -> Any:
        return np.frombuffer(bytes.fromhex(content), dtype)[0]

    def _read_bytes(self, content: str, old: Any, place: _Place) -> bytes:
        return bytes.fromhex(content)

    def _read_complex(self, real: float, imaginary: float, old: Any, place: _Place) -> complex:
        return complex(real, imaginary)

    def _read_device(self, on_host: bool, old: Any, place: _Place) -> torch.device:
        return old if isinstance(old, torch.device) else torch.device("cpu") if on_host else self._device

    def _read_constant(self, name: str | None, old: Any, place: _Place) -> Any:
        value = _named(name) if name else old
        if value is _ABSENT and old is _ABSENT:
            raise _missing(place, name)
        return old if value is _ABSENT else value

    def _read_tensor(self, key: str, on_host: bool, old: Any, place: _Place) -> Tensor:
        saved = self._read(key, place.owner)
        is_alike = isinstance(old, Tensor) and (old.shape, old.dtype) == (saved.shape, saved.dtype)
        # An expanded tensor cannot be written to, and a view of a weight must not be.
        weights = self._held.tensors.get(place.owner or "")
        if is_alike and 0 not in old.stride() and (weights is None or old.data_ptr() != weights.data_ptr()):
            return self._keep(old.copy_(saved), place)
        if is_alike and weights is not None and torch.equal(old, saved.to(old.device)):
            return self._keep(old, place)
        if weights is not None and saved.ndim and saved.shape == weights.shape:
            # Fused optimizers need a parameter and its state to have the same memory layout.
            return self._keep(torch.empty_like(weights, dtype=saved.dtype).copy_(saved), place)
        # After a move from the CPU to an accelerator, only scalars can stay on the host.
        return self._keep(saved if on_host and not saved.ndim else saved.to(self._device), place)

    def _read_numpy(self, key: str, on_host: bool, old: Any, place: _Place) -> np.ndarray:
        return self._keep(self._read(key, place.owner).numpy(), place)

    def _read_generator(self, key: str, name: str | None, on_host: bool, old: Any, place: _Place) -> Any:
        if not isinstance(old, _GENERATORS):
            kind = _named(name)
            if not isinstance(kind, type) or not issubclass(kind, (*_GENERATORS, np.random.BitGenerator)):
                raise _missing(place, name)
            old = _named(name)() if on_host else torch.Generator(self._device)
            old = np.random.Generator(old) if isinstance(old, np.random.BitGenerator) else old
        _set_generator_state(old, self._read(key, None))
        return self._keep(old, place)

    def _read_dict(self, flavour: str | None, items: list[Node], old: Any, place: _Place) -> dict[Any, Any]:
        if not isinstance(old, dict):
            # A factory is called later, so a checkpoint may name only harmless ones.
            factory = _named(flavour) if _named(flavour) in (dict, list, set, int, float) else None
            old = OrderedDict() if flavour == "ordered" else defaultdict(factory) if factory else {}
        self._keep(old, place)
        values = {}
        for label, node in items:
            is_parameter = isinstance(label, list) and label[0] == "parameter"
            if is_parameter and label[1] not in self._held.tensors:
                continue
            key = self._value(label, _ABSENT, place.at("key"))
            inner = place._replace(owner=label[1]) if is_parameter and not place.owner else place.at(label)
            values[key] = self._value(node, old.get(key, _ABSENT), inner)
        old.clear()
        old.update(values)
        return old

    def _read_parameters(self, form: str, names: list[str], old: Any, place: _Place) -> list[Any]:
        held = self._held
        values = {n: held.tensors[n] if form == "tensor" else n for n in names if n in held.tensors}
        before = [held.names.get(id(item), str(item)) for item in old] if isinstance(old, list) else []
        # The constructor's order holds, since that of merged trees is the order of the ranks.
        order = before if sorted(before) == sorted(values) else list(values)
        return self._filled(old, [values[name] for name in order], place)

    def _read_each(self, nodes: dict[str, Node], old: Any, place: _Place) -> list[Any]:
        names = self._held.within(place.group)
        pairs = zip(names, _items(old, len(names)), strict=True)
        return self._filled(old, [self._value(nodes[n], x, place._replace(owner=n)) for n, x in pairs], place)

    def _read_groups(self, nodes: dict[str, Node], old: Any, place: _Place) -> list[Any]:
        pairs = zip(self._held.groups, _items(old, len(self._held.groups)), strict=True)
        values = [self._value(nodes[str(i)], x, place.at(i)._replace(group=i)) for i, x in pairs]
        return self._filled(old, values, place)

    def _filled(self, old: Any, values: list[Any], place: _Place) -> list[Any]:
        result = old if isinstance(old, list) else []
        result[:] = values
        return self._keep(result, place)

    def _read_sequence(self, kind: str, limit: int | None, nodes: list[Node], old: Any, place: _Place) -> Any:
        pairs = enumerate(zip(nodes, _items(old, len(nodes)), strict=True))
        values = [self._value(node, item, place.at(index)) for index, (node, item) in pairs]
        if kind == "list":
            return self._filled(old, values, place)
        if kind in _SEQUENCES:
            is_size = isinstance(old, torch.Size)
            make = torch.Size if is_size else _SEQUENCES[kind]
            return self._keep(deque(values, limit) if kind == "deque" else make(values), place)
        named_tuple = _named(kind) if kind else type(old)
        if not isinstance(named_tuple, type) or not issubclass(named_tuple, tuple):
            raise _missing(place, kind)
        return tuple.__new__(named_tuple, values)

    def _read_object(self, name: str | None, attributes: dict[str, Node], old: Any, place: _Place) -> Any:
        if old is _ABSENT or old is None or _name_of(type(old)) != name:
            if not isinstance(kind := _named(name), type):
                raise _missing(place, name)
            old = object.__new__(kind)  # None of the class's code runs.
        self._keep(old, place)
        before = _attributes(old)
        for key, node in attributes.items():
            object.__setattr__(old, key, self._value(node, before.get(key, _ABSENT), place.at(key)))
        return old


def _items(old: Any, length: int) -> list[Any]:
    """Returns the items of a sequence of this length, or else placeholders."""
    return list(old) if isinstance(old, list | tuple) and len(old) == length else [_ABSENT] * length


def _missing(place: _Place, name: str | None) -> InputError:
    return InputError(
        f"optimizer: its {place.path.lstrip('.')} ({name or 'made in a step'}) cannot be restored. Create it "
        "in the constructor, and define its class at the top level of a module that is imported by then."
    )
