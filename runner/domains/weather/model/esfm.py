"""ESFM's step: encoder, backbone and decoder."""

from typing import Any

from torch import Tensor

from runner.domains.weather.form import Form
from runner.domains.weather.model.backbone import Backbone
from runner.domains.weather.model.decoder import Decoder
from runner.domains.weather.model.encoder import Encoder
from runner.domains.weather.model.forecasting import ForecastModel, rearrange
from runner.domains.weather.model.vocabulary import Vocabulary
from runner.domains.weather.options import ESFMOptions


class ESFM(ForecastModel):
    """The Earth System Foundation Model, which extends Aurora to mixed and incomplete sources."""

    def __init__(self, **options: Any) -> None:
        chosen = ESFMOptions.parse(options)
        super().__init__(chosen.sources, chosen.anomalies, chosen.num_ensemble, chosen.has_noise)
        self.options = chosen
        vocabulary = Vocabulary([self.normaliser(source).form for source in self.sources], chosen)
        self.encoder = Encoder(self.options, vocabulary)
        self.backbone = Backbone(self.options)
        self.decoder = Decoder(self.options, vocabulary)

    def step(
        self, history: Tensor, static: Tensor, hours: Tensor, draws: Tensor, form: Form, index: int = 0
    ) -> Tensor:
        tokens = self.encoder(history, static, hours, form)
        tokens = self.backbone(
            tokens, form.lead_hours, form.grid.is_periodic, min(index, self.options.lora_steps)
        )
        members = self.decoder(tokens, draws, form)
        if self.options.residual:
            latest = rearrange(history[:, -1], form.inputs, form.outputs)
            members = members + latest.masked_fill(latest.isnan(), 0)[:, None]
        return members
