"""The model DPA-3, whose layers update the features of atoms, edges and angles from each other."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.contracts import OptionError
from runner.domains.atomistic.data.charges import CHARGES, MULTIPLICITIES
from runner.domains.atomistic.families.deepmd.model import DeepmdModel, Environment
from runner.domains.atomistic.families.dpa3.edges import EdgeRules, Edges
from runner.domains.atomistic.families.dpa3.options import Dpa3Options
from runner.domains.atomistic.graph import BatchGraph
from runner.domains.atomistic.model import Features, Linear, embedding_table, lengths, switch
from runner.domains.atomistic.model.activations import ActivationFunction, activation_named
from runner.domains.atomistic.model.recompute import recomputing
from runner.domains.precision import full_precision


class Geometry(NamedTuple):
    """The indices and weights that all layers share. The weights include the switches and the divisors."""

    centre: Tensor
    neighbour: Tensor
    edge_weights: Tensor
    """(edges, 1)"""
    table: Tensor
    """(nodes, most edges) each node's edges, padded with edge 0."""
    directions: Tensor
    """(nodes, 3, most edges) their weighted directions, padded with zeros."""
    short: Tensor
    """(short edges,): the index of each among all edges."""
    first: Tensor
    """(angles,): each angle's short edge ij. `second` has its short edge ik."""
    second: Tensor
    angle_weights: Tensor
    """(angles, 1)"""

    def moments(self, values: Tensor, rows: Tensor) -> Tensor:
        """Returns Σ direction ⊗ value as (nodes, 3, width).

        `rows` picks a row of `values` for each of `table`.
        """
        gathered = values.index_select(0, rows.flatten()).view(*rows.shape, values.shape[1])
        return self.directions @ gathered


