"""Finds out how a user's loss function relates to the losses of single samples, by trying it."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only, tree_map_with_path

from runner.base.errors import InputError
from runner.contracts.losses import LossCall, LossForm, batch_losses, ignored_class
from runner.data.samples import count_labels, has_class_labels
from runner.parallel.devices import seed_generators
from runner.parallel.host_generators import restoring_host_generators, seed_host_generators

log = logging.getLogger(__name__)

_MIN_ROWS = 16
_MAX_ROWS = 1024
_MAX_VALUES = 1 << 20
"""The most numbers that the predictions of a made-up batch may hold."""
_MARKS_OF_NO_LABEL = (-100, -1, 255)

Fit = tuple[set[LossForm], bool]
"""The forms that explain a loss on some samples, and whether the loss has any gradient there."""


def shared_arguments(call: LossCall, smaller: LossCall) -> list[str]:
    """Returns the paths of the tensors whose first axis is not the samples, from calls on two batch sizes."""
    others = dict(tree_flatten_with_path((smaller.prediction, smaller.target))[0])
    return [
        keystr(path)
        for path, leaf in tree_flatten_with_path((call.prediction, call.target))[0]
        if isinstance(leaf, Tensor) and leaf.shape == getattr(others.get(path), "shape", None)
    ]


def loss_form(call: LossCall, shared: Sequence[str], batch_size: int) -> LossForm:
    """Compares the values and the gradients of a loss on the samples together with those apart.

    A few real samples may hide a coupling: class weights cancel if all are of one class, a triplet loss needs
    repeated labels, and a mask needs missing ones. So the loss is also tried on other pairings of the rows,
    on other labels, and on `batch_size` rows. Raises an `InputError` for a loss that changes as it is called.
    """
    # Warnings would be about batches that the run never has.
    with warnings.catch_warnings(action="ignore"), restoring_host_generators():
        before = _snapshot(call)
        try:
            form = _loss_form(_Trial(call, shared), bool(shared), batch_size)
        except InputError:
            return "each"  # `sample_losses` will explain what is wrong.
        except Exception as error:
            log.debug("The loss fails on a few samples: %r", error)
            return "batch"
        if not all(map(_agree, before, _snapshot(call))):
            raise InputError(
                "loss: it changes as it is called, and a resumed run would lose that state. Keep the state "
                "in buffers of the model, or write a Task, whose loss_weights knows the step."
            )
    return form


def _snapshot(call: LossCall) -> list[Tensor]:
    """Returns the loss's buffers and its value, or nothing if it fails."""
    buffers = [each.double() + 0 for each in call.loss.buffers()] if isinstance(call.loss, nn.Module) else []
    seed_host_generators(0)
    for leaf in tree_leaves(call.prediction):
        if isinstance(leaf, Tensor):
            seed_generators(leaf.device, 0)
    with suppress(Exception):
        return [*buffers, call.loss(*copy.deepcopy((call.prediction, call.target)))]
    return []


def _loss_form(trial: "_Trial", has_shared_arguments: bool, batch_size: int) -> LossForm:
    if not trial.has_rows:
        return "batch" if trial.compares_other_rows() else "each"
    forms, has_gradient = trial.fitting_forms()
    for variant in trial.variants(batch_size) if forms else ():
        with suppress(Exception):  # A loss need not accept made-up labels.
            fitting, varies = variant()
            forms, has_gradient = forms & fitting, has_gradient or varies
    if not has_gradient or not forms:
        return "each" if trial.only_broadcasts() else "batch"
    order: list[LossForm] = ["each", "mean", "sum", "label_mean"]
    return "batch" if has_shared_arguments else min(forms, key=order.index)


