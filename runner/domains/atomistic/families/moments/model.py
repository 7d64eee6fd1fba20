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

from runner.domains.atomistic.families.deepmd.model import ForForces
from runner.domains.atomistic.families.moments.harmonics import Harmonics
from runner.domains.atomistic.families.moments.options import MomentsOptions
from runner.domains.atomistic.graph import BatchGraph, GraphRules
from runner.domains.atomistic.model import AtomicModel, Features
from runner.domains.atomistic.model.heads import HEADS, Head
from runner.domains.precision import full_precision

SPIN_SOFTENING = 0.5
"""In Å. A spin model takes √(r² + this²) for a distance, since a companion may sit on its atom."""


class Radial(nn.Module):
    """The learnt functions of a pair's distance and types. They fall smoothly to zero at the cut-off."""

    frequencies: Tensor

    def __init__(self, options: MomentsOptions, num_types: int) -> None:
        super().__init__()
        self.rcut, self.num_types, width = options.rcut, num_types, options.radial_width
        self.linear = nn.Linear(options.num_basis, width, bias=False)
        self.pair_bias = nn.Parameter(options.x.get("pb", 0.5) * torch.randn(num_types, num_types, width))
        self.register_buffer("frequencies", torch.arange(1, options.num_basis + 1) * (math.pi / self.rcut), False)

    def _before_activation(self, basis: Tensor, centre_type: Tensor, neighbour_type: Tensor) -> Tensor:
        bias = self.pair_bias.flatten(0, 1).index_select(0, centre_type * self.num_types + neighbour_type)
        return torch.addmm(bias, basis.T, self.linear.weight.T)

    def envelope(self, distances: Tensor) -> Tensor:
        """Returns the (pairs,) factor that falls from 1 to 0, with two continuous derivatives."""
        u = (distances / self.rcut).clamp_max(1)
        return 1 - u**5 * (21 + u * (15 * u - 35))

    def _hidden(self, distances: Tensor, centre_type: Tensor, neighbour_type: Tensor) -> Tensor:
        basis = torch.sin(self.frequencies[:, None] * distances) * (2 / distances)
        return functional.silu(self._before_activation(basis, centre_type, neighbour_type))

    def forward(self, distances: Tensor, centre_type: Tensor, neighbour_type: Tensor) -> Tensor:
        """Returns the (pairs, radial_width) values, given (pairs,) distances in Å and types."""
        return self._hidden(distances, centre_type, neighbour_type) * self.envelope(distances)[:, None]

    def with_slopes(self, distances: Tensor, centre_type: Tensor, neighbour_type: Tensor) -> tuple[Tensor, ...]:
        """Returns the (pairs, radial_width) values without the envelope, the envelope, and the slopes of both."""
        phases = self.frequencies[:, None] * distances
        basis = phases.sin() * (2 / distances)
        basis_slopes = (phases.cos() * (2 * self.frequencies[:, None]) - basis) / distances
        inputs = self._before_activation(basis, centre_type, neighbour_type)
        hidden, slopes = _SiluWithSlopes.apply(inputs, basis_slopes.T @ self.linear.weight.T)
        u = (distances / self.rcut).clamp_max(1)
        return hidden, self.envelope(distances), slopes, (u * u * (1 - u)).square() * (-105 / self.rcut)


