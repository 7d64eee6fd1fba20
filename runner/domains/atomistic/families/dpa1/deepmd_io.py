"""Reads and writes DPA-1 in DeePMD-kit's formats."""

from typing import Any, ClassVar

from runner.contracts import InputError, Recipe
from runner.domains.atomistic.config.deepmd_input import Section
from runner.domains.atomistic.families.deepmd.reader import DeepmdReader
from runner.domains.atomistic.families.deepmd.writer import (
    OF_EMBEDDING,
    PLAIN_TABLE,
    DeepmdWriter,
    Node,
    header,
    pick,
)
from runner.domains.atomistic.graph import Tensors

OF_ATTENTION = ("scaling_factor", "normalize", "temperature")
OF_DPA1 = ("tebd_dim", "tebd_input_mode", "smooth_type_embedding", "concat_output_tebd", "attn", "attn_layer")
LAYER_NORM = {"trainable_ln": True, "ln_eps": 1e-5}


class Dpa1Reader(DeepmdReader):
    """Reads the descriptors se_atten and se_atten_v2."""

    block = "se_atten"
    renames = (
        (r"^descriptor\.se_atten\.filter_layers\.networks\.0\.layers", "descriptor.net"),
        (r"^descriptor\.se_atten\.filter_layers_strip\.networks\.0\.layers", "descriptor.strip"),
        (r"^descriptor\.se_atten\.dpa1_attention\.attention_layers", "descriptor.blocks"),
        (r"\.attention_layer\.in_proj", ".qkv"),
        (r"\.attention_layer\.out_proj", ".out"),
        (r"\.attn_layer_norm", ".norm"),
    )
    presets: ClassVar = {
        "dpa1_v2": {"tebd_input_mode": "strip", "smooth_type_embedding": True, "set_davg_zero": False}
    }

    def descriptor_options(self, declared: Any, descriptor: Section) -> Recipe:
        options = super().descriptor_options(declared, descriptor)
        if descriptor.take("stripped_type_embedding"):
            options["tebd_input_mode"] = "strip"
        return options

    def weights(self, tensors: Tensors, rules: Any) -> Tensors:
        if rules.options.types_empty_slots:
            raise InputError(
                "with model.descriptor.set_davg_zero=false and no smooth, stripped type embedding, its "
                "energy in DeePMD-kit depends on the order of the atoms. Convert its input and train anew."
            )
        return super().weights(tensors, rules)


class Dpa1Writer(DeepmdWriter):
    """Writes the descriptor dpa1."""

    def descriptor(self) -> tuple[Node, Node]:
        options, descriptor = self.options, self.model.descriptor
        if options.types_empty_slots:
            problem = "with model.set_davg_zero=false and no smooth, stripped type embedding"
            raise InputError(f"DeePMD-kit cannot express DPA-1 {problem}. Use format=lammps.")
        settings, parts = self.common("dpa1")
        settings |= (
            pick(options, (*OF_EMBEDDING, *OF_ATTENTION, *OF_DPA1, "attn_dotr")) | PLAIN_TABLE | LAYER_NORM
        )
        settings |= {"sel": self.rules.slots.tolist(), "attn_mask": False}
        sizes = {"nnei": descriptor.num_slots, "embed_dim": options.neuron[-1], "hidden_dim": options.attn}
        sizes |= {
            "dotr": options.attn_dotr,
            "do_mask": False,
            **pick(options, OF_ATTENTION),
            **self.precision,
        }

        def attention(block: Any) -> Node:
            maps = {"in_proj": self.linear(block.qkv), "out_proj": self.linear(block.out)}
            inner = sizes | maps | {"num_heads": 1, "bias": True, "smooth": options.smooth_type_embedding}
            norm = header("LayerNorm", 1) | {"eps": block.norm.eps, "trainable": True, **self.precision}
            norm |= {"@variables": {"w": block.norm.weight, "b": block.norm.bias}}
            return sizes | LAYER_NORM | {"attention_layer": inner, "attn_layer_norm": norm}

        blocks = {
            "layer_num": options.attn_layer,
            "attention_layers": list(map(attention, descriptor.blocks)),
        }
        parts |= {"attention_layers": header("NeighborGatedAttention", 1) | sizes | LAYER_NORM | blocks}
        parts |= {"ntypes": self.num_types, "spin": None, "embeddings": self.embeddings([descriptor.net])}
        if descriptor.strip:
            parts["embeddings_strip"] = self.embeddings([descriptor.strip])
        parts["type_embedding"] = self.table(descriptor.type_embedding, self.names)
        return settings | {"sel": descriptor.num_slots}, settings | parts | self.environment()
