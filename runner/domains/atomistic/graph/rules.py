"""A model's rules about types and neighbours, which the host applies before the model sees a frame.

A *node* is an atom or, in a spin model, an atom's companion, whose type is the atom's plus the type count.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from runner.base.errors import suggest
from runner.contracts import Arrays, OptionError
from runner.domains.atomistic.config.models import ModelOptions
from runner.domains.atomistic.data.frames import Field, Frame
from runner.domains.atomistic.graph.graphs import PairIndex
from runner.domains.atomistic.graph.pairs import PairRuns, Pairs


class GraphRules:
    """Decides which nodes and pairs a model gets, in which order, and what is measured of them in the data.

    This base class keeps every pair within the cut-off, and the atoms in their order. A family that needs
    something else returns a subclass from `Family.neighbours`.
    """

    merges: ClassVar[dict[str, Callable[..., np.ndarray]]] = {"nodes": np.add, "pairs": np.add}
    """For each key that `measure` returns, the function that joins the values of two sets of frames."""

    def __init__(self, options: ModelOptions) -> None:
        if options.type_map is None:
            raise OptionError("model.type_map", None, "is needed to build a model without its data.")
        self.options = options
        self.type_map = options.type_map
        self.rcut = options.rcut
        self.spin_scale = self._spin_scale()
        """(types,) Å/μB and 0 where not magnetic; None without spin."""
        copies = 1 if self.spin_scale is None else 2
        self.num_node_types = copies * len(self.type_map)

        self.has_output = np.arange(self.num_node_types) < len(self.type_map)
        excluded = [self.type_index("atom_exclude_types", name) for name in options.atom_exclude_types]
        self.has_output[excluded] = False
        lone = np.array([self.type_index("vacuum_energies", n) for n in options.vacuum_energies or ()], int)
        self.lone_types = lone[self.has_output[lone]]
        """Those of which each batch gets a lone atom, whose output is subtracted from all of its type."""

    def select_pairs(self, pairs: Pairs) -> tuple[Pairs, np.ndarray, np.ndarray]:
        """Returns the pairs of a frame that the model takes, their (nodes, blocks) counts, and tallies.

        A block is a group of one centre's pairs; here there is just one. The tallies are any further
        (nodes, any) integers that `index_pairs` needs. The result is cached for each frame.
        """
        counts = np.bincount(pairs.centre, minlength=len(pairs.types))[:, None]
        return pairs, counts, counts[:, :0]

    def index_pairs(self, runs: PairRuns) -> tuple[np.ndarray, np.ndarray, PairIndex | None]:
        """Returns the lengths and rows of a batch's runs, and the family's own index of the pairs, if any.

        A subclass may append rows, which `PairIndex.expand` gets back for each pair. It may also append runs
        of pairs that are not real, whose ends are then the run's first neighbour and image.
        """
        return runs.counts.ravel(), runs.rows, None

    def order(self, types: np.ndarray) -> np.ndarray:
        """The model's order of the nodes."""
        return np.arange(len(types))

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

    def encode_inputs(
        self, frames: Sequence[Frame], centre_atom: np.ndarray, centre_frame: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Returns the arrays for `BatchGraph.inputs`, given the atom and the frame of each centre."""
        inputs = {}
        for field in self.inputs():
            if field.name != "spin":
                rows = np.concatenate([frame.arrays[field.name] for frame in frames])
                inputs[field.name] = rows[centre_atom if field.per_atom else centre_frame]
        if self.spin_scale is not None:
            scale = np.concatenate([self.spin_scale[frame.types, None] for frame in frames])
            inputs["companion_offset"] = scale * np.concatenate([frame.arrays["spin"] for frame in frames])
            inputs["spin_scale"] = scale
        return inputs

    def measure(self, pairs: Pairs) -> Arrays:
        """Returns the statistics of one frame's geometry that `Family.size` needs, from all its pairs."""
        nodes = np.bincount(pairs.types, minlength=self.num_node_types)
        return {"nodes": nodes, "pairs": np.array([len(pairs.centre)])}

    def cache_key(self) -> dict[str, Any]:
        """Returns all that `measure` depends on, as JSON data, for the key in the statistics cache."""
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