class RepFlowLayer(nn.Module):
    """Updates the features n of the nodes, e of the edges and a of the angles.

    A linear map of a concatenation is taken block by block, each on the atoms or edges that it belongs to.
    """

    def __init__(self, options: Dpa3Options) -> None:
        super().__init__()
        self.options = options
        n, e, a = options.n_dim, options.e_dim, options.a_dim
        self.node_self_mlp, self.node_sym_linear = Linear(n, n), Linear(options.axis_neuron * (e + n), n)
        self.node_edge_linear = Linear(2 * n + e, options.n_multi_edge_message * n)
        self.edge_self_linear = Linear(2 * n + e, e)
        self.n_residual = self._gates(2 + options.n_multi_edge_message, n)
        self.e_residual = self._gates(1 + options.update_angle, e)
        self.a_residual = self._gates(options.update_angle, a)
        if options.update_angle:
            node, edge = options.compressed_widths
            self.edge_angle_linear1, self.edge_angle_linear2 = Linear(a + node + 2 * edge, e), Linear(e, e)
            self.angle_self_linear = Linear(a + node + 2 * edge, a)
            if options.a_compress_rate and not options.a_compress_use_split:
                self.a_compress_n_linear = Linear(n, node, False)
                self.a_compress_e_linear = Linear(e, edge, False)

    def _gates(self, count: int, width: int) -> nn.ParameterList:
        """Returns the trainable factors of `count` updates, or none if the updates are not gated."""
        draw = torch.randn if self.options.update_residual_init == "norm" else torch.ones
        if self.options.update_style != "res_residual":
            count = 0
        return nn.ParameterList(self.options.update_residual * draw(width) for _ in range(count))

    def forward(
        self, n: Tensor, e: Tensor, a: Tensor, around: Geometry, phi: ActivationFunction, wanted: str
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the new n, e and a. Of the last two, only those whose letter is in `wanted` are updated."""

        def from_edges() -> Tensor:
            return phi(self._of_edges(self.edge_self_linear, n, e, around))

        def new_angles() -> Tensor:
            return self._updated(
                a, [phi(self._of_angles(self.angle_self_linear, n, e, a, around))], self.a_residual
            )

        if self.options.sequential_update:
            e = self._updated(e, [from_edges()], self.e_residual[:1])
            a = new_angles()
            e = self._updated(e, [self._from_angles(n, e, a, around, phi)], self.e_residual[1:])
            return self._updated(n, self._node_updates(n, e, around, phi), self.n_residual), e, a
        new_n = self._updated(n, self._node_updates(n, e, around, phi), self.n_residual)
        new_e = e
        if "e" in wanted:
            updates = [from_edges()]
            if self.options.update_angle:
                updates.append(self._from_angles(n, e, a, around, phi))
            new_e = self._updated(e, updates, self.e_residual)
        if "a" in wanted and self.options.update_angle:
            a = new_angles()
        return new_n, new_e, a

    def _updated(self, x: Tensor, updates: Sequence[Tensor], gates: Any) -> Tensor:
        """Adds updates to the features `x`, in the way that `update_style` names."""
        if self.options.update_style == "res_avg":
            return sum(updates, x) / math.sqrt(len(updates) + 1)
        if self.options.update_style == "res_incr":
            return x + sum(updates) / math.sqrt(len(updates))
        for gate, update in zip(gates, updates, strict=True):
            x = torch.addcmul(x, gate, update.to(x.dtype))
        return x

    def _node_updates(self, n: Tensor, e: Tensor, around: Geometry, phi: ActivationFunction) -> list[Tensor]:
        """Returns the nodes' updates: from themselves, from their invariants, and from each message."""
        moments = around.moments(e, around.table), around.moments(n, around.neighbour[around.table])
        invariants = [(each[..., : self.options.axis_neuron].mT @ each).flatten(1) / 3 for each in moments]
        messages = phi(self._of_edges(self.node_edge_linear, n, e, around)) * around.edge_weights
        received = _sum_by(messages, around.centre, len(n)).split(n.shape[1], 1)
        return [phi(self.node_self_mlp(n)), phi(self.node_sym_linear(torch.cat(invariants, 1))), *received]

    def _of_edges(self, linear: Linear, n: Tensor, e: Tensor, around: Geometry) -> Tensor:
        """Returns linear(nᵢ, nⱼ, eᵢⱼ) for each edge."""
        centre, other, edge = linear.weight.split([n.shape[1], n.shape[1], e.shape[1]], 1)
        result = functional.linear(e, edge).add_(
            functional.linear(n, centre, linear.bias).index_select(0, around.centre)
        )
        return result.add_(functional.linear(n, other).index_select(0, around.neighbour))

    def _of_angles(self, linear: Linear, n: Tensor, e: Tensor, a: Tensor, around: Geometry) -> Tensor:
        """Returns linear(aᵢⱼₖ, nᵢ, eᵢₖ, eᵢⱼ) for each angle, from the compressed features."""
        node, edge = self.options.compressed_widths
        e = e.index_select(0, around.short)
        if hasattr(self, "a_compress_n_linear"):
            n, e = self.a_compress_n_linear(n), self.a_compress_e_linear(e)
        angle, centre, second, first = linear.weight.split([a.shape[1], node, edge, edge], 1)
        of_centre = functional.linear(n[:, :node], centre, linear.bias).index_select(
            0, around.centre[around.short]
        )
        result = functional.linear(a, angle)
        result.add_((functional.linear(e[:, :edge], first) + of_centre).index_select(0, around.first))
        return result.add_(functional.linear(e[:, :edge], second).index_select(0, around.second))

    def _from_angles(
        self, n: Tensor, e: Tensor, a: Tensor, around: Geometry, phi: ActivationFunction
    ) -> Tensor:
        """Returns the edges' update from their angles."""
        messages = phi(self._of_angles(self.edge_angle_linear1, n, e, a, around)) * around.angle_weights
        received = _sum_by(messages, around.first, len(around.short))
        linear = self.edge_angle_linear2
        if not self.options.smooth_edge_update:
            return phi(linear(e.index_copy(0, around.short, received)))
        return phi(linear.bias).expand_as(e).index_copy(0, around.short, phi(linear(received)).to(e.dtype))


def _sum_by(rows: Tensor, groups: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, rows.shape[1]).index_add_(0, groups, rows)


class Dpa3Descriptor(nn.Module):
    """Embeds the types, edges and angles, and applies the layers."""

    recomputes = False

    def __init__(self, rules: EdgeRules) -> None:
        super().__init__()
        self.options = options = rules.options
        self.width = options.n_dim * (1 + options.concat_output_tebd)
        self.divisors = [
            count / options.sel_reduce_factor for count in (int(rules.slots[0]), rules.short_slots)
        ]
        self.environment = Environment(rules)
        self.type_embedding = embedding_table(rules.num_node_types, options.n_dim)
        if options.add_chg_spin_ebd:
            self.chg_embedding = embedding_table(len(CHARGES), options.n_dim)
            self.spin_embedding = embedding_table(len(MULTIPLICITIES), options.n_dim)
            self.mix_cs_mlp = Linear(2 * options.n_dim, options.n_dim)
        self.edge_embd = Linear(1, options.e_dim)
        self.angle_embd = Linear(1, options.a_dim, False) if options.update_angle else nn.Identity()
        self.blocks = nn.ModuleList(RepFlowLayer(options) for _ in range(options.nlayers))

    def forward(
        self, graph: BatchGraph, vectors: Tensor, shortcuts: bool = False, is_scalar: bool = False
    ) -> Features:
        """Returns the features. With `shortcuts` they have no third derivative.

        If the head `is_scalar`, it needs no equivariant features, which spares the last update of the edges.
        """
        options = self.options
        phi = activation_named(options.activation_function, shortcuts)
        with full_precision(vectors):
            around, radial, cosines = self._geometry(graph, vectors)
            code = self._codes(graph, phi)
            n, e, a = phi(code), self.edge_embd(radial[:, None]), self.angle_embd(cosines[:, None])
        e = e if options.edge_init_use_dist else phi(e)
        with recomputing(self.blocks, self.recomputes and shortcuts):
            for depth, block in enumerate(self.blocks):
                # An update is skipped if no later layer, and not the head, reads its result.
                wanted = "ea"[: len(self.blocks) - depth - is_scalar]
                n, e, a = block(n, e, a, around, phi, wanted)
        centres = slice(sum(graph.centres_of_type))
        invariant = torch.cat([n, code], 1) if options.concat_output_tebd else n
        with full_precision(vectors):
            return Features(
                invariant[centres], n[:0] if is_scalar else around.moments(e, around.table)[centres]
            )

    def _codes(self, graph: BatchGraph, phi: ActivationFunction) -> Tensor:
        """Returns each node's type embedding, with that of its frame's charge and spin added."""
        codes = self.type_embedding(graph.node_type)
        if not self.options.add_chg_spin_ebd:
            return codes
        charge, multiplicity = graph.inputs["charge_spin"].T
        both = torch.cat([self.chg_embedding(charge), self.spin_embedding(multiplicity)], 1)
        return codes + phi(self.mix_cs_mlp(both)).index_select(0, graph.node_frame)

    def _switch(self, distances: Tensor, start: float, end: float) -> Tensor:
        if self.options.use_exp_switch:
            return torch.exp(-torch.exp(20 * (distances / start - 1)))
        return switch(distances, start, end)

    def _geometry(self, graph: BatchGraph, vectors: Tensor) -> tuple[Geometry, Tensor, Tensor]:
        """Returns the `Geometry`, and the scalar input of each edge and of each angle."""
        options = self.options
        edge_divisor, angle_divisor = self.divisors
        table, is_filled, short, first, second = _indices(graph.pair_index)
        distances = lengths(vectors)
        deviations = self.environment.std[graph.node_type[graph.centre]]
        weights = self._switch(distances, options.rcut_smth, options.rcut)
        protected = distances + self.environment.protection
        scale = (weights / protected).square() / (deviations[:, 1] * math.sqrt(edge_divisor))
        directions = (vectors * scale).T.index_select(0, table.flatten()).view(*table.shape, 3)
        directions = directions * is_filled[..., None]
        near = distances.index_select(0, short)
        units = vectors.T.index_select(0, short) / (near[:, None] + 1e-6)
        cosines = (units.index_select(0, first) * units.index_select(0, second)).sum(1)
        fades = self._switch(near, options.a_rcut_smth, options.a_rcut)[:, None] / angle_divisor**0.25
        around = Geometry(
            graph.centre,
            graph.neighbour,
            weights[:, None] / edge_divisor,
            table,
            directions.mT,
            short,
            first,
            second,
            fades.index_select(0, first) * fades.index_select(0, second),
        )
        radial = distances if options.edge_init_use_dist else weights / (protected * deviations[:, 0])
        return around, radial, cosines * ((1 - 1e-6) / math.sqrt(math.pi))


def _indices(edges: Edges) -> tuple[Tensor, ...]:
    """Returns `Geometry.table`, the mask of its real entries, the short edges, and each angle's two."""
    starts, counts, short_counts = edges.by_node
    columns = torch.arange(edges.most_edges, device=starts.device)
    is_filled = columns < counts[:, None]
    node, place = _runs(short_counts, edges.num_short)
    first, other_place = _runs(short_counts[node], edges.num_angles)
    table = (starts[:, None] + columns) * is_filled
    second = first - place[first] + other_place
    return table, is_filled, starts[node] + place, first, second


def _runs(counts: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Returns, for each member of runs with these lengths, its run and its place in it."""
    numbers, ends = torch.arange(total, device=counts.device), counts.cumsum(0)
    run = torch.searchsorted(ends, numbers, right=True)
    return run, numbers - (ends - counts)[run]


class Dpa3(DeepmdModel):
    """DeePMD-kit's dpa3."""

    def __init__(self, **options: Any) -> None:
        super().__init__(Dpa3Options.parse(options), Dpa3Descriptor)
        self.autocast_layers.remove("descriptor.blocks")  # A bias is also used on its own there.

    def describe(self, graph: BatchGraph, vectors: Tensor, shortcuts: bool) -> Features:
        return self.descriptor(graph, vectors, shortcuts, self.fitting.is_scalar)

    def compile(self, mode: str = "default") -> None:  # type: ignore[override]
        raise OptionError("training.compile", "true", "model=dpa3 cannot be compiled. Set it to false.")
