"""A model's rules about types and neighbours, which the host applies before the model sees a frame.

A *node* is an atom or, in a spin model, an atom's companion, whose type is the atom's plus the type count.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runner.base.errors import suggest
from runner.contracts import OptionError
from runner.domains.atomistic.data.frames import Field
from runner.domains.atomistic.options.models import ModelOptions, SeAOptions

SPIN_PROTECTION = 0.01  # Å; a companion may sit on its atom.


class TypeRules:
    def __init__(self, options: ModelOptions) -> None:
        if options.type_map is None:
            raise OptionError("model.type_map", None, "is needed to build a model without its data.")
        self.options = options
        self.type_map = options.type_map
        self.rcut = options.rcut
        self.blocks_by_type = isinstance(options, SeAOptions)
        self.spin_scale = self._spin_scale()
        """(types,) Å/μB and 0 where not magnetic; None without spin."""
        copies = 1 if self.spin_scale is None else 2
        self.num_node_types = copies * len(self.type_map)
        self.protection = options.env_protection or (SPIN_PROTECTION if copies == 2 else 0.0)

        self.has_output = np.arange(self.num_node_types) < len(self.type_map)
        self.has_output[[self.type_index("atom_exclude_types", t) for t in options.atom_exclude_types]] = (
            False
        )
        self.emptied = np.tile(self._pair_table("pair_exclude_types"), (copies, copies))
        """(node types, node types): pairs whose slot counts as empty."""
        self.silenced = np.tile(self._pair_table("exclude_types"), (copies, copies))
        """(node types, node types): pairs that fill a slot and add nothing."""
        if self.spin_scale is not None:
            idle = len(self.type_map) + np.flatnonzero(self.spin_scale == 0)
            self.emptied[idle, :] = self.emptied[:, idle] = True

    @property
    def slots(self) -> np.ndarray:
        """(blocks,) slots of each atom: a block for each node type, or one for all."""
        sel = self.options.sel
        if isinstance(sel, str):
            raise OptionError("model.sel", sel, "must be given as numbers to build a model without its data.")
        if not np.sum(sel):
            raise OptionError("model.sel", sel, "leaves no slot for any neighbour.")
        if not self.blocks_by_type:
            return np.array([np.sum(sel)])
        return np.resize(self.per_type("sel", sel), self.num_node_types)

    def inputs(self) -> list[Field]:
        """The arrays that the model reads besides the geometry."""
        fitting = self.options.fitting
        default = tuple(fitting.default_fparam) if fitting.default_fparam else None
        fields = [
            Field("fparam", False, fitting.numb_fparam or 0, required=True, default=default),
            Field("aparam", True, fitting.numb_aparam or 0, required=True),
            Field("spin", True, 0 if self.spin_scale is None else 3, required=True),
        ]
        return [field for field in fields if field.width]

    def neighbour_settings(self) -> dict[str, Any]:
        """What the neighbour lists depend on."""
        scale = None if self.spin_scale is None else self.spin_scale.tolist()
        return {"type_map": self.type_map, "rcut": self.rcut, "spin_scale": scale}

    def type_index(self, key: str, name: int | str) -> int:
        if isinstance(name, int) and 0 <= name < len(self.type_map):
            return name
        if name in self.type_map:
            return self.type_map.index(str(name))
        raise OptionError(f"model.{key}", name, f"not a type of the model. {suggest(name, self.type_map)}")

    def per_type(self, key: str, values: float | Sequence[float]) -> np.ndarray:
        """(types,) from one value for all types or one for each."""
        if np.ndim(values) and np.size(values) != len(self.type_map):
            raise OptionError(f"model.{key}", values, f"needs one entry for each of {self.type_map}.")
        return np.broadcast_to(values, len(self.type_map)).copy()

    def _pair_table(self, key: str) -> np.ndarray:
        table = np.zeros((len(self.type_map),) * 2, dtype=bool)
        for pair in getattr(self.options, key):
            first, second = (self.type_index(key, name) for name in pair)
            table[first, second] = table[second, first] = True
        return table

    def _spin_scale(self) -> np.ndarray | None:
        spin = self.options.spin
        if spin.use_spin is None:
            return None
        magnetic = self.per_type("spin.use_spin", spin.use_spin)
        scale = np.zeros(len(magnetic))
        if np.size(spin.virtual_scale) == magnetic.sum():
            scale[magnetic] = spin.virtual_scale
        else:
            scale[magnetic] = self.per_type("spin.virtual_scale", spin.virtual_scale)[magnetic]
        if not scale[magnetic].all():
            raise OptionError("model.spin.virtual_scale", spin.virtual_scale, "is 0 for a magnetic type.")
        return scale
