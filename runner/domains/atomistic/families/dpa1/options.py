"""The options of `model=dpa1` and `model=dpa1_v2`."""

from typing import Literal

from runner.config.options import OptionError, option
from runner.domains.atomistic.config.models import DESCRIPTOR
from runner.domains.atomistic.families.deepmd.options import SHAPES, EmbeddingOptions


class Dpa1Options(EmbeddingOptions):
    """The options of DPA-1. The defaults are those of se_atten."""

    family_class = "runner.domains.atomistic.families.dpa1.family.Dpa1Family"

    set_davg_zero: bool = option(
        True, "Do not centre the environment matrix.", binds="descriptor.environment"
    )
    tebd_dim: int = option(8, "Width of the type embedding.", minimum=1, binds=SHAPES)
    tebd_input_mode: Literal["concat", "strip"] = option(
        "concat", "Feed the types to the embedding net, or to a second net that modulates it.", binds=SHAPES
    )
    smooth_type_embedding: bool = option(
        False, "Fade attention and type terms out at the cut-off.", binds=DESCRIPTOR
    )
    concat_output_tebd: bool = option(
        True, "Append the centre's type embedding to the descriptor.", binds=SHAPES
    )
    attn_layer: int = option(2, "Attention blocks.", minimum=0, binds=SHAPES)
    attn: int = option(128, "Width of queries, keys and values.", minimum=1, binds=SHAPES)
    attn_dotr: bool = option(
        True, "Multiply attention by the cosine between the two neighbours.", binds=DESCRIPTOR
    )
    normalize: bool = option(True, "Scale queries, keys and values to unit length.", binds=DESCRIPTOR)
    scaling_factor: float = option(1.0, "Logits are divided by √(attn × this).", above=0, binds=DESCRIPTOR)
    temperature: float | None = option(
        None, "Factor on the logits, in place of that division.", above=0, binds=DESCRIPTOR
    )

    @property
    def types_empty_slots(self) -> bool:
        """Whether the type of an empty slot matters. DeePMD-kit gives it the type of atom 0."""
        return not (self.set_davg_zero or (self.tebd_input_mode == "strip" and self.smooth_type_embedding))

    def idle(self) -> dict[str, str]:
        idle = super().idle()
        if self.temperature:
            idle["scaling_factor"] = "temperature=null"
        if not self.attn_layer:
            keys = ("attn", "attn_dotr", "normalize", "scaling_factor", "temperature")
            idle |= dict.fromkeys(keys, "an attn_layer")
        return idle

    def check(self) -> None:
        super().check()
        if self.tabulate:
            raise OptionError("tabulate", True, "only model=se_a has an embedding table.")
