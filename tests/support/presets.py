"""A tiny run of each built-in domain, on generated data."""

from tests.support.runs import TINY_DARCY

SHORT = ["training.batch_size=3", "training.steps=4", "logging.every_steps=2"]
TINY_POTENTIAL = [
    *("experiment=potential", "data.num_train=7", "data.num_val=3"),
    *("model.neuron=[4,8]", "model.fitting.neuron=[7,7]", "model.axis_neuron=2", *SHORT),
]
FEW_ALLOYS = ["experiment=potential", "data.num_train=7", "data.num_val=3", "data.cells=1", *SHORT]
TINY_DPA3 = [
    *(*FEW_ALLOYS, "model=dpa3", "model.n_dim=6", "model.e_dim=5", "model.a_dim=4", "model.nlayers=2"),
    *("model.fitting.neuron=[7,7]", "model.activation_function=silut:1.0"),
]
TINY_MACE = [*FEW_ALLOYS, "model=mace", "model.hidden_irreps=2x0e", "model.max_ell=1", "model.correlation=2"]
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
    "dpa3": TINY_DPA3,
    "weather": TINY_WEATHER,
}
DOMAINS = {"fields": TINY["transolver"], "atoms": TINY_POTENTIAL, "weather": TINY_WEATHER}
