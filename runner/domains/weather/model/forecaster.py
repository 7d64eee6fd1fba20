"""Makes a forecast model of any network on (batch, channels, latitude, longitude)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from runner.contracts import InputError, OptionError, Recipe
from runner.domains.weather.form import Form
from runner.domains.weather.model.forecasting import ForecastModel

FORECASTER = "runner.domains.weather.Forecaster"


class Forecaster(ForecastModel):
    """Wraps a custom network, which maps the normalised `channels` to the next state.

    Missing values are 0.
    """

    def __init__(self, network: nn.Module, sources: Mapping[str, Any]) -> None:
        super().__init__(sources)
        self.network = network

    def step(
        self, history: Tensor, static: Tensor, hours: Tensor, draws: Tensor, form: Form, index: int = 0
    ) -> Tensor:
        fields = torch.cat([history.flatten(1, 2), static.expand(len(history), -1, -1, -1)], 1)
        state = self.network(fields.masked_fill(fields.isnan(), 0))
        expected = (len(history), len(form.outputs.fields), *form.grid.shape)
        if (shape := tuple(getattr(state, "shape", ()))) != expected:
            raise InputError(
                f"model: it maps {tuple(fields.shape)} to {shape}, where {expected} is needed. It must "
                "return one channel for each predicted field, on the same grid."
            )
        return state.to(history.dtype)[:, None]


def channels(sources: Mapping[str, Any]) -> dict[str, list[str]]:
    """Returns the field in each input and output channel.

    The states come oldest first, then static fields, then computed forcings.
    """
    found = []
    for name, source in sources.items():
        form = Form.from_json(source["form"])
        if form.grid.is_stations:
            raise InputError(
                "A custom network needs data on a grid, but this data is at stations. Use an ESFM, such as "
                "model=esfm_tiny."
            )
        inputs = form.inputs.fields * form.history + form.static_fields + list(form.computed)
        found.append({"in_channels": inputs, "out_channels": form.outputs.fields})
        if found[-1] != found[0]:
            raise InputError(
                f"data.sources.{name} has the channels {found[-1]}, but another source has {found[0]}. A "
                "custom network needs the same fields in all sources."
            )
    return found[0]


def wrapped(network: Recipe, sources: Mapping[str, Any]) -> Recipe:
    """Returns the recipe of a `Forecaster` around `network`, with the network's sizes filled in."""
    sizes = {key: len(names) for key, names in channels(sources).items() if key in network}
    for key, size in sizes.items():
        if network[key] not in (None, size):
            raise OptionError(f"model.{key}", network[key], f"the data has {size} channels. Use null.")
    return {"_target_": FORECASTER, "network": network | sizes, "sources": sources}
