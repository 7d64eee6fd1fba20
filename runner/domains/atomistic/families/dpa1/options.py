"""The options of `model=dpa1` and `model=dpa1_v2`."""

from typing import Literal

from runner.config.options import OptionError, option
from runner.domains.atomistic.config.models import DESCRIPTOR
from runner.domains.atomistic.families.deepmd.options import SHAPES, EmbeddingOptions


class Dpa1Options(EmbeddingOptions):
    """The options of DPA-1. The defaults are those of se_atten."""

    family_class = "runner.domains.atomistic.families.dpa1.family.Dpa1Family"

    set_davg_zero: bool = option(
        True, "Does not subtract the mean from the environment matrix.", binds="descriptor.environment"
    )
    tebd_dim: int = option(8, "The width of the type embedding.", minimum=1, binds=SHAPES)
    tebd_input_mode: Literal["concat", "strip"] = option(
        "concat",
        "How the type embedding enters. concat feeds it to the embedding net, and strip feeds it to a "
        "second net, which modulates the first.",
        binds=SHAPES,
    )
    smooth_type_embedding: bool = option(
        False,
        "Fades the attention and the type terms out at the cut-off, which a continuous energy needs.",
        binds=DESCRIPTOR,
    )
    concat_output_tebd: bool = option(
        True, "Appends the centre atom's type embedding to the descriptor.", binds=SHAPES
    )
    attn_layer: int = option(2, "The number of attention layers.", minimum=0, binds=SHAPES)
    attn: int = option(128, "The width of the queries, keys and values.", minimum=1, binds=SHAPES)
    attn_dotr: bool = option(
        True,
        "Multiplies each attention weight by the cosine of the angle between the two neighbours.",
        binds=DESCRIPTOR,
    )
    normalize: bool = option(True, "Scales the queries, keys and values to unit length.", binds=DESCRIPTOR)
    scaling_factor: float = option(
        1.0, "The attention logits are divided by √(attn × scaling_factor).", above=0, binds=DESCRIPTOR
    )
    temperature: float | None = option(
        None,
        "A factor on the attention logits, which replaces the division that scaling_factor describes.",
        above=0,
        binds=DESCRIPTOR,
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
            idle |= dict.fromkeys(keys, "attn_layer above 0")
        return idle

    def check(self) -> None:
        super().check()
        if self.tabulate:
            raise OptionError("tabulate", True, "only model=se_a has an embedding table. Remove this key.")
