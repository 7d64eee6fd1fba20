"""The statistics of one source, as buffers named by field, so that saved ones survive a changed list."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from runner.contracts import InputError
from runner.domains.weather.clock import ClimatologySlots
from runner.domains.weather.form import Form, Variables
from runner.domains.weather.model.layers import key_of


class FieldStatistics(nn.Module):
    """The buffers of one field. `climatology` and `unobserved` exist only where they are needed."""

    location: Tensor
    scale: Tensor
    climatology: Tensor
    """The table, (rows, H, W).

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
        self.reader_options: dict[str, Any] = saved.get("reading", {})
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
                f"The model holds a climatology or gaps for {mine.describe()}, so it cannot forecast "
                f"{form.grid.describe()}. Give its cells, or train on the new ones."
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

    def bound(self, values: Tensor, variables: Variables, is_normalised: bool) -> Tensor:
        """Clamps (..., F, H, W) to the bounds. The gradient passes, so that a dry cell can learn to rain."""
        if not self.bounds:
            return values
        parts = list(values.detach().unbind(-3))
        for place, (field, (name, _)) in enumerate(zip(variables.fields, variables.members, strict=True)):
            limits: Any = self.bounds.get(name, [None, None])
            if is_normalised:
                limits = [b if b is None else (b - self[field].location) / self[field].scale for b in limits]
            if any(limit is not None for limit in limits):
                parts[place] = parts[place].clamp(*limits)
        return torch.stack(parts, -3) + (values - values.detach())

    def mask_gaps(self, values: Tensor, fields: Sequence[str]) -> Tensor:
        """Sets (..., F, H, W) to NaN where training had no target, and the prediction means nothing."""
        if not self.fields_with_gaps:
            return values
        masked = [
            part.masked_fill(self[field].unobserved, torch.nan) if field in self.fields_with_gaps else part
            for field, part in zip(fields, values.unbind(-3), strict=True)
        ]
        return torch.stack(masked, -3)
