"""Evaluates a `MomentForm` on the CPU through tables, in loops that Numba compiles."""

from typing import TYPE_CHECKING, Any

import torch

from runner.base.errors import import_extra

if TYPE_CHECKING:
    from runner.domains.atomistic.fused.potential import FusedPotential


def fuse(model: Any) -> "FusedPotential | None":
    """Returns the fast form of a potential, or None if it has none, or is not in float32 on the CPU."""
    form = model.family.moment_form
    if form is None or model.rules.spin_scale is not None:
        return None
    # A subclass from outside the family's folder may compute another energy than the form does.
    if type(model).__module__.rpartition(".")[0] != form.__module__.rpartition(".")[0]:
        return None
    if not (model.unit.is_cpu and model.unit.dtype == torch.float32):
        return None
    import_extra("numba", "atomistic")
    from runner.domains.atomistic.fused.potential import FusedPotential  # Numba is slow to import.

    return FusedPotential(model)
