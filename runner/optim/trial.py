"""Tries a custom optimizer on small stand-ins for the parameters, to test what the engine assumes of it."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.base.errors import InputError
from runner.optim.handover import hand_over, needs_reset
from runner.optim.saved_state import HeldOptimizer, MakeOptimizer, tied_to_layout

_STEPS = 12
_STOPS = (1, 7)
_LEARNING_RATE = 0.01
"""With the run's own, which may be tiny, a difference could drown in rounding."""
_MAX_LENGTH = 4
_MAX_TENSORS = 4
"""A group has stand-ins for this many of its parameters: the first and the last ones."""

Share = Mapping[str, tuple[slice, ...]]
"""The entries that one imagined rank updates: an index into each of its parameters, by name."""


class OptimizerTrial:
    """Runs an optimizer with fixed gradients: unbroken, stopped and resumed, and divided between two ranks.

    `groups` are the parameter groups of the whole model, of which only names, shapes and dtypes are used.
    `seed` seeds the global generators.
    """

    def __init__(
        self,
        make: MakeOptimizer,
        groups: Sequence[Mapping[str, Any]],
        device: torch.device,
        seed: Callable[[int], None],
    ) -> None:
        self._make, self._seed, self._device = make, seed, device
        half = _MAX_TENSORS // 2
        self._groups = {
            group["index"]: dict([*group["params"][:half], *group["params"][-half:]]) for group in groups
        }
        generator = torch.Generator().manual_seed(0)
        self._values = {
            name: torch.randn(1 + _STEPS, *(min(n, _MAX_LENGTH) for n in like.shape), generator=generator)
            .to(like.dtype)
            .to(device)
            for group in self._groups.values()
            for name, like in group.items()
        }
        """For each parameter, its initial value and then its gradient in each step."""
        self._whole: list[Share] = [dict.fromkeys(self._values, ())]
        self._draws_numbers = False
        self._tree: Any = None
        """The tree of the latest run's first optimizer."""
        self._expected: dict[str, Tensor] | None = None
        try:
            self._expected = self._run({0: self._whole})
            self._expected_tree = self._tree
            self._draws_numbers |= not _are_close(self._run({0: self._whole}, seed=1), self._expected)
        except InputError:
            raise
        except Exception:  # It may need the real shapes. If it is broken, the first update shows the error.
            self._expected = None

    def check_resuming(self) -> None:
        """Raises an `InputError` unless a stopped and resumed optimizer gives the unbroken one's weights."""
        if self._expected and not self._agrees(dict.fromkeys((0, *_STOPS), self._whole)):
            raise InputError(
                "optimizer: in a trial, it gave other weights after it was saved and restored, so the run "
                "could not be resumed. Keep its state in self.state or in attributes of the instance, not in "
                "its class, a global or a closure, and seed any generator of its own."
            )

    def check_sharding(self, within_tensors: bool) -> None:
        """Raises an `InputError` unless two optimizers, each with half the weights, do what one does."""
        if not self._expected or self._draws_numbers or self._agrees({0: self._halves(within_tensors)}):
            return
        if within_tensors:
            raise InputError(
                "optimizer: its class says elementwise = True, but in a trial it gave other weights on parts "
                "of the tensors than on whole ones. Remove that attribute."
            )
        raise InputError(
            "optimizer: in a trial, the update of one parameter depended on the others, as it does with a "
            "norm over all gradients. In this layout, no rank's optimizer has all parameters. Use "
            "training.zero_stage=0, without tensor, pipeline or expert parallelism."
        )

    def check_moving(self, within_tensors: bool) -> None:
        """Raises an `InputError` unless the state survives a change in how the parameters are divided."""
        layouts = dict(
            zip((0, *_STOPS), [self._whole, self._halves(within_tensors), self._whole], strict=True)
        )
        if self._expected and not self._agrees(layouts, by_tree=self._draws_numbers):
            raise tied_to_layout("in a trial, it gave other weights after a change of layout")

    def check_handing_over(self, make_old: MakeOptimizer) -> None:
        """Raises an `InputError` unless it can go on from the state of one with other arguments."""
        try:
            if self._expected:
                self._run(dict.fromkeys((0, _STOPS[-1]), self._whole), make_old=make_old)
        except InputError:
            raise
        except Exception as error:
            raise needs_reset(f"with the new arguments, a trial step failed ({error!r})") from error

    def _halves(self, within_tensors: bool) -> list[Share]:
        if within_tensors:
            rows = [name for name, values in self._values.items() if values.ndim > 1 and values.shape[1] > 1]
            first = {name: (slice(1),) if name in rows else () for name in self._values}
            return [first, dict.fromkeys(rows, (slice(1, None),))]
        names = list(self._values)
        return [dict.fromkeys(names[:1], ()), dict.fromkeys(names[1:], ())]

    def _agrees(self, layouts: Mapping[int, list[Share]], by_tree: bool = False) -> bool:
        """Compares a run with the unbroken one: by its weights, or by its state apart from the tensors."""
        assert self._expected is not None
        try:
            weights = self._run(layouts)
        except InputError:
            raise
        except Exception:
            return False
        return self._tree == self._expected_tree if by_tree else _are_close(weights, self._expected)

    def _run(
        self, layouts: Mapping[int, list[Share]], seed: int = 0, make_old: MakeOptimizer | None = None
    ) -> dict[str, Tensor]:
        """Returns the last weights. At each step in `layouts`, new optimizers take over from the old ones.

        `make_old` builds the first optimizers, if they have other arguments.
        """
        weights = {name: values[0].clone() for name, values in self._values.items()}
        ranks: list[tuple[HeldOptimizer, Share, dict[str, Tensor]]] = []
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            for step in range(_STEPS):
                if step in layouts:
                    saved = self._saved(ranks)
                    self._seed(2 * step + seed)
                    ranks = [self._start(share, weights, saved, make_old) for share in layouts[step] if share]
                for held, share, tensors in ranks:
                    for name, tensor in tensors.items():
                        tensor.grad = self._values[name][1 + step][share[name]].clone()
                    for group in held.optimizer.param_groups:
                        group["lr"] = _LEARNING_RATE
                    self._seed(2 * step + seed)
                    held.step()
                    for name, tensor in tensors.items():
                        weights[name][share[name]] = tensor
        written = ranks[0][0].written()
        self._draws_numbers |= written.has_generator
        self._tree = written.tree
        return weights

    def _start(
        self,
        share: Share,
        weights: Mapping[str, Tensor],
        saved: Mapping[str, Tensor],
        make_old: MakeOptimizer | None,
    ) -> tuple[HeldOptimizer, Share, dict[str, Tensor]]:
        tensors = {name: weights[name][index].clone().requires_grad_() for name, index in share.items()}

        def built(make: MakeOptimizer) -> HeldOptimizer:
            groups = [
                {"params": [(name, tensors[name]) for name in group if name in tensors], "index": index}
                for index, group in self._groups.items()
            ]
            return HeldOptimizer(make, [group for group in groups if group["params"]], share.__getitem__)

        held = built(self._make if saved else make_old or self._make)
        if saved and make_old:
            hand_over(built(make_old), saved, held)
        elif saved:
            held.restore(saved)
        return held, share, tensors

    @staticmethod
    def _saved(ranks: Sequence[tuple[HeldOptimizer, Share, Any]]) -> dict[str, Tensor]:
        """Returns a checkpoint of the imagined ranks, with the parts of each tensor joined."""
        saved: dict[str, Tensor] = {}
        for held, _, _ in ranks:
            for key, tensor in held.state().items():
                tensor = tensor.to("cpu", copy=True)
                saved[key] = torch.cat([saved[key], tensor]) if key in saved and tensor.ndim else tensor
        return saved


def _are_close(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    """Compares weights to rounding, which may depend on how a tensor is divided."""
    return all(
        torch.allclose(x, second[name], rtol=0, atol=64 * torch.finfo(x.dtype).eps, equal_nan=True)
        for name, x in first.items()
    )
