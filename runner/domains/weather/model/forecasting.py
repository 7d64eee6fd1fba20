"""The base class of forecast models, which normalises the fields and rolls a model's step out."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from runner.base.errors import suggest
from runner.contracts import InputError, OptionError, Recipe
from runner.domains.weather.directions import to_angles
from runner.domains.weather.form import Form, Variables
from runner.domains.weather.model.forcings import computed_forcings
from runner.domains.weather.model.inputs import Inputs, inputs_from_arrays, split_fields
from runner.domains.weather.model.layers import key_of
from runner.domains.weather.model.noise import WhiteNoise, forecast_seed
from runner.domains.weather.model.normaliser import Normaliser
from runner.domains.weather.model.usage import data_config

_CELLS_AT_ONCE = 1 << 18
"""A forecast passes several members through the network at once, up to this number of cells in all."""


class Prediction(NamedTuple):
    """A normalised forecast, with the statistics that turn it into physical units."""

    members: Tensor
    """The normalised forecast, (B, steps, E, F, H, W)."""
    location: Tensor
    """Each field's mean, (F, 1, 1). `scale` has its standard deviation."""
    scale: Tensor


class ForecastModel(nn.Module):
    """The base of forecast models. `sources` describes each source, and a subclass implements `step`."""

    def __init__(
        self,
        sources: Mapping[str, Any],
        anomalies: bool = False,
        num_members: int = 1,
        has_noise: bool = False,
    ) -> None:
        super().__init__()
        if not sources:
            raise OptionError("model.sources", {}, "the model needs weather data, which fills this in.")
        self.sources, self.anomalies, self.num_members = list(sources), anomalies, num_members
        self.has_noise = has_noise
        self.normalisers = nn.ModuleDict(
            {source_key(n): Normaliser(s, anomalies) for n, s in sources.items()}
        )

    def normaliser(self, source: str) -> Normaliser:
        """Returns the statistics of one source. An empty name stands for a model's only source."""
        if not source and len(self.sources) == 1:
            source = self.sources[0]
        if source not in self.sources:
            raise InputError(f"The model has no source '{source}'. {suggest(source, self.sources)}")
        return self.normalisers[source_key(source)]  # type: ignore[return-value]

    def station_names(self, source: str = "") -> list[str]:
        """Returns the stations in the order of `forecast`. It is empty if the training data named none."""
        return list(self.normaliser(source).station_names)

    def usage(self) -> dict[str, Recipe]:
        """Returns the data and loss configs with which a model file is used."""
        configs = {source: data_config(self.normaliser(source)) for source in self.sources}
        data = {"_target_": "runner.data.Mix", "sources": configs}
        loss = {"_target_": "runner.domains.weather.ForecastLoss"}
        return {"data": data if len(configs) > 1 else configs[self.sources[0]], "loss": loss}

    def forward(
        self, inputs: Inputs, deliver: Callable[[int, Tensor], None] | None = None
    ) -> Prediction | None:
        """Forecasts as many steps as `inputs` has times for.

        If `deliver` is given, nothing is returned. It is instead called with each step's index and members,
        (B, E, F, H, W) in physical units. F then counts the outputs of `Form.with_angles`.
        """
        normaliser, form = self.normaliser(inputs.source), inputs.form
        normaliser.check(form)
        if deliver is None:
            steps = list(self._roll_out(inputs, normaliser, self.step))
            return Prediction(torch.stack(steps, 1), *normaliser.affine(form.outputs.fields))
        for index, members in enumerate(self._roll_out(inputs, normaliser, self._step_in_parts)):
            physical = normaliser.physical(members, form.outputs)
            if inputs.boundary is not None:
                # Training says nothing about the ring, so only the given values stand there.
                given = rearrange(inputs.boundary[:, index].to(physical), form.driven, form.outputs)
                physical = torch.where(torch.from_numpy(form.ring).to(given.device), given[:, None], physical)
            deliver(index, to_angles(physical, form))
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
        members: int | None = None,
        seed: int = 0,
        boundary: Mapping[str, Any] | None = None,
    ) -> dict[str, np.ndarray]:
        """Forecasts from the latest states. All values are in physical units.

        Args:
            fields: An array for each variable, under the name that it has in the metrics. An xarray Dataset
                will do. The shape is (history, [levels,] lat, lon), with the oldest state first and the
                levels in rising order. A static field is (lat, lon). Stations have one axis in place of lat
                and lon, in the order of `station_names`. A forcing has `steps` − 1 further times.
            time: The time of the latest state, in UTC.
            steps: The number of steps to forecast.
            source: The name of the source, if the model was trained on several.
            lat: The latitudes in degrees, if they are not those of the training files.
            lon: The longitudes in degrees, likewise.
            members: The number of ensemble members. Only an ensemble from noise can change it.
            seed: The seed of an ensemble's noise, which also depends on `time`.
            boundary: For a regional model, its variables at the `steps` times to come. Only the outer ring
                of each field is read.

        Returns:
            An array (steps, members, [levels,] lat, lon) for each predicted variable.
        """
        normaliser, count = self.normaliser(source), self.num_members if members is None else members
        if count < 1 or (count != self.num_members and not self.has_noise):
            allowed = "at least 1" if self.has_noise else f"{self.num_members}, as this model has no noise"
            raise InputError(f"members={count}: must be {allowed}.")
        inputs, start = inputs_from_arrays(normaliser, source, fields, time, steps, lat, lon, boundary)
        normaliser.warn_of_unusual_inputs(inputs.history[0].cpu().double().numpy())
        noise = WhiteNoise([forecast_seed(seed, start)], range(count), inputs.form.grid)
        rows = torch.arange(count, device=inputs.hours.device)
        inputs = inputs._replace(rows=rows, noise=noise if self.has_noise else None)
        delivered: list[Tensor] = []
        was_training = self.training
        try:
            self.eval()(inputs, lambda _, states: delivered.append(states[0].cpu()))
        finally:
            self.train(was_training)
        return split_fields(torch.stack(delivered).numpy(), inputs.form.with_angles, normaliser.labels)

    def step(
        self, history: Tensor, static: Tensor, hours: Tensor, draws: Tensor, form: Form, index: int = 0
    ) -> Tensor:
        """Advances normalised fields by one lead time, and returns the members, (B, E, F', H, W).

        Args:
            history: The input states, (B, T, F, H, W).
            static: The static fields and then the computed forcings, ([B,] S, H, W).
            hours: The time of the latest state, (B,).
            draws: What tells the members apart: white noise (B, E, values), or else their rows, (B or 1, E).
            form: What the fields are.
            index: The number of steps before this one in the roll-out.
        """
        raise NotImplementedError

    def _step_in_parts(
        self, history: Tensor, static: Tensor, hours: Tensor, draws: Tensor, form: Form, index: int
    ) -> Tensor:
        """Works like `step`, but takes a few states at a time, so that many members fit in memory."""
        size = max(1, _CELLS_AT_ONCE // math.prod(form.grid.shape))
        static, draws = static.expand(len(history), -1, -1, -1), draws.expand(len(history), *draws.shape[1:])
        parts = zip(*(each.split(size) for each in (history, static, hours, draws)), strict=True)
        return torch.cat(
            [self.step(states, fixed, times, some, form, index) for states, fixed, times, some in parts]
        )

    def _roll_out(
        self, inputs: Inputs, normaliser: Normaliser, step: Callable[..., Tensor]
    ) -> Iterator[Tensor]:
        """Yields each step as normalised (B, E, F, H, W). After the first, each member is its own sample."""
        form, batch_size = inputs.form, len(inputs.hours)
        num_steps = inputs.hours.shape[1] - form.history

        def as_input(values: Tensor, hours: Tensor, variables: Variables) -> Tensor:
            """Subtracts the climatology from normalised values, if the model works on anomalies."""
            return values - normaliser.climatology(hours, variables.fields) if self.anomalies else values

        def for_each_member(values: Tensor) -> Tensor:
            count = len(history) // batch_size
            return values if count == 1 else values.repeat_interleave(count, 0)

        history = normaliser.normalise(inputs.history, form.inputs.fields)
        history = as_input(history, inputs.hours[:, : form.history], form.inputs)
        static = normaliser.normalise(inputs.static, form.static_fields)
        for index in range(num_steps):
            now, later = inputs.hours[:, form.history + index - 1], inputs.hours[:, form.history + index]
            states, constants, driving = history, static, None
            if form.computed:
                computed = computed_forcings(later, form).to(static.dtype)
                constants = for_each_member(torch.cat([static.expand(batch_size, -1, -1, -1), computed], 1))
            if inputs.boundary is not None:
                driving = normaliser.normalise(inputs.boundary[:, index], form.driven.fields)
                ring = rearrange(as_input(driving, later, form.driven), form.driven, form.inputs)
                states = _with_ring_ahead(history, for_each_member(ring))
            draws = _draws(inputs, index).to(history.device)
            members = step(states, constants, for_each_member(now), draws, form, index)
            members = members.reshape(batch_size, -1, *members.shape[2:])
            usual = normaliser.climatology(later[:, None], form.outputs.fields) if self.anomalies else None
            state = normaliser.bound(members if usual is None else members + usual, form.outputs)
            if driving is not None:
                state = _overwritten(state, rearrange(driving, form.driven, form.outputs)[:, None])
            yield state
            if index + 1 == num_steps:
                return
            if normaliser.bounds or driving is not None:
                members = state if usual is None else state - usual
            if not index:
                history = history.repeat_interleave(len(inputs.rows), 0)
            members = normaliser.mask_gaps(members.flatten(0, 1), form.outputs.fields)
            latest = rearrange(members, form.outputs, form.inputs)
            if inputs.forcing is not None:
                forcing = normaliser.normalise(inputs.forcing[:, index], form.forcings.fields)
                forcing = rearrange(as_input(forcing, later, form.forcings), form.forcings, form.inputs)
                latest = _overwritten(latest, for_each_member(forcing))
            history = torch.cat([history[:, 1:], latest[:, None]], 1)


def _draws(inputs: Inputs, index: int) -> Tensor:
    """Returns the `draws` of a step: for all members of each sample at first, and then for one each."""
    if inputs.noise is not None:
        noise = inputs.noise[index]
        return noise.flatten(0, 1)[:, None] if index else noise
    return inputs.rows.repeat(len(inputs.hours))[:, None] if index else inputs.rows[None]


def _overwritten(values: Tensor, given: Tensor) -> Tensor:
    """Returns `given`, and `values` where that is NaN."""
    return torch.where(given.isnan(), values, given)


def _with_ring_ahead(history: Tensor, ring: Tensor) -> Tensor:
    """Advances the history (B, T, F, H, W) by one step in the cells for which `ring` has the next state.

    The model thus sees the boundary at the time that it forecasts, without any further input.
    """
    return torch.where(ring.isnan()[:, None], history, torch.cat([history[:, 1:], ring[:, None]], 1))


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
