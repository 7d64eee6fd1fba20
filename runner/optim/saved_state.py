"""Puts an optimizer's state into named tensors for a checkpoint, and restores it in any layout."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.base.errors import InputError
from runner.base.fingerprint import fingerprint
from runner.optim.state_tree.merging import TreeConflict, merge_trees
from runner.optim.state_tree.nodes import HeldParameters, as_bytes, from_bytes
from runner.optim.state_tree.reader import StateReader
from runner.optim.state_tree.writer import StateWriter
from runner.store.tensors import read_part

MakeOptimizer = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]
"""Builds an optimizer from its parameter groups."""

_NUMBER_SUFFIX = "#"
"""In a checkpoint without trees, marks an entry of `state` that is a Python number and not a tensor."""
_TREES = "#trees/"
"""The prefix of the trees, and of their tensors that belong to no parameter."""


def is_built_in(optimizer_class: Any) -> bool:
    """Returns whether this is one of our optimizers, which keep all their state in `optimizer.state`."""
    return getattr(optimizer_class, "__module__", "").startswith("runner.optim.")


class HeldOptimizer:
    """Wraps one rank's optimizer, so that it can be saved and restored.

    Of a built-in optimizer, a checkpoint holds the entries of `state`, as `PARAMETER/exp_avg` and so on. Of
    any other, it also holds a tree of everything else (see `state_tree`). Ranks that update different
    tensors each have their own tree. `index` gives the part of a parameter that this rank updates.
    """

    def __init__(
        self,
        make: MakeOptimizer,
        groups: list[dict[str, Any]],
        index: Callable[[str], tuple[slice, ...]],
    ) -> None:
        self.parameters, self._index = HeldParameters(groups), index
        self.share = fingerprint([[name, str(index(name))] for name in self.parameters.tensors])[:16]
        """A digest that is equal on the ranks that update the same entries."""
        self.optimizer = make(groups)
        self._is_built_in = is_built_in(type(self.optimizer))
        self._constants = (
            None if self._is_built_in else StateWriter(self.optimizer, self.parameters).constants
        )

    def step(self) -> None:
        """Steps the optimizer. Raises an `InputError` if it changes a learning rate, which would be lost."""
        rates = [group["lr"] for group in self.optimizer.param_groups]
        self.optimizer.step()
        if rates != [group["lr"] for group in self.optimizer.param_groups]:
            raise InputError(
                "optimizer: it changes the 'lr' of its param_groups, which the schedule sets anew in each "
                "step. Keep its own factor in another entry, and multiply the two."
            )

    def written(self) -> StateWriter:
        """Returns the optimizer's tree and tensors. Raises an `InputError` if they cannot be saved."""
        return StateWriter(self.optimizer, self.parameters, self._constants)

    def state(
        self,
        gather: Callable[[str, Tensor], Tensor | None] = lambda name, tensor: tensor,
        saves_tree: bool = True,
    ) -> dict[str, Tensor]:
        """Returns the tensors to save. `gather` is `OptimizerShard.full_state`."""
        saved = {}
        if self._is_built_in:
            tensors: Mapping[str, tuple[str | None, Tensor]] = self._entries_of_state()
        else:
            written = self.written()
            tensors = written.tensors
            if saves_tree:
                saved[f"{_TREES}{self.share}"] = as_bytes(written.tree)
        for key, (owner, tensor) in sorted(tensors.items()):
            if owner is None and saves_tree:
                saved[f"{_TREES}{self.share}/{key}"] = tensor
            elif owner is not None and (full := gather(owner, tensor)) is not None:
                saved[key] = full
        return saved

    def state_bytes(self) -> int:
        """Returns the size of the optimizer's tensors."""
        tensors = self._entries_of_state() if self._is_built_in else self.written().tensors
        return sum(tensor.nbytes for _, tensor in tensors.values())

    def _entries_of_state(self) -> dict[str, tuple[str, Tensor]]:
        return {
            f"{name}/{entry}": (name, value)
            for name, tensor in self.parameters.tensors.items()
            for entry, value in self.optimizer.state.get(tensor, {}).items()
        }

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """Loads this rank's part. `saved` holds the results of `state` from all ranks."""
        if not (shares := saved_shares(saved)):
            return self._restore_entries_of_state(saved)
        if self.share in shares:
            shares = [self.share]

        def read(key: str, owner: str | None) -> Tensor:
            if owner is not None:
                return read_part(saved, key, self._index(owner)).clone()
            copies = [saved[name] for share in shares if (name := f"{_TREES}{share}/{key}") in saved]
            # Generators are saved as bytes. Any rank's will do, as random draws depend on the layout anyway.
            if copies[0].dtype != torch.uint8 and not all(torch.equal(copies[0], x) for x in copies[1:]):
                raise TreeConflict(key.lstrip("."))
            return copies[0].clone()

        try:
            tree = merge_trees([from_bytes(saved[f"{_TREES}{share}"]) for share in shares])
            StateReader(self.parameters, read).restore(tree, self.optimizer)
        except TreeConflict as conflict:
            raise tied_to_layout(f"its {conflict} differs between the ranks that saved it") from None

    def _restore_entries_of_state(self, saved: Mapping[str, Tensor]) -> None:
        indices = {name: index for index, name in enumerate(self.parameters.tensors)}
        states: dict[int, dict[str, Any]] = {}
        for key in saved:
            name, _, entry = key.rpartition("/")
            if name not in indices:
                continue
            parameter = self.parameters.tensors[name]
            value = read_part(saved, key, self._index(name))
            if value.shape == parameter.shape and value.ndim:
                # Fused optimizers need a parameter and its state to have the same memory layout.
                value = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            state = states.setdefault(indices[name], {})
            is_number = entry.endswith(_NUMBER_SUFFIX)
            state[entry.removesuffix(_NUMBER_SUFFIX)] = value.item() if is_number else value
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": states})


def saved_shares(saved: Mapping[str, Tensor]) -> Sequence[str]:
    """Returns the `share` of each tree in a checkpoint."""
    return sorted({key.split("/")[1] for key in saved if key.startswith(_TREES)})


def tied_to_layout(reason: str) -> InputError:
    """Returns the error for a state that cannot be divided among the ranks in another way."""
    return InputError(
        f"optimizer: {reason}, so its state cannot move to another layout. Resume with the same "
        "training.processes and training.zero_stage as before. In a new run, keep what belongs to a "
        "parameter in self.state[parameter]."
    )