class _SiluWithSlopes(torch.autograd.Function):
    """Computes SiLU(z) and its slope SiLU′(z) z′. Autograd would take twice as many passes over memory."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, z_slope: Tensor) -> tuple[Tensor, Tensor]:
        sigmoid = z.sigmoid()
        values = z * sigmoid
        first = torch.lerp(values, z.new_ones(()), sigmoid)
        ctx.save_for_backward(z_slope, sigmoid, values, first)
        return values, first * z_slope

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, by_values: Tensor, by_slopes: Tensor) -> tuple[Tensor, Tensor]:
        z_slope, sigmoid, values, first = ctx.saved_tensors
        second = (first * 2).sub_(values)
        second.addcmul_(second, sigmoid, value=-1)  # SiLU″ = (1 − σ)(2 SiLU′ − SiLU)
        return second.mul_(z_slope).mul_(by_slopes).addcmul_(by_values, first), by_slopes * first


class MomentDescriptor(nn.Module):
    """Sums each centre's moments, and forms their invariants."""

    scale: Tensor

    def __init__(self, rules: GraphRules) -> None:
        super().__init__()
        options: Any = rules.options
        self.x = x = options.x
        self.rcut, self.channels = options.rcut, options.channels
        self.softening = 0.0 if rules.spin_scale is None else SPIN_SOFTENING
        self.radial = Radial(options, rules.num_node_types)
        self.harmonics = Harmonics(options.max_degree)
        degrees, width = options.max_degree + 1, options.radial_width
        self.mix = nn.Parameter(torch.randn(degrees, width, 3 * self.channels) / math.sqrt(width) * x.get("mix", 1))
        self.type_embedding = nn.Embedding(len(rules.type_map), 8)
        self.register_buffer("scale", torch.ones(()))
        self.g = int(x.get("gram", 0))
        self.width = width + 8 + degrees * self.channels * int(x.get("order", 3)) + options.max_degree * self.g**2

    def forward(self, graph: BatchGraph, vectors: Tensor, shortcuts: bool) -> Features:
        """Returns the features. `shortcuts` allows a faster form of the same sums, without a Hessian."""
        with full_precision(vectors):
            slots = graph.pair_index.pairs
            centre_type = graph.node_type[: len(slots)]
            neighbour_type = functional.pad(graph.node_type.index_select(0, graph.neighbour), (0, 1))
            types = centre_type[:, None].expand_as(slots).flatten(), neighbour_type.index_select(0, slots.flatten())
            method = self._moments_with_slopes if shortcuts and vectors.requires_grad else self._moments
            return self.invariants(method(graph, vectors, *types), centre_type)

    def _geometry(self, graph: BatchGraph, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the distance and the (3, all slots) direction in each slot. An empty one is out of reach."""
        in_slots = functional.pad(vectors, (0, 1), value=self.rcut).gather(
            1, graph.pair_index.pairs.flatten().expand(3, -1)
        )
        distances = (in_slots.square().sum(0) + self.softening**2).clamp_min(1e-12).sqrt()
        return distances, in_slots / distances

    def _moments(self, graph: BatchGraph, vectors: Tensor, *types: Tensor) -> Tensor:
        """Returns the (centres, harmonics, radial_width) moments."""
        shape = graph.pair_index.pairs.shape
        distances, directions = self._geometry(graph, vectors)
        angular = self.harmonics(directions).unflatten(1, shape).transpose(0, 1)
        return angular @ self.radial(distances, *types).unflatten(0, shape)

    def _moments_with_slopes(self, graph: BatchGraph, vectors: Tensor, *types: Tensor) -> Tensor:
        """Computes the same moments, and writes their gradient out, so that forces take a few products."""
        shape = graph.pair_index.pairs.shape
        distances, directions = self._geometry(graph, vectors.detach())
        harmonics = self.harmonics(directions)
        values, envelope, slopes, envelope_slope = self.radial.with_slopes(distances, *types)
        values, slopes = values.unflatten(0, shape), slopes.unflatten(0, shape)
        angular = (harmonics * envelope).unflatten(1, shape).transpose(0, 1).contiguous()

        def pull_back(gradient: Tensor) -> Tensor:
            by_angular = (gradient @ values.mT).transpose(0, 1).flatten(1)
            along = ((gradient @ slopes.mT) * angular).sum(1).flatten()
            along = along + (by_angular * harmonics).sum(0) * envelope_slope
            across = self.harmonics.pull_back(by_angular, harmonics) * (envelope / distances)
            by_slot = across + (along - (across * directions).sum(0)) * directions
            return functional.pad(by_slot, (0, 1)).gather(1, graph.pair_index.places.expand(3, -1))

        return ForForces.apply(vectors, angular @ values, pull_back)

    def invariants(self, moments: Tensor, types: Tensor) -> Features:
        """Returns the features, given the (centres, harmonics, radial_width) moments and (centres,) types."""
        x = self.x
        sums, count = self.harmonics.degree_sums, len(moments)
        moments = moments.transpose(0, 1)
        weights = (sums.T @ self.mix.flatten(1)).unflatten(1, self.mix.shape[1:])
        s0 = x.get("s0", 0.1)
        scale = torch.where(sums[0] > 0, s0, x.get("s1", 0.5))[:, None, None]
        mixed = moments @ (weights * scale)
        if x.get("sat"):
            mixed = mixed * (1 + mixed.square().sum(0) / x["sat"]).rsqrt()
        first, second, third = mixed.unflatten(2, (3, -1)).movedim(2, 0).flatten(2)
        product = self.harmonics.product(first, second)
        order = int(x.get("order", 3))
        terms = [first * third, product * third, product * product][:order] if not x.get("sq") else [first * second, product * third, product * product, third * third][:order]
        products = sums @ torch.cat(terms, 1)
        products = products.view(-1, count, self.channels).transpose(0, 1).flatten(1)
        parts = [moments[0] * x.get("s00", 0.25), products, self.type_embedding(types)]
        if self.g:
            for n in range(1, len(sums)):
                a = mixed[n * n : (n + 1) ** 2, :, : self.g].transpose(0, 1)
                parts.append((a.mT @ a).flatten(1))
        invariant = torch.cat(parts, 1)
        return Features(invariant, mixed[[3, 1, 2], :, : self.channels].transpose(0, 1))


class Moments(AtomicModel):
    """A fast potential that sees angles up to `max_degree`, and takes any number of neighbours."""

    options: MomentsOptions
    fitting: Head

    def __init__(self, **options: Any) -> None:
        super().__init__(MomentsOptions.parse(options))
        self.descriptor = MomentDescriptor(self.rules)
        head_class = HEADS[self.options.fitting.type or "ener"]
        self.fitting = head_class(self.rules, self.descriptor.width, self.options.channels, False)

    def atomic_outputs(self, graph: BatchGraph, vectors: Tensor, shortcuts: bool) -> Tensor:
        return self.fitting(self.descriptor(graph, vectors, shortcuts), graph)
