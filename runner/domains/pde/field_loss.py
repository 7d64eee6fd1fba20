"""Applies a loss to fields: in the right units, without padding or missing cells, and weighted by area."""

import inspect
from typing import Any

import torch
from torch import Tensor

from runner.contracts import Batch, OptionError, sample_losses
from runner.domains.pde.losses import MSE, RelativeL2
from runner.domains.pde.source import Form


class FieldLoss:
    """Calls `loss` on one frame of a batch. With `channels_first`, a custom loss gets its fields that way."""

    def __init__(self, loss: Any, form: Form, channels_first: bool) -> None:
        self._loss, self._channels_first = loss, channels_first and not isinstance(loss, RelativeL2)
        is_relative = isinstance(loss, RelativeL2)
        if is_relative and loss.options.gradient_weight and not form.grid:
            raise OptionError(
                "loss.gradient_weight", loss.options.gradient_weight, "needs a grid, not a mesh."
            )
        self.standardises_channels = is_relative and loss.options.equal_channels and form.output_channels > 1
        self.needs_nonzero_target = is_relative and not self.standardises_channels
        self.takes = _further_arguments(loss)
        """The names of the loss's parameters after the prediction and the target."""

    def __call__(self, prediction: Tensor, given: Tensor, batch: Batch, frame: int) -> Tensor:
        """Returns the weighted sum of the samples' losses for one frame. `given` is the model's input."""
        fields = self._arguments(prediction, given, batch, frame)

        def losses_of(parts: dict[str, Tensor], rows: slice) -> Tensor:
            if self._channels_first:
                parts = {name: field.movedim(-1, 1) for name, field in parts.items()}
            if "time" in batch:
                parts["time"] = batch["time"][rows, frame]
            return self._call(**parts)

        if not batch["lengths"]:
            return losses_of(fields, slice(None)) @ batch["weights"]
        losses = []
        for row, length in enumerate(batch["lengths"]):  # The loss must not see the padding.
            rows = slice(row, row + 1)
            losses.append(losses_of({name: field[rows, :length] for name, field in fields.items()}, rows))
        return torch.cat(losses) @ batch["weights"]

    def _arguments(self, prediction: Tensor, given: Tensor, batch: Batch, frame: int) -> dict[str, Tensor]:
        """Returns the loss's arguments that are fields. Both sides are zero where a cell is missing."""
        fields = {"prediction": prediction, "target": batch["y"][:, frame]}
        if self.standardises_channels and not self._loss.options.zero_boundary:
            fields = {name: field - batch["mean"] for name, field in fields.items()}
        if self.standardises_channels or isinstance(self._loss, MSE):
            fields = {name: field / batch["scale"] for name, field in fields.items()}
        known = batch["known"][:, frame] if "known" in batch else None
        if known is not None:
            fields = {name: torch.where(known, field, 0) for name, field in fields.items()}
        is_weighted = known is not None or "areas" in batch or not isinstance(self._loss, RelativeL2 | MSE)
        if "cell_weights" in self.takes and is_weighted:
            weights = torch.ones_like(fields["target"]) * batch.get("areas", 1)
            fields["cell_weights"] = weights if known is None else weights * known
        if "input" in self.takes:
            fields["input"] = given.nan_to_num(0, torch.inf, -torch.inf)
        if "pos" in self.takes:
            fields["pos"] = batch["pos"]
        return fields

    def _call(self, prediction: Tensor, target: Tensor, **extras: Tensor) -> Tensor:
        if not extras:
            return sample_losses(self._loss, prediction, target, len(target))
        return sample_losses(
            lambda ours, rest: self._loss(ours, rest[0], **rest[1]), prediction, (target, extras), len(target)
        )


def _further_arguments(loss: Any) -> list[str]:
    """Returns the names of a loss's parameters after the first two, of which torch calls one `input`."""
    try:
        return list(inspect.signature(getattr(loss, "forward", loss)).parameters)[2:]
    except (TypeError, ValueError):  # Compiled code need not have a signature.
        return []
