"""Evaluates a `MomentForm` on the CPU through tables, in loops that Numba compiles."""

from typing import TYPE_CHECKING, Any

import torch

from runner.base.errors import import_extra

if TYPE_CHECKING:
    from runner.domains.atomistic.fused.potential import FusedPotential


def fuse(model: Any) -> "FusedPotential | None":
    """Returns the fast form of a potential, or None if it has none, or is not in float32 on the CPU."""
    has_form = model.family.moment_form is not None and model.rules.spin_scale is None
    if not (has_form and model.unit.is_cpu and model.unit.dtype == torch.float32):
        return None
    import_extra("numba", "atomistic")
    from runner.domains.atomistic.fused.potential import FusedPotential  # Numba is slow to import.

    return FusedPotential(model)
