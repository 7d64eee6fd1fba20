"""The whole model: normalisation, encoder, backbone, decoder and roll-out."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from runner.base.errors import suggest
from runner.contracts import InputError, OptionError
from runner.domains.precision import full_precision
from runner.domains.weather.form import Form, Variables
from runner.domains.weather.model.backbone import Backbone
from runner.domains.weather.model.decoder import Decoder
from runner.domains.weather.model.encoder import Encoder
from runner.domains.weather.model.inputs import Inputs, inputs_from_arrays, split_fields
from runner.domains.weather.model.layers import key_of
from runner.domains.weather.model.normaliser import Normaliser
from runner.domains.weather.model.vocabulary import Vocabulary
from runner.domains.weather.options import ESFMOptions


class Prediction(NamedTuple):
    members: Tensor
    """(B, steps, E, F, H, W), normalised."""
    location: Tensor
    """(F, 1, 1), like `scale`."""
    scale: Tensor


class ESFM(nn.Module):
    """The Earth System Foundation Model, which extends Aurora to mixed and incomplete sources."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = ESFMOptions.parse(options)
        if not self.options.sources:
            raise OptionError("model.sources", {}, "the model needs weather data, which fills this in.")
        normalisers = {
            source_key(name): Normaliser(saved, self.options.anomalies)
            for name, saved in self.options.sources.items()
        }
        vocabulary = Vocabulary([normaliser.form for normaliser in normalisers.values()], self.options)
        self.encoder = Encoder(self.options, vocabulary)
        self.backbone = Backbone(self.options)
        self.decoder = Decoder(self.options, vocabulary)
        self.normalisers = nn.ModuleDict(normalisers)

    def normaliser(self, source: str) -> Normaliser:
        if source not in self.options.sources:
            raise InputError(f"The model has no source '{source}'. {suggest(source, self.options.sources)}")
        return self.normalisers[source_key(source)]  # type: ignore[return-value]

    def station_names(self, source: str = "") -> list[str]:
        """In the order that `forecast` takes and returns; empty if the training data named none."""
        return list(self.normaliser(source).station_names)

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
            deliver(step, normaliser.blank_gaps(members * scale + location, fields))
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
        one is (lat, lon), and stations have one axis for those two. `time` is that of the latest state, in
        UTC. The coordinates are the training file's unless given, and stations come as in `station_names`.

        Returns (steps, members, [levels,] lat, lon) for each variable.
        """
        normaliser = self.normaliser(source)
        rows = np.arange(self.options.num_ensemble)
        inputs = inputs_from_arrays(normaliser, source, fields, time, steps, rows, lat, lon)
        delivered: list[Tensor] = []
        was_training = self.training
        try:
            self.eval()(inputs, lambda _, members: delivered.append(members[0].cpu()))
        finally:
            self.train(was_training)
        return split_fields(torch.stack(delivered).numpy(), inputs.form, normaliser.labels)

    def step(self, history: Tensor, static: Tensor, hours: Tensor, rows: Tensor, form: Form) -> Tensor:
        """One lead time, normalised: (B, T, F, H, W), (S, H, W), (B,), (B or 1, E) to (B, E, F', H, W)."""
        tokens = self.encoder(history, static, hours, form)
        tokens = self.backbone(tokens, form.lead_hours, form.grid.is_periodic)
        with full_precision(tokens):
            members = self.decoder(tokens, rows, form)
        if self.options.residual:
            latest = _rearrange(history[:, -1], form.inputs, form.outputs)
            members = members + latest.masked_fill(latest.isnan(), 0)[:, None]
        return members

    def _roll_out(self, inputs: Inputs, normaliser: Normaliser) -> Iterator[Tensor]:
        """Normalised (B, E, F, H, W) for each step. After the first, each member is a sample of its own."""
        form, hours, rows = inputs.form, inputs.hours, inputs.rows[None]
        batch_size, latest = len(hours), form.history - 1
        history = normaliser.normalise(inputs.history, form.inputs.fields)
        static = normaliser.normalise(inputs.static, form.static_fields)
        if self.options.anomalies:
            history = history - normaliser.climatology(hours[:, : latest + 1], form.inputs.fields)
        for now in range(latest, hours.shape[1] - 1):
            members = self.step(history, static, hours[:, now], rows, form)
            members = members.reshape(batch_size, -1, *members.shape[2:])
            if self.options.anomalies:
                yield members + normaliser.climatology(inputs.hours[:, now + 1, None], form.outputs.fields)
            else:
                yield members
            if now + 2 == hours.shape[1]:
                return
            if now == latest:
                history, hours = (x.repeat_interleave(len(inputs.rows), 0) for x in (history, hours))
                rows = inputs.rows.repeat(batch_size)[:, None]
            state = normaliser.blank_gaps(members.flatten(0, 1), form.outputs.fields)
            history = torch.cat([history[:, 1:], _rearrange(state, form.outputs, form.inputs)[:, None]], 1)


def source_key(source: str) -> str:
    return key_of(source or "data")


def _rearrange(values: Tensor, given: Variables, wanted: Variables) -> Tensor:
    """(B, F, H, W) with the wanted fields, NaN for those not given."""
    if given == wanted:
        return values
    by_name = dict(zip(given.fields, values.unbind(1), strict=True))
    missing = torch.full_like(values[:, 0], torch.nan)
    return torch.stack([by_name.get(field, missing) for field in wanted.fields], 1)
