"""The moments network.

Each pair contributes the product of learnt functions of its distance and the spherical harmonics of its
direction. The sums over an atom's pairs are its *moments*. Products of moments that no rotation changes
describe the atom, and a fitting net turns them into its energy.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.domains.atomistic.families.moments.harmonics import Harmonics
from runner.domains.atomistic.families.moments.options import MomentsOptions
from runner.domains.atomistic.families.moments.radial import Radial
from runner.domains.atomistic.graph import BatchGraph, GraphRules
from runner.domains.atomistic.model import AtomicModel, Features
from runner.domains.atomistic.model.derivatives import ForForces
from runner.domains.atomistic.model.heads import HEADS, Head
from runner.domains.precision import full_precision

SPIN_SOFTENING = 0.5
"""A spin model takes √(r² + this²) for a distance r in Å, since a companion may sit on its atom."""
TYPE_WIDTH = 8
SCALAR_SCALE, MIXED_SCALAR_SCALE, MIXED_SCALE = 0.25, 0.1, 0.5
"""These bring the moments of condensed matter to about 1. Those of degree 0 are largest: nothing cancels."""


class Products(nn.Module):
    """Forms the products of two, three and four moments that no rotation changes.

    The moments are mixed into three sets of functions on the sphere, f, g and h, with `channels` each. The
    invariants are the overlaps ⟨f, h⟩, ⟨fg, h⟩ and ⟨fg, fg⟩, within each degree.
    """

    degree_scales: Tensor

    def __init__(self, options: MomentsOptions) -> None:
        super().__init__()
        degrees, width = options.max_degree + 1, options.radial_width
        self.channels, self.width = options.channels, 3 * degrees * options.channels
        self.weight = nn.Parameter(torch.randn(degrees, width, 3 * options.channels) / math.sqrt(width))
        scales = torch.tensor([MIXED_SCALAR_SCALE] + [MIXED_SCALE] * options.max_degree)
        self.register_buffer("degree_scales", scales[:, None], persistent=False)

    def forward(self, moments: Tensor, harmonics: Harmonics) -> Features:
        """Returns the invariants and the vectors of f, given (centres, harmonics, radial_width) moments."""
        sums = harmonics.degree_sums
        weights = sums.T @ (self.weight.flatten(1) * self.degree_scales)
        mixed = moments.transpose(0, 1) @ weights.unflatten(1, self.weight.shape[1:])
        # Bounded functions keep the products from exploding in matter that is denser than the data.
        mixed = mixed * (1 + mixed.square().sum(0)).rsqrt()
        f, g, h = mixed.unflatten(2, (3, -1)).movedim(2, 0).flatten(2)
        fg = harmonics.product(f, g)
        overlaps = (sums @ torch.cat([f * h, fg * h, fg * fg], 1)).view(3 * len(sums), -1, self.channels)
        return Features(overlaps.transpose(0, 1).flatten(1), mixed[1:4, :, : self.channels].transpose(0, 1))


class MomentDescriptor(nn.Module):
    """Sums each centre's moments, and forms their invariants."""

    def __init__(self, rules: GraphRules, options: MomentsOptions) -> None:
        super().__init__()
        self.rcut = options.rcut
        self.softening = 0.0 if rules.spin_scale is None else SPIN_SOFTENING
        self.radial = Radial(options, rules.num_node_types)
        self.harmonics = Harmonics(options.max_degree)
        self.products = Products(options)
        self.type_embedding = nn.Embedding(len(rules.type_map), TYPE_WIDTH)
        self.width = options.radial_width + self.products.width + TYPE_WIDTH

    def forward(self, graph: BatchGraph, vectors: Tensor, shortcuts: bool) -> Features:
        """Returns the features. `shortcuts` allows a faster form of the same sums, without a Hessian."""
        slots = graph.pair_index.pairs
        centre_type = graph.node_type[: len(slots)]
        neighbour_type = functional.pad(graph.node_type.index_select(0, graph.neighbour), (0, 1))
        types = (
            centre_type[:, None].expand_as(slots).flatten(),
            neighbour_type.index_select(0, slots.flatten()),
        )
        sum_pairs = self._moments_with_slopes if shortcuts and vectors.requires_grad else self._moments
        with full_precision(vectors):
            return self.invariants(sum_pairs(graph, vectors, *types), centre_type)

    def invariants(self, moments: Tensor, types: Tensor) -> Features:
        """Returns the features, given the (centres, harmonics, radial_width) moments and (centres,) types."""
        products, vectors = self.products(moments, self.harmonics)
        parts = [SCALAR_SCALE * moments[:, 0], products, self.type_embedding(types)]
        return Features(torch.cat(parts, 1), vectors)

    def _geometry(self, graph: BatchGraph, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the distance and the (3, all slots) direction in each slot. Empty slots lie too far."""
        slots = graph.pair_index.pairs.flatten().expand(3, -1)
        in_slots = functional.pad(vectors, (0, 1), value=self.rcut).gather(1, slots)
        distances = (in_slots.square().sum(0) + self.softening**2).clamp_min(1e-12).sqrt()
        return distances, in_slots / distances

    def _moments(self, graph: BatchGraph, vectors: Tensor, *types: Tensor) -> Tensor:
        """Returns the (centres, harmonics, radial_width) moments, given the two types of each slot."""
        shape = graph.pair_index.pairs.shape
        distances, directions = self._geometry(graph, vectors)
        angular = self.harmonics(directions).unflatten(1, shape).transpose(0, 1)
        return angular @ self.radial(distances, *types).unflatten(0, shape)

    def _moments_with_slopes(self, graph: BatchGraph, vectors: Tensor, *types: Tensor) -> Tensor:
        """Computes the same moments, and writes their gradient out, so that forces take a few products."""
        shape = graph.pair_index.pairs.shape
        distances, directions = self._geometry(graph, vectors.detach())
        harmonics = self.harmonics(directions)
        radial = self.radial.with_slopes(distances, *types)
        hidden, slopes = radial.hidden.unflatten(0, shape), radial.hidden_slope.unflatten(0, shape)
        angular = (harmonics * radial.envelope).unflatten(1, shape).transpose(0, 1).contiguous()

        def pull_back(gradient: Tensor) -> Tensor:
            by_angular = (gradient @ hidden.mT).transpose(0, 1).flatten(1)
            along = ((gradient @ slopes.mT) * angular).sum(1).flatten()
            along = (along + (by_angular * harmonics).sum(0) * radial.envelope_slope) * radial.stretch
            across = self.harmonics.pull_back(by_angular, harmonics) * (radial.envelope / distances)
            by_slot = across + (along - (across * directions).sum(0)) * directions
            return functional.pad(by_slot, (0, 1)).gather(1, graph.pair_index.places.expand(3, -1))

        return ForForces.apply(vectors, angular @ hidden, pull_back)


class Moments(AtomicModel):
    """A fast potential that sees angles up to `max_degree`, and takes any number of neighbours."""

    options: MomentsOptions
    fitting: Head

    def __init__(self, **options: Any) -> None:
        super().__init__(MomentsOptions.parse(options))
        self.descriptor = MomentDescriptor(self.rules, self.options)
        head_class = HEADS[self.options.fitting.type or "ener"]
        self.fitting = head_class(self.rules, self.descriptor.width, self.options.channels, False)
        self.autocast_layers = [f"fitting.nets.*.{n}" for n in range(len(self.options.fitting.neuron))]

    def atomic_outputs(self, graph: BatchGraph, vectors: Tensor, shortcuts: bool) -> Tensor:
        return self.fitting(self.descriptor(graph, vectors, shortcuts), graph)
