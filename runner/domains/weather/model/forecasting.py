"""What every forecast model has around its step: normalisation and the roll-out."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from runner.base.errors import suggest
from runner.contracts import InputError, OptionError, Recipe
from runner.domains.weather.form import Form, Variables
from runner.domains.weather.model.inputs import Inputs, inputs_from_arrays, split_fields
from runner.domains.weather.model.layers import key_of
from runner.domains.weather.model.normaliser import Normaliser


class Prediction(NamedTuple):
    """A normalised forecast, with the statistics that turn it into physical units."""

    members: Tensor
    """The normalised forecast, (B, steps, E, F, H, W)."""
    location: Tensor
    """Each field's mean, (F, 1, 1). `scale` has its standard deviation."""
    scale: Tensor


class ForecastModel(nn.Module):
    """The base of forecast models. `sources` describes each source, and a subclass implements `step`."""

    def __init__(self, sources: Mapping[str, Any], anomalies: bool = False, num_members: int = 1) -> None:
        super().__init__()
        if not sources:
            raise OptionError("model.sources", {}, "the model needs weather data, which fills this in.")
        self.sources, self.anomalies, self.num_members = list(sources), anomalies, num_members
        self.normalisers = nn.ModuleDict(
            {source_key(n): Normaliser(s, anomalies) for n, s in sources.items()}
        )

    def normaliser(self, source: str) -> Normaliser:
        """Returns the statistics of one source. The only source of a model has an empty name."""
        if source not in self.sources:
            raise InputError(f"The model has no source '{source}'. {suggest(source, self.sources)}")
        return self.normalisers[source_key(source)]  # type: ignore[return-value]

    def station_names(self, source: str = "") -> list[str]:
        """Returns the stations in the order of `forecast`. It is empty if the training data named none."""
        return list(self.normaliser(source).station_names)

    def usage(self) -> dict[str, Recipe]:
        """Returns the data and loss configs with which a model file is used."""
        if len(self.sources) > 1:
            raise InputError("This model has several sources. Use runner.load, and its forecast(source=...).")
        normaliser = self.normaliser(self.sources[0])
        form, labels = normaliser.form, normaliser.labels
        inputs, outputs = form.inputs, form.outputs

        def listed(names: Any) -> list[str]:
            return sorted({labels[name] for name in names})

        renamed = {label: name.removeprefix("static_") for name, label in labels.items()}
        data: Recipe = {
            "_target_": f"runner.domains.weather.{'StationData' if form.grid.is_stations else 'GridData'}",
            "train_window": None,
            "surf_vars": listed(inputs.surf + outputs.surf),
            "atmos_vars": listed(inputs.atmos + outputs.atmos),
            "static_vars": listed(form.static_fields),
            "atmos_levels": list(inputs.levels) or None,
            "output_levels": list(outputs.levels) or None,
            "input_only": listed(form.forcings.spans),
            "output_only": listed(outputs.spans.keys() - inputs.spans.keys()),
            "variable_name_mapping": {label: name for label, name in renamed.items() if label != name},
            "history": form.history,
            **({"lead_months": form.lead_months} if form.lead_months else {"lead_hours": form.lead_hours}),
        }
        mapping = data["variable_name_mapping"] | normaliser.reader_options.get("variable_name_mapping", {})
        data |= normaliser.reader_options | {"variable_name_mapping": mapping}
        return {"data": data, "loss": {"_target_": "runner.domains.weather.ForecastLoss"}}

    def forward(
        self, inputs: Inputs, deliver: Callable[[int, Tensor], None] | None = None
    ) -> Prediction | None:
        """Forecasts as many steps as `inputs` has times for.

        With `deliver`, none is kept: each goes there with its number, as (B, E, F, H, W) in physical units.
        """
        normaliser, fields = self.normaliser(inputs.source), inputs.form.outputs.fields
        normaliser.check(inputs.form)
        location, scale = normaliser.affine(fields)
        if deliver is None:
            return Prediction(torch.stack(list(self._roll_out(inputs, normaliser)), 1), location, scale)
        for step, members in enumerate(self._roll_out(inputs, normaliser)):
            physical = normaliser.bound(members * scale + location, inputs.form.outputs, False)
            deliver(step, normaliser.mask_gaps(physical, fields))
        return None

    @torch.no_grad()
    def forecast(
        self,
        fields: Mapping[str, Any],
        time: Any,
        *,
        steps: int = 1,
        source: str = "",
        lat: Any = None,
        lon: Any = None,
    ) -> dict[str, np.ndarray]:
        """Forecasts from one state, in physical units and by the names that the scores have.

        Each field is (history, [levels,] lat, lon), oldest first and with levels by rising pressure; a static
        one is (lat, lon), and stations have one axis for those two. A forcing has `steps` − 1 further times.
        `time` is that of the latest state, in UTC.
        The coordinates are the training file's unless given, and stations come as in `station_names`.

        Returns (steps, members, [levels,] lat, lon) for each variable.
        """
        normaliser = self.normaliser(source)
        rows = np.arange(self.num_members)
        inputs = inputs_from_arrays(normaliser, source, fields, time, steps, rows, lat, lon)
        delivered: list[Tensor] = []
        was_training = self.training
        try:
            self.eval()(inputs, lambda _, members: delivered.append(members[0].cpu()))
        finally:
            self.train(was_training)
        return split_fields(torch.stack(delivered).numpy(), inputs.form, normaliser.labels)

    def step(self, history: Tensor, static: Tensor, hours: Tensor, rows: Tensor, form: Form) -> Tensor:
        """Advances normalised fields by one lead time.

        It maps `history` (B, T, F, H, W), `static` (S, H, W), `hours` (B,) and `rows` (B or 1, E) to (B, E,
        F', H, W).
        """
        raise NotImplementedError

    def _roll_out(self, inputs: Inputs, normaliser: Normaliser) -> Iterator[Tensor]:
        """Yields each step as normalised (B, E, F, H, W). After the first, each member is its own sample."""
        form, hours, rows = inputs.form, inputs.hours, inputs.rows[None]
        batch_size, latest = len(hours), form.history - 1
        history = normaliser.normalise(inputs.history, form.inputs.fields)
        static = normaliser.normalise(inputs.static, form.static_fields)
        if self.anomalies:
            history = history - normaliser.climatology(hours[:, : latest + 1], form.inputs.fields)
        for now in range(latest, hours.shape[1] - 1):
            members = self.step(history, static, hours[:, now], rows, form)
            members = members.reshape(batch_size, -1, *members.shape[2:])
            later, usual = inputs.hours[:, now + 1, None], None
            if self.anomalies:
                usual = normaliser.climatology(later, form.outputs.fields)
            state = normaliser.bound(members if usual is None else members + usual, form.outputs, True)
            yield state
            if now + 2 == hours.shape[1]:
                return
            if normaliser.bounds:
                members = state if usual is None else state - usual
            if now == latest:
                history, hours = (x.repeat_interleave(len(inputs.rows), 0) for x in (history, hours))
                rows = inputs.rows.repeat(batch_size)[:, None]
            state = rearrange(
                normaliser.mask_gaps(members.flatten(0, 1), form.outputs.fields), form.outputs, form.inputs
            )
            if inputs.forcing is not None:
                forcing = normaliser.normalise(inputs.forcing[:, now - latest], form.forcings.fields)
                if self.anomalies:
                    forcing = forcing - normaliser.climatology(later[:, 0], form.forcings.fields)
                forcing = rearrange(
                    forcing.repeat_interleave(len(inputs.rows), 0), form.forcings, form.inputs
                )
                state = torch.where(forcing.isnan(), state, forcing)
            history = torch.cat([history[:, 1:], state[:, None]], 1)


def source_key(source: str) -> str:
    """Returns the key of a source's normaliser in the state dict."""
    return key_of(source or "data")


def rearrange(values: Tensor, given: Variables, wanted: Variables) -> Tensor:
    """Returns (B, F, H, W) with the wanted fields, and NaN for those that are not given."""
    if given == wanted:
        return values
    by_name = dict(zip(given.fields, values.unbind(1), strict=True))
    missing = torch.full_like(values[:, 0], torch.nan)
    return torch.stack([by_name.get(field, missing) for field in wanted.fields], 1)
