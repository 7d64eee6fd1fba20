"""The model DPA-1, with type embeddings, one embedding net, and attention among neighbours."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.domains.atomistic.families.deepmd.model import DeepmdModel, Environment, contract, to_slots
from runner.domains.atomistic.families.deepmd.slots import SlotRules
from runner.domains.atomistic.families.dpa1.options import Dpa1Options
from runner.domains.atomistic.graph import BatchGraph
from runner.domains.atomistic.model import EmbeddingNet, Features, Linear, embedding_table
from runner.domains.precision import full_precision

LOGIT_SHIFT = 20.0
"""Smooth attention fades a logit to minus this at the cut-off."""


class Neighbourhood(NamedTuple):
    """The geometry that all attention blocks share."""

    fade: Tensor
    """(centres, slots, slots) wₐw_b."""
    gate: Tensor
    """(centres, slots, slots) the factor on the softmax; 0 for an empty slot."""
    log_count: Tensor
    """(centres, 1, slots) logarithm of how many slots each column stands for in the softmax."""
    is_overfull: Tensor | None
    """(centres, 1, 1) where the first column stands for minus that many; None if that cannot happen."""


class Attention(nn.Module):
    """One block of gated attention among the neighbours of each centre."""

    def __init__(self, options: Dpa1Options) -> None:
        super().__init__()
        self.normalize, self.smooth = options.normalize, options.smooth_type_embedding
        self.gain = options.temperature or (options.attn * options.scaling_factor) ** -0.5
        self.qkv = Linear(options.neuron[-1], 3 * options.attn)
        self.out = Linear(options.attn, options.neuron[-1])
        self.norm = nn.LayerNorm(options.neuron[-1])

    def forward(self, embedded: Tensor, around: Neighbourhood) -> Tensor:
        parts = self.qkv(embedded).unflatten(-1, (3, -1))
        query, key, value = (functional.normalize(parts, dim=-1) if self.normalize else parts).unbind(-2)
        logits = ((self.gain * query) @ key.mT).to(around.gate.dtype)
        if self.smooth:
            logits = (logits + LOGIT_SHIFT) * around.fade - LOGIT_SHIFT
        shares = (logits + around.log_count).softmax(-1)
        if around.is_overfull is not None:
            shares = shares / (1 - 2 * shares[..., :1] * around.is_overfull)
        attended = (shares * around.gate) @ value
        return self.norm(embedded + self.out(attended))


class Dpa1Descriptor(nn.Module):
    """Embeds each slot with its types, applies the attention blocks, and contracts the result."""

    def __init__(self, rules: SlotRules) -> None:
        super().__init__()
        self.options = options = cast(Dpa1Options, rules.options)
        self.num_slots = int(rules.slots.sum())
        self.width = options.neuron[-1] * options.axis_neuron
        if options.concat_output_tebd:
            self.width += options.tebd_dim
        self.environment = Environment(rules)
        self.type_embedding = embedding_table(rules.num_node_types, options.tebd_dim)

        def embedding_net(inputs: int) -> EmbeddingNet:
            return EmbeddingNet([inputs, *options.neuron], options.activation_function, options.resnet_dt)

        code_width = options.tebd_dim * (1 if options.type_one_side else 2)
        is_stripped = options.tebd_input_mode == "strip"
        self.net = embedding_net(1 if is_stripped else 1 + code_width)
        self.strip = embedding_net(code_width) if is_stripped else None
        self.blocks = nn.ModuleList(Attention(options) for _ in range(options.attn_layer))

    def forward(self, graph: BatchGraph, vectors: Tensor, shortcuts: bool = False) -> Features:
        """Returns the features. There is no faster form, so `shortcuts` changes nothing."""
        rows = self.environment(graph, vectors)
        weighted = rows.values * (graph.pair_index.multiplicity / self.num_slots)
        columns = [rows.values[:1], weighted, rows.switch[None], vectors / rows.distances]
        radial, weighted, switch, directions = to_slots(torch.cat(columns), graph).split([1, 4, 1, 3], -1)
        is_filled = graph.pair_index.table < graph.num_real_pairs

        embedded = self._embed(graph, radial, switch, is_filled)
        if self.blocks:
            around = self._neighbourhood(switch, directions, is_filled)
            for block in self.blocks:
                embedded = block(embedded, around)
        with full_precision(weighted):
            features = contract(weighted.mT @ embedded.to(weighted.dtype), self.options.axis_neuron)
        if not self.options.concat_output_tebd:
            return features
        own_code = self.type_embedding(graph.node_type[: len(graph.pair_index.table)])
        return features._replace(invariant=torch.cat([features.invariant, own_code], 1))

    def _embed(self, graph: BatchGraph, radial: Tensor, switch: Tensor, is_filled: Tensor) -> Tensor:
        """Returns the (centres, slots, M) embeddings. An empty slot has a neighbour code of zero."""
        table = self.type_embedding.weight
        codes = functional.pad(table, (0, 0, 0, 1))
        neighbour_type = graph.node_type[graph.neighbour][
            graph.pair_index.table.clamp_max(len(graph.neighbour) - 1)
        ]
        code_ids = torch.where(is_filled, neighbour_type, len(table))
        if not self.options.type_one_side:
            code_ids = code_ids + len(codes) * graph.node_type[: len(graph.pair_index.table), None]
            centre_codes = table[:, None].expand(-1, len(codes), -1)
            codes = torch.cat([codes.expand(len(table), -1, -1), centre_codes], -1).flatten(0, 1)
        if self.strip is None:
            return self.net(torch.cat([radial, functional.embedding(code_ids, codes)], -1))
        modulation = functional.embedding(code_ids, self.strip(codes))
        if self.options.smooth_type_embedding:
            modulation = modulation * switch
        return self.net(radial) * (1 + modulation)

    def _neighbourhood(self, switch: Tensor, directions: Tensor, is_filled: Tensor) -> Neighbourhood:
        filled = is_filled[:, None].to(switch.dtype)
        fade = switch * switch.mT
        gate = fade if self.options.smooth_type_embedding else filled * filled.mT
        if self.options.attn_dotr:
            with full_precision(directions):
                gate = gate * (directions @ directions.mT)
        # Column 0 is the stand-in for all empty slots, which only the smooth softmax includes. It also keeps
        # the softmax of an atom without neighbours finite.
        num_filled = filled.sum(-1, keepdim=True)
        stand_in = self.num_slots - num_filled if self.options.smooth_type_embedding else num_filled == 0
        counts = torch.cat([stand_in.to(filled.dtype).abs(), filled[..., 1:]], -1)
        may_overflow = self.options.keep_all_neighbours is not False and self.options.smooth_type_embedding
        return Neighbourhood(fade, gate, counts.log(), stand_in < 0 if may_overflow else None)


class Dpa1(DeepmdModel):
    """DeePMD-kit's se_atten and se_atten_v2."""

    def __init__(self, **options: Any) -> None:
        super().__init__(Dpa1Options.parse(options), Dpa1Descriptor)
