"""The rules about types and pairs that the host applies before a model sees a frame.

A *node* is an atom or, in a spin model, an atom's companion, whose type is the atom's plus the number of
types. A *centre* is a node that has an output.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from runner.base.errors import suggest
from runner.contracts import Arrays, OptionError
from runner.domains.atomistic.config.models import ModelOptions
from runner.domains.atomistic.data import Field, Frame, FrameReader
from runner.domains.atomistic.graph.graphs import PairIndex


class Pairs(NamedTuple):
    """The ordered pairs of one frame's nodes, sorted by centre and then by the neighbour's type."""

    types: np.ndarray
    """(nodes,)"""
    centre: np.ndarray
    neighbour: np.ndarray
    vectors: np.ndarray
    """(3, pairs) from centre to neighbour in Å, float64: exact however far the atoms lie from the cell."""
    image: np.ndarray
    """(pairs,) the neighbour's column of `shifts`."""
    shifts: np.ndarray
    """(3, images) in cells."""

    def distances(self) -> np.ndarray:
        """Returns the (pairs,) lengths in Å."""
        return np.sqrt(np.einsum("ap,ap->p", self.vectors, self.vectors))

    def shortest(self, num_types: int) -> np.ndarray:
        """Returns the (types, types) shortest distances in Å, with infinity where no such pair occurs."""
        table, types = np.full(num_types**2, np.inf), self.types.astype(np.intp)
        np.fmin.at(table, (types * num_types)[self.centre] + types[self.neighbour], self.distances())
        return table.reshape(num_types, num_types)

    def select(self, keep: np.ndarray) -> Self:
        """Returns the pairs that a mask or a list of indices picks."""
        kept = {name: getattr(self, name)[..., keep] for name in ("centre", "neighbour", "vectors", "image")}
        return self._replace(**kept)

    def without(self, table: np.ndarray) -> Self:
        """Returns the pairs that a (centre type, neighbour type) table of flags does not mark."""
        if not table.any():
            return self
        return self.select(~table[self.types[self.centre], self.types[self.neighbour]])


class PairRuns(NamedTuple):
    """The pairs of a whole batch, as `build_graph` hands them to `GraphRules.index_pairs`.

    The pairs of one centre in one block are consecutive, and are called a run. Nodes are in the order of the
    frames here, followed by those that only pad the batch.
    """

    rows: np.ndarray
    """(3, nodes × blocks): each run's first neighbour, first image and centre."""
    counts: np.ndarray
    """(nodes, blocks): the length of each run."""
    tallies: np.ndarray
    """(nodes, any): what `GraphRules.select_pairs` has counted besides, without the padding nodes."""
    order: np.ndarray
    """(nodes,): the nodes in the model's order."""
    centres: np.ndarray
    """(centres,): the nodes that have an output, in that order."""
    far_image: int
    """The number of an image beyond the cut-off, for pairs that must contribute nothing."""
    num_spare_pairs: int
    """How many pairs the model's `Padding` asks to have added."""
    widths: np.ndarray
    """(blocks,): room for the longest run in each block."""


class GraphRules:
    """Decides which nodes and pairs a model gets, in which order, and what is measured of them in the data.

    This base class keeps every pair within the cut-off, and the atoms in their order. A family that needs
    something else returns a subclass from `Family.neighbours`.
    """

    merges: ClassVar[dict[str, Callable[..., np.ndarray]]] = {"nodes": np.add, "pairs": np.add}
    """For each key that `measure` returns, the function that joins the values of two sets of frames."""
    trains_with_wall: ClassVar[bool] = False
    """Whether the wall reaches into the bonds, so that the network learns only what the wall leaves."""

    def __init__(self, options: ModelOptions) -> None:
        if options.type_map is None:
            raise OptionError("model.type_map", None, "is needed to build a model without its data.")
        self.options = options
        self.type_map = options.type_map
        self.rcut = options.rcut
        self.spin_scale = self._spin_scale()
        """(types,): a companion's distance in Å/μB, and 0 where not magnetic. None without spin."""
        copies = 1 if self.spin_scale is None else 2
        self.num_node_types = copies * len(self.type_map)

        self.has_output = np.arange(self.num_node_types) < len(self.type_map)
        excluded = [self.type_index("atom_exclude_types", name) for name in options.atom_exclude_types]
        self.has_output[excluded] = False
        lone = np.array([self.type_index("vacuum_energies", n) for n in options.vacuum_energies or ()], int)
        self.lone_types = lone[self.has_output[lone]]
        """Each batch gets an isolated atom of these types, whose output is subtracted from theirs."""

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

    def cost(self, pairs: Pairs) -> float:
        """Estimates the memory that a pass over a frame takes, as a number of pairs."""
        return len(pairs.centre)

    def interacting(self) -> np.ndarray:
        """Returns the (types, types) mask of the pairs that see each other and both have an output."""
        has_output = self.has_output[: len(self.type_map)]
        return np.outer(has_output, has_output)

    def order(self, types: np.ndarray) -> np.ndarray:
        """Returns the permutation that brings nodes of these types into the model's order, centres first."""
        return np.argsort(~self.has_output[types], kind="stable")

    def inputs(self) -> list[Field]:
        """Returns the arrays that the model reads besides the geometry."""
        fitting = self.options.fitting
        default = tuple(fitting.default_fparam) if fitting.default_fparam else None
        fields = [
            Field("fparam", False, fitting.numb_fparam or 0, required=True, default=default),
            Field("aparam", True, fitting.numb_aparam or 0, required=True),
            Field("spin", True, 0 if self.spin_scale is None else 3, required=True),
        ]
        return [field for field in fields if field.width]

    def reader(self, fields: Sequence[Field]) -> FrameReader:
        """Returns a reader of frames in the model's types, with these arrays."""
        return FrameReader(self.type_map, fields, self.has_output)

    def encode_inputs(
        self, frames: Sequence[Frame], centre_atom: np.ndarray, centre_frame: np.ndarray
    ) -> Arrays:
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
        """Returns all that `measure` depends on, as JSON data, for the key in the statistics cache.

        A subclass that measures anything else must add to it, or it could be handed another family's survey.
        """
        scale = None if self.spin_scale is None else self.spin_scale.tolist()
        return {"type_map": self.type_map, "rcut": self.rcut, "spin_scale": scale}

    def type_index(self, key: str, name: int | str) -> int:
        """Returns the index of a type that the option `key` gives by name or by index."""
        if isinstance(name, int) and 0 <= name < len(self.type_map):
            return name
        if name in self.type_map:
            return self.type_map.index(str(name))
        raise OptionError(f"model.{key}", name, f"not a type of the model. {suggest(name, self.type_map)}")

    def per_type(self, key: str, values: float | Sequence[float]) -> np.ndarray:
        """Returns (types,) values from the option `key`, which gives one for all types or one for each."""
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
            raise OptionError(
                "model.spin.virtual_scale", spin.virtual_scale, "must be above 0 for each magnetic type."
            )
        return scale
