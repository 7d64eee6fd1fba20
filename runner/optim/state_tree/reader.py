"""Writes a saved tree into a newly built optimizer.

It changes objects in place, so that what the constructor has linked stays linked, such as the `param_groups`
of a wrapper and of its inner optimizer.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.base.errors import InputError
from runner.optim.state_tree.nodes import (
    ABSENT,
    GENERATORS,
    SEQUENCES,
    HeldParameters,
    Node,
    Place,
    attributes_of,
    find_named,
    name_of,
    set_generator_state,
)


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
            self._value(["object", name_of(type(optimizer)), tree[-1]], optimizer, Place())

    def _value(self, node: Node, old: Any, place: Place) -> Any:
        """Returns the value of a node. If it can, it changes `old`, the new optimizer's value, into that."""
        if not isinstance(node, list):
            return node
        kind, *content = node
        if id(old) in self._reused and kind not in ("same", "constant"):
            old = ABSENT  # Two names for one object have come apart since the constructor.
        return getattr(self, f"_read_{kind}")(*content, old=old, place=place)

    def _keep(self, value: Any, place: Place) -> Any:
        self._made[place.key] = value
        self._reused.add(id(value))
        return value

    def _read_same(self, key: str, old: Any, place: Place) -> Any:
        return self._made[key]

    def _read_parameter(self, name: str, form: str, old: Any, place: Place) -> Any:
        tensor = self._held.tensors[name]
        return {"tensor": tensor, "id": id(tensor), "name": name}[form]

    def _read_scalar(self, dtype: str, content: str, old: Any, place: Place) -> Any:
        return np.frombuffer(bytes.fromhex(content), dtype)[0]

    def _read_bytes(self, content: str, old: Any, place: Place) -> bytes:
        return bytes.fromhex(content)

    def _read_complex(self, real: float, imaginary: float, old: Any, place: Place) -> complex:
        return complex(real, imaginary)

    def _read_device(self, on_host: bool, old: Any, place: Place) -> torch.device:
        return old if isinstance(old, torch.device) else torch.device("cpu") if on_host else self._device

    def _read_constant(self, name: str | None, old: Any, place: Place) -> Any:
        value = find_named(name) if name else old
        if value is ABSENT and old is ABSENT:
            raise _missing(place, name)
        return old if value is ABSENT else value

    def _read_tensor(self, key: str, on_host: bool, old: Any, place: Place) -> Tensor:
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

    def _read_numpy(self, key: str, on_host: bool, old: Any, place: Place) -> np.ndarray:
        return self._keep(self._read(key, place.owner).numpy(), place)

    def _read_generator(self, key: str, name: str | None, on_host: bool, old: Any, place: Place) -> Any:
        if not isinstance(old, GENERATORS):
            kind = find_named(name)
            if not isinstance(kind, type) or not issubclass(kind, (*GENERATORS, np.random.BitGenerator)):
                raise _missing(place, name)
            old = find_named(name)() if on_host else torch.Generator(self._device)
            old = np.random.Generator(old) if isinstance(old, np.random.BitGenerator) else old
        set_generator_state(old, self._read(key, None))
        return self._keep(old, place)

    def _read_dict(self, flavour: str | None, items: list[Node], old: Any, place: Place) -> dict[Any, Any]:
        if not isinstance(old, dict):
            # A factory is called later, so a checkpoint may name only harmless ones.
            factory = find_named(flavour) if find_named(flavour) in (dict, list, set, int, float) else None
            old = OrderedDict() if flavour == "ordered" else defaultdict(factory) if factory else {}
        self._keep(old, place)
        values = {}
        for label, node in items:
            is_parameter = isinstance(label, list) and label[0] == "parameter"
            if is_parameter and label[1] not in self._held.tensors:
                continue
            key = self._value(label, ABSENT, place.at("key"))
            inner = place._replace(owner=label[1]) if is_parameter and not place.owner else place.at(label)
            values[key] = self._value(node, old.get(key, ABSENT), inner)
        old.clear()
        old.update(values)
        return old

    def _read_parameters(self, form: str, names: list[str], old: Any, place: Place) -> list[Any]:
        held = self._held
        values = {n: held.tensors[n] if form == "tensor" else n for n in names if n in held.tensors}
        before = [held.names.get(id(item), str(item)) for item in old] if isinstance(old, list) else []
        # The constructor's order holds, since that of merged trees is the order of the ranks.
        order = before if sorted(before) == sorted(values) else list(values)
        return self._filled(old, [values[name] for name in order], place)

    def _read_each(self, nodes: dict[str, Node], old: Any, place: Place) -> list[Any]:
        names = self._held.within(place.group)
        pairs = zip(names, _items(old, len(names)), strict=True)
        return self._filled(old, [self._value(nodes[n], x, place._replace(owner=n)) for n, x in pairs], place)

    def _read_groups(self, nodes: dict[str, Node], old: Any, place: Place) -> list[Any]:
        pairs = zip(self._held.groups, _items(old, len(self._held.groups)), strict=True)
        values = [self._value(nodes[str(i)], x, place.at(i)._replace(group=i)) for i, x in pairs]
        return self._filled(old, values, place)

    def _filled(self, old: Any, values: list[Any], place: Place) -> list[Any]:
        result = old if isinstance(old, list) else []
        result[:] = values
        return self._keep(result, place)

    def _read_sequence(self, kind: str, limit: int | None, nodes: list[Node], old: Any, place: Place) -> Any:
        pairs = enumerate(zip(nodes, _items(old, len(nodes)), strict=True))
        values = [self._value(node, item, place.at(index)) for index, (node, item) in pairs]
        if kind == "list":
            return self._filled(old, values, place)
        if kind in SEQUENCES:
            is_size = isinstance(old, torch.Size)
            make = torch.Size if is_size else SEQUENCES[kind]
            return self._keep(deque(values, limit) if kind == "deque" else make(values), place)
        named_tuple = find_named(kind) if kind else type(old)
        if not isinstance(named_tuple, type) or not issubclass(named_tuple, tuple):
            raise _missing(place, kind)
        return tuple.__new__(named_tuple, values)

    def _read_object(self, name: str | None, attributes: dict[str, Node], old: Any, place: Place) -> Any:
        if old is ABSENT or old is None or name_of(type(old)) != name:
            if not isinstance(kind := find_named(name), type):
                raise _missing(place, name)
            old = object.__new__(kind)  # None of the class's code runs.
        self._keep(old, place)
        before = attributes_of(old)
        for key, node in attributes.items():
            object.__setattr__(old, key, self._value(node, before.get(key, ABSENT), place.at(key)))
        return old


def _items(old: Any, length: int) -> list[Any]:
    """Returns the items of a sequence of this length, or else placeholders."""
    return list(old) if isinstance(old, list | tuple) and len(old) == length else [ABSENT] * length


def _missing(place: Place, name: str | None) -> InputError:
    return InputError(
        f"optimizer: its {place.path.lstrip('.')} ({name or 'made in a step'}) cannot be restored. Create it "
        "in the constructor, and define its class at the top level of a module that is imported by then."
    )
