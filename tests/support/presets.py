"""A tiny run of each built-in domain, on generated data."""

from tests.support.runs import TINY_DARCY

SHORT = ["training.batch_size=3", "training.steps=4", "logging.every_steps=2"]
TINY_POTENTIAL = [
    *("experiment=potential", "data.num_train=7", "data.num_val=3"),
    *("model.neuron=[4,8]", "model.fitting.neuron=[7,7]", "model.axis_neuron=2", *SHORT),
]
TINY_WEATHER = [
    *("experiment=weather", "data.num_latitudes=8", "data.num_longitudes=8"),
    *("data.num_train=7", "data.num_val=3", "model.embed_dim=8", "model.head_dim=4"),
    *("model.encoder_depths=[1,1]", "model.decoder_depths=[1,1]", *SHORT),
]
TINY = {
    "transolver": [*TINY_DARCY, "training.blocks=[blocks.*]", *SHORT],
    "fno": ["model=fno", "model.modes=2", *(key for key in TINY_DARCY if key.startswith("data.")), *SHORT],
    "se_a": TINY_POTENTIAL,
    "dpa1": [*TINY_POTENTIAL, "model=dpa1", "model.attn=4", "model.attn_layer=1"],
    "weather": TINY_WEATHER,
}
DOMAINS = {"fields": TINY["transolver"], "atoms": TINY_POTENTIAL, "weather": TINY_WEATHER}
