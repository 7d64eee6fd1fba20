"""Normalises the fields of one source.

The statistics are buffers that are named by field, so that saved ones still load if variables are added.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.contracts import InputError
from runner.domains.weather.clock import ClimatologySlots
from runner.domains.weather.form import Form, Variables, field_name
from runner.domains.weather.model.layers import key_of

log = logging.getLogger(__name__)

UNUSUAL_DEVIATIONS = 3
"""An input gets a warning if its median is this many standard deviations from the mean of training."""
INWARD_SHARE = 0.1
"""The share of an inward gradient that a clamped value gets.

The true gradient is 0 there. Anything more biases the loss: the whole gradient halves the spread of rain.
"""


class _Bound(torch.autograd.Function):
    """Clamps values to a lower bound (`side` -1) or an upper one (`side` 1).

    A clamped value gets only a gradient that leads back inside, so that a dry cell can learn to rain. An
    outward gradient would push it on without end, since the clamped value never follows.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, limit: Tensor, side: int, only_inward: bool) -> Tensor:
        is_outside = side * values > side * limit
        ctx.save_for_backward(is_outside & only_inward)
        ctx.side = side
        return torch.where(is_outside, limit, values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (is_outside,) = ctx.saved_tensors
        inward = INWARD_SHARE * gradient.masked_fill(ctx.side * gradient < 0, 0)
        return torch.where(is_outside, inward, gradient), None, None, None


class FieldStatistics(nn.Module):
    """The buffers of one field. `climatology` and `unobserved` exist only where they are needed."""

    location: Tensor
    scale: Tensor
    climatology: Tensor
    """The table of the climatology, (rows, H, W).

    It is in physical units, so it stays true beside another location and scale.
    """
    unobserved: Tensor
    """Marks the cells without any value in training, (H, W), such as land for the sea's temperature."""

    def __init__(self, shape: tuple[int, ...], num_slots: int, has_gaps: bool) -> None:
        super().__init__()
        self.register_buffer("location", torch.zeros(1, 1))
        self.register_buffer("scale", torch.ones(1, 1))
        if num_slots:
            self.register_buffer("climatology", torch.zeros(num_slots, *shape))
        if has_gaps:
            self.register_buffer("unobserved", torch.zeros(shape, dtype=torch.bool))


class Normaliser(nn.Module):
    """The form and the statistics of one source. It is built from one entry of the model's `sources`."""

    def __init__(self, saved: dict[str, Any], anomalies: bool) -> None:
        super().__init__()
        self.form = form = Form.from_json(saved["form"])
        self.slots = ClimatologySlots(**saved["slots"])
        self.labels: dict[str, str] = saved["labels"]
        self.units: dict[str, str] = saved.get("units", {})
        self.station_names: list[str] = saved.get("station_names", [])
        self.fields_with_gaps: list[str] = saved["fields_with_gaps"]
        self.bounds: dict[str, list[float | None]] = saved.get("bounds", {})
        self.inward_gradient: bool = saved.get("inward_gradient", False)
        self.reader_options: dict[str, Any] = saved.get("reading", {})
        self.replaced: dict[str, str] = saved.get("replaced", {})
        self.parts_of_year: list[int] = saved.get("parts_of_year", [])
        self.is_tied_to_grid = anomalies or bool(self.fields_with_gaps)
        self.fields = nn.ModuleDict()
        for field in form.fields + form.static_fields:
            num_slots = self.slots.num_rows if anomalies and field in form.fields else 0
            has_gaps = field in self.fields_with_gaps
            self.fields[key_of(field)] = FieldStatistics(form.grid.shape, num_slots, has_gaps)

    def __getitem__(self, field: str) -> Any:
        return self.fields[key_of(field)]

    def check(self, form: Form) -> None:
        """Refuses data that these statistics do not describe."""
        if unknown := [f for f in form.fields + form.static_fields if key_of(f) not in self.fields]:
            known = ", ".join(self.form.fields + self.form.static_fields)
            raise InputError(
                f"The model has no statistics for {', '.join(unknown)}. It has them for {known}."
            )
        if form.history != self.form.history:
            raise InputError(f"The model takes {self.form.history} input states, not {form.history}.")
        mine = self.form.grid
        if self.is_tied_to_grid and form.grid != mine and not form.grid.is_close(mine):
            raise InputError(
                f"The model holds a climatology or a mask of missing cells for {mine.describe()}, so it "
                f"cannot forecast {form.grid.describe()}. Give data on the model's grid, or train on the "
                "new one."
            )

    def warn_of_unusual_inputs(self, states: Iterable[np.ndarray]) -> None:
        """Warns of fields that may be in other units. Each state is (F, H, W), with the model's inputs."""
        inputs = self.form.inputs
        medians = np.array([[_median(values) for values in state] for state in states])
        unusual = {}
        for field, (name, level), values in zip(inputs.fields, inputs.members, medians.T, strict=True):
            median, mean, scale = _median(values), self[field].location.item(), self[field].scale.item()
            if abs(median - mean) > UNUSUAL_DEVIATIONS * scale:
                label = field_name(self.labels[name], level)
                unusual[name] = (
                    f"'{label}' is around {median:.4g}, but the model expects {mean:.4g} ± {scale:.3g}"
                )
        if unusual:
            log.warning(
                "The input lies far outside the training data: %s. Check that its units are those of "
                "training.",
                "; ".join(unusual.values()),
            )

    def affine(self, fields: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Returns the fields' locations and scales, each (F, 1, 1)."""
        parts = [self[field] for field in fields]
        return torch.stack([part.location for part in parts]), torch.stack([part.scale for part in parts])

    def normalise(self, values: Tensor, fields: Sequence[str]) -> Tensor:
        """Normalises (..., F, H, W), which is in physical units."""
        if not fields:
            return values.to(self[self.form.fields[0]].scale.dtype)
        location, scale = self.affine(fields)
        return (values.to(scale.dtype) - location) / scale

    def climatology(self, hours: Tensor, fields: Sequence[str]) -> Tensor:
        """Returns the normalised climatology (..., F, H, W) at the times (...)."""
        means = self.slots.look_up([self[field].climatology for field in fields], hours)
        return self.normalise(torch.stack(means, -3), fields)

    def bound(self, values: Tensor, variables: Variables) -> Tensor:
        """Clamps normalised (..., F, H, W) to the bounds."""
        if not self.bounds:
            return values
        parts = list(values.unbind(-3))
        for place, field, side, limit in self._limits(variables):
            parts[place] = _Bound.apply(
                parts[place], self._normalised(field, limit), side, self.inward_gradient
            )
        return torch.stack(parts, -3)

    def physical(self, values: Tensor, variables: Variables) -> Tensor:
        """Converts a forecast (..., F, H, W) to physical units. A value on a bound becomes exactly that."""
        location, scale = self.affine(variables.fields)
        physical = values * scale + location
        for place, field, side, limit in self._limits(variables):
            part = physical[..., place, :, :]
            is_on_it = side * values[..., place, :, :] >= side * self._normalised(field, limit)
            part.masked_fill_(is_on_it | (side * part > side * limit), limit)
        return self.mask_gaps(physical, variables.fields)

    def _limits(self, variables: Variables) -> Iterator[tuple[int, str, int, float]]:
        """Yields each bound: its field's place and name, -1 if it is the lower and else 1, and its value."""
        for place, (field, (name, _)) in enumerate(zip(variables.fields, variables.members, strict=True)):
            for side, limit in zip((-1, 1), self.bounds.get(name, ()), strict=False):
                if limit is not None:
                    yield place, field, side, limit

    def _normalised(self, field: str, value: float) -> Tensor:
        return (value - self[field].location) / self[field].scale

    def mask_gaps(self, values: Tensor, fields: Sequence[str]) -> Tensor:
        """Sets (..., F, H, W) to NaN where training had no target, and the prediction means nothing."""
        if not self.fields_with_gaps:
            return values
        masked = [
            part.masked_fill(self[field].unobserved, torch.nan) if field in self.fields_with_gaps else part
            for field, part in zip(fields, values.unbind(-3), strict=True)
        ]
        return torch.stack(masked, -3)


def _median(values: np.ndarray) -> float:
    """Returns the median of the values that are not NaN, or NaN if there are none."""
    known = values[~np.isnan(values)]
    return float(np.median(known)) if known.size else np.nan