class _Trial:
    """A loss with arguments to try it on."""

    def __init__(self, call: LossCall, shared: Sequence[str]) -> None:
        self._call, self._shared = call, shared

    @property
    def has_rows(self) -> bool:
        """Whether there are several samples, and the output and the target each have a row for every one."""
        call = self._call
        leaves = tree_flatten_with_path((call.prediction, call.target))[0]
        sides = {path[0] for path, leaf in leaves if self._is_of_samples(path, leaf)}
        return call.rows > 1 and len(sides) == 2

    def compares_other_rows(self) -> bool:
        """Tells whether the loss gives one number for rows that are not samples, such as pairs of views."""
        loss, prediction, target, _ = self._call
        has_axis = any(isinstance(leaf, Tensor) and leaf.ndim for leaf in tree_leaves(prediction))
        return has_axis and not loss(prediction, target).ndim

    def _is_of_samples(self, path: Any, leaf: Any) -> bool:
        is_long_enough = isinstance(leaf, Tensor) and leaf.shape[:1] == (self._call.rows,)
        return is_long_enough and keystr(path) not in self._shared

    def _rows(self, outputs: Sequence[int], targets: Sequence[int]) -> "_Trial":
        """Returns a trial on these rows of the prediction and of the target."""

        def take(path: Any, leaf: Any) -> Any:
            return (
                leaf[list(targets if path[0].idx else outputs)] if self._is_of_samples(path, leaf) else leaf
            )

        prediction, target = tree_map_with_path(take, (self._call.prediction, self._call.target))
        return _Trial(LossCall(self._call.loss, prediction, target, len(outputs)), self._shared)

    def _with_target(self, target: Tensor) -> "_Trial":
        return _Trial(self._call._replace(target=target), self._shared)

    def _losses_and_gradients(self) -> tuple[Tensor, Tensor]:
        """Returns the (samples,) losses, and the (samples, values) gradient of their mean."""
        leaves = tree_flatten_with_path((self._call.prediction,))[0]
        variables = [x for path, x in leaves if self._is_of_samples(path, x) and x.is_floating_point()]
        copies = {id(x): x.detach().clone().requires_grad_() for x in variables}
        prediction = tree_map_only(Tensor, lambda x: copies.get(id(x), x), self._call.prediction)
        with torch.enable_grad():
            losses = batch_losses(self._call._replace(prediction=prediction))
            if not losses.requires_grad:
                return losses, losses.new_zeros(len(losses), 0)
            found = torch.autograd.grad(losses.mean(), list(copies.values()), materialize_grads=True)
        return losses.detach(), torch.cat([gradient.reshape(len(losses), -1) for gradient in found], 1)

    def fitting_forms(self, period: int | None = None) -> Fit:
        """Returns the forms that explain the loss on these samples, and whether it has any gradient there.

        `period` says after how many rows they repeat, which saves calls.
        """
        call = self._call
        is_scalar = not call.loss(call.prediction, call.target).ndim
        losses, gradients = self._losses_and_gradients()
        has_gradient = bool(gradients.nan_to_num().any())
        if not losses.isfinite().any():
            raise FloatingPointError("The loss is not finite.")
        period = period or call.rows
        try:
            apart = [self._rows([row], [row])._losses_and_gradients() for row in range(period)]
            apart = [apart[row % period] for row in range(call.rows)]
            each, each_gradient = (torch.cat(side) for side in zip(*apart, strict=True))
        except Exception as error:  # Many losses that compare samples cannot take a single one.
            log.debug("The loss fails on one sample: %r", error)
            return set(), has_gradient
        ones = torch.ones_like(each)
        if not is_scalar:
            fits = _agree(losses, each) and _agree(gradients, each_gradient / call.rows)
            return {"each"} if fits else set(), has_gradient
        shares: dict[LossForm, Tensor] = {"mean": ones / call.rows, "sum": ones}
        if has_class_labels(call.target):
            labels = count_labels(call.target, ignored_class(call.loss)).to(each.dtype)
            shares["label_mean"] = labels / labels.sum()
        return {
            form
            for form, share in shares.items()
            if _agree(losses[0], (each * share).where(share > 0, 0).sum())
            and _agree(gradients, (each_gradient * share[:, None]).where(share[:, None] > 0, 0))
        }, has_gradient

    def variants(self, batch_size: int) -> Iterator[Callable[[], Fit]]:
        """Yields `fitting_forms` for the same rows in other pairs, in a full batch, and with other labels."""
        rows, prediction, target = self._call.rows, self._call.prediction, self._call.target
        size = sum(leaf.numel() for leaf in tree_leaves(prediction) if isinstance(leaf, Tensor)) // rows

        def repeated(wanted: int, shift: int = 1) -> _Trial:
            numbers = range(max(min(wanted, _MAX_VALUES // max(size, 1)), 2))
            return self._rows(
                [n % rows for n in numbers], [(n + shift * (n // rows + 1)) % rows for n in numbers]
            )

        mixed = repeated(_MIN_ROWS)
        yield mixed.fitting_forms
        if batch_size > _MIN_ROWS and size * batch_size <= _MAX_VALUES:
            yield partial(repeated(batch_size, shift=0).fitting_forms, rows)
        if not isinstance(target, Tensor):
            return
        if has_class_labels(target):
            # The classes lie along the second axis or the last, and a label beyond them would crash CUDA.
            has_classes = isinstance(prediction, Tensor) and prediction.ndim > 1
            num_classes = min(prediction.shape[1], prediction.shape[-1]) if has_classes else 2
            for classes in sorted({2, max(num_classes, 2)}):
                trial = repeated(min(max(classes, _MIN_ROWS), _MAX_ROWS))
                real = trial._call.target
                row = torch.arange(len(real), device=real.device).reshape(-1, *[1] * (real.ndim - 1))
                labels = (row % classes).where(real != ignored_class(self._call.loss), real)
                yield trial._with_target(labels).fitting_forms
            for mark in dict.fromkeys((ignored_class(self._call.loss), *_MARKS_OF_NO_LABEL)):
                yield partial(self._with_missing_labels, mark)
        elif target.is_floating_point():
            yield partial(self._with_missing_labels, torch.nan)
        if not has_class_labels(target) and ((target == 0) | (target == 1)).all():
            flipped = mixed._call.target.clone()
            flipped[::3] = flipped[::3] == 0
            yield mixed._with_target(flipped).fitting_forms

    def _with_missing_labels(self, mark: float) -> Fit:
        """Returns the `fitting_forms` with `mark` in place of half the first sample's labels.

        It runs on the CPU, where a loss that does not know the mark raises an ordinary error.
        """
        loss, *arguments, count = self._call
        prediction, target = tree_map_only(Tensor, lambda x: x.to("cpu", copy=True).contiguous(), arguments)
        target.view(len(target), -1)[0, ::2] = mark
        loss = copy.deepcopy(loss).cpu() if isinstance(loss, nn.Module) else loss
        call = LossCall(loss, prediction, target, count)
        if not batch_losses(call).isfinite().all():
            raise FloatingPointError("The loss does not know this mark.")
        return _Trial(call, self._shared).fitting_forms()

    def only_broadcasts(self) -> bool:
        """Tells whether the samples meet only because an output (B, 1) is broadcast against a target (B,).

        That is a common slip and no coupling. Calling the loss for each sample gives what was meant.
        """
        _, prediction, target, _ = self._call
        if not (isinstance(prediction, Tensor) and isinstance(target, Tensor)):
            return False
        if prediction.shape == target.shape or prediction.squeeze().shape != target.squeeze().shape:
            return False
        with suppress(Exception):
            return bool(self._with_target(target.reshape(prediction.shape)).fitting_forms()[0])
        return False


def _agree(first: Tensor, second: Tensor) -> bool:
    """Tells whether two tensors are equal up to rounding, measured by their largest finite entry."""
    if not first.numel():
        return True
    tolerance = 1e-9 if first.dtype == torch.float64 else 1e-4
    scale = float(first.abs().nan_to_num(posinf=0).max())
    return torch.allclose(first, second.to(first.dtype), rtol=0, atol=tolerance * scale, equal_nan=True)
