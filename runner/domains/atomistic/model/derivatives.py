"""Computes forces, virials and Hessians from the energy's gradient with respect to the pair vectors."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.domains.atomistic.graph import BatchGraph, Tensors

HESSIAN_ROWS_AT_ONCE = 64

PullBack = Callable[[Tensor], Tensor]
"""Carries a gradient back through a function: its transposed Jacobian."""


class ForForces(torch.autograd.Function):
    """Attaches `values` to `vectors` for one backward pass, the one for forces.

    The later pass is for the weights, on which the geometry does not depend; it goes on to `values` alone.
    """

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, values: Tensor, pull_back: PullBack) -> Tensor:
        ctx.pull_back = pull_back
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        pull_back, ctx.pull_back = ctx.pull_back, None
        return pull_back and pull_back(gradient), gradient, None


def derive_outputs(
    gradient: Tensor, vectors: Tensor, graph: BatchGraph, wanted: Collection[str], is_training: bool
) -> Tensors:
    """Returns the forces and the other `wanted` derivatives, given the (3, pairs) gradient by `vectors`.

    A spin model also gets `force_mag`, which is −∂E/∂spin in eV/μB.
    """
    on_nodes = node_forces(gradient, graph)
    outputs = {"force": atom_forces(on_nodes, graph)}
    if "companion_node" in graph.inputs:
        outputs["force_mag"] = (
            on_nodes.index_select(0, graph.inputs["companion_node"]) * graph.inputs["spin_scale"]
        )
    if "virial" in wanted:
        outputs["virial"] = virials(gradient, vectors, on_nodes, graph)
    if "atom_virial" in wanted:
        outputs["atom_virial"] = atom_virials(gradient, vectors, on_nodes, graph)
    if "hessian" in wanted:
        outputs["hessian"] = hessians(outputs["force"], vectors, graph, is_training)
    return outputs


def node_forces(gradient: Tensor, graph: BatchGraph) -> Tensor:
    """Returns the (..., nodes, 3) forces, given the (..., 3, pairs) gradient."""
    zeros = gradient.new_zeros(*gradient.shape[:-1], len(graph.node_type))
    as_centre = zeros.scatter_add(-1, graph.centre.expand_as(gradient), gradient)
    return (as_centre - zeros.scatter_add(-1, graph.neighbour.expand_as(gradient), gradient)).mT


def atom_forces(on_nodes: Tensor, graph: BatchGraph) -> Tensor:
    """Returns the (..., atoms, 3) forces in eV/Å. A companion moves with its atom."""
    forces = on_nodes.index_select(-2, graph.atom_node)
    if "companion_node" in graph.inputs:
        forces = forces + on_nodes.index_select(-2, graph.inputs["companion_node"])
    return forces


def virials(gradient: Tensor, vectors: Tensor, on_nodes: Tensor, graph: BatchGraph) -> Tensor:
    """Returns −∂E/∂strain in eV, as (frames, 9)."""
    by_pair = (gradient[:, None] * vectors.detach()).flatten(0, 1)
    by_node = by_pair.new_zeros(9, len(on_nodes)).scatter_add(1, graph.centre.expand_as(by_pair), by_pair)
    total = by_pair.new_zeros(len(graph.sizes) + 1, 9).index_add(0, graph.node_frame, by_node.T)[:-1]
    if "companion_node" in graph.inputs:
        # Strain leaves the spins alone, but the pair vectors include the companions' offsets.
        on_companions = on_nodes.index_select(0, graph.inputs["companion_node"])
        offsets = graph.inputs["companion_offset"]
        total = total.index_add(
            0, graph.atom_frame, (on_companions[:, :, None] * offsets[:, None]).flatten(1)
        )
    return -total


def atom_virials(gradient: Tensor, vectors: Tensor, on_nodes: Tensor, graph: BatchGraph) -> Tensor:
    """Returns the (atoms, 9) virials in eV. The two ends of a pair share its virial equally, as in LAMMPS."""
    halves = (gradient[:, None] * vectors.detach()).flatten(0, 1).T / 2
    by_node = halves.new_zeros(len(on_nodes), 9).index_add(0, graph.centre, halves)
    by_node = by_node.index_add(0, graph.neighbour, halves)
    total = by_node[graph.atom_node]
    if (companions := graph.inputs.get("companion_node")) is not None:
        moments = on_nodes[companions][:, :, None] * graph.inputs["companion_offset"][:, None]
        total = total + by_node[companions] + moments.flatten(1)
    return -total


def hessians(forces: Tensor, vectors: Tensor, graph: BatchGraph, create_graph: bool) -> Tensor:
    """Returns the Hessians in eV/Å², as (frames, (3 × largest frame)²) and padded with zeros.

    One backward pass gives a row of every frame's Hessian.
    """
    by_frame = _pad_frames(forces, graph).sum(0)

    def differentiate(pick: Tensor) -> Tensor:
        return torch.autograd.grad(by_frame, vectors, pick, retain_graph=True, create_graph=create_graph)[0]

    picks = torch.eye(len(by_frame), dtype=forces.dtype, device=forces.device)
    gradients = torch.vmap(differentiate, chunk_size=HESSIAN_ROWS_AT_ONCE)(picks)
    return _pad_frames(atom_forces(node_forces(gradients, graph), graph), graph).flatten(1)


def _pad_frames(vectors: Tensor, graph: BatchGraph) -> Tensor:
    """Turns (..., atoms, 3) into (frames, ..., 3 × largest frame)."""
    parts = [part.flatten(-2) for part in vectors.split(graph.sizes, dim=-2)]
    return torch.stack([functional.pad(part, (0, 3 * max(graph.sizes) - part.shape[-1])) for part in parts])
