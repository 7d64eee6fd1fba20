"""Frames as files store them, and as models take them: checked, typed by the model's map, and unpadded."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from runner.base.heartbeat import beat
from runner.contracts import Arrays, InputError

Periodic = tuple[bool, ...]

PER_ATOM = re.compile(r"coord|force(?!_weight).*|spin|aparam|drdq|atom_.*")
SMALLEST_CELL_HEIGHT = 0.01  # Å
SMALLEST_ATOM_VOLUME = 0.01  # Å³


class Field(NamedTuple):
    """An array that a model or loss reads: `width` numbers for each atom, or for the whole frame."""

    name: str
    per_atom: bool
    width: int
    required: bool = False
    default: float | tuple[float, ...] | None = None


HESSIAN = Field("hessian", False, 0)
"""The Hessian's width, (3N)², differs from frame to frame."""


class StoredFrame(NamedTuple):
    """One frame as its set holds it, in eV and Å but unchecked."""

    types: np.ndarray
    """(atoms,) indices into the set's names; −1 is padding."""
    periodic: Periodic
    arrays: Arrays
    """`coord`, `box` if periodic, and others, in any shape."""


WEIGHTS = [Field(f"{name}_weight", False, 1) for name in ("frame", "energy", "force", "virial")]
"""The factors on the loss of a whole frame, and on that of one of its labels."""


class FrameKind(NamedTuple):
    """What some frames of a set have in common: their `config_type`, and the names of their arrays."""

    config_type: str
    arrays: Sequence[str]


class FrameEntries(NamedTuple):
    """What a file says of one frame, under the file's own names."""

    keys: Arrays
    """The values that belong to the whole frame."""
    columns: Arrays
    """The (atoms, width) values that belong to each atom."""


class FrameSet(ABC):
    """Frames that are stored together. Each file format has a subclass."""

    path: str
    names: list[str] | None
    """The name of each type; None if the files give only numbers."""
    num_types: int
    sizes: np.ndarray
    """(frames,): the number of real atoms in each."""
    first_with: dict[str, int]
    """For each array, the first frame that has it."""
    stored_as: Mapping[str, str] = {}
    """The names that the user gave for arrays in these files."""
    stored_names: Mapping[str, str | None] = {}
    """For each name in the files, our name of that array, or None if it is not read."""
    unconverged: Sequence[int] = ()
    """The frames whose calculation ran out of iterations."""
    doubt = ""
    """Says why the frames may be misread, if they may. `predict` then refuses them."""
    tells_charges = False
    """Whether `data.charge_and_spin` is on, so that a model may not ignore differences in `charge_spin`."""

    @abstractmethod
    def load(self, index: int, names: Collection[str]) -> StoredFrame:
        """Returns one frame, with at least those of the arrays `names` that it has."""

    def small_arrays(self) -> set[str]:
        """Returns the names of all arrays in the set, except the Hessian and the atoms' types."""
        return self.first_with.keys() - {"hessian", "real_atom_types"}

    def kinds(self) -> tuple[Sequence[FrameKind], np.ndarray]:
        """Returns the kinds of frames, and each frame's index into them."""
        return [FrameKind("", list(self.first_with))], np.broadcast_to(0, len(self.sizes))

    def other_entries(self, index: int) -> FrameEntries:
        """Returns all entries of a frame except its geometry, in eV and Å, for `predict` to pass on."""
        names = self.small_arrays()
        stored = self.load(index, names)
        arrays = {
            name: stored.arrays[name] for name in sorted(names - {"coord", "box"}) if name in stored.arrays
        }
        count, is_real = len(stored.types), stored.types >= 0
        columns = {
            name: np.reshape(arrays.pop(name), (count, -1))[is_real]
            for name in list(arrays)
            if PER_ATOM.fullmatch(name) and arrays[name].size % count == 0
        }
        return FrameEntries(arrays, columns)

    def check_numbers(self, type_map: Sequence[str]) -> None:
        """Raises an `InputError` if the types, which have no `names`, cannot be taken for those of a map."""
        return

    def locate(self, name: str) -> str:
        """Returns the path of the file that holds an array."""
        return self.path

    def place(self) -> str:
        """Returns a text that is equal for the same stored frames, whichever link led to them, or else ""."""
        return ""

    def copies(self) -> np.ndarray:
        """Returns how often each frame counts in training."""
        return np.ones(len(self.sizes))


class Sample(NamedTuple):
    """Points to a frame, so that only the arrays that the task needs are ever read."""

    frames: FrameSet
    number: int

    def where(self, array: str) -> str:
        """Returns the file and the number of the frame, for a message about one of its arrays."""
        return f"{self.frames.locate(array)}, frame {self.number}"

    def config_type(self) -> str:
        """Returns the frame's `config_type`, or "" if it has none."""
        kinds, kind_of = self.frames.kinds()
        return kinds[kind_of[self.number]].config_type


@dataclass(frozen=True, kw_only=True)
class Frame:
    """One checked frame, as a model takes it."""

    location: str
    """The file and the number of the frame, for messages."""
    types: np.ndarray
    """(atoms,) indices into the model's type map."""
    coord: np.ndarray
    """(atoms, 3) in Å."""
    box: np.ndarray
    """(3, 3) cell vectors as rows, in Å; ignored along axes that are not periodic."""
    periodic: Periodic
    arrays: Arrays = field(default_factory=dict)
    """float64, (atoms, width) or (1, width). A label that the frame lacks is absent."""
    key: Hashable | None = None
    """Identifies the geometry in the neighbour cache. A frame with None is never cached."""

    def weight(self, label: str) -> float:
        """Returns the factor on the loss of one of the frame's labels."""
        names = ("frame_weight", f"{label}_weight")
        return math.prod(self.arrays[name].item() for name in names if name in self.arrays)


class FrameReader:
    """Turns samples into checked frames. `has_output` tells which types of `type_map` carry atomic labels."""

    def __init__(self, type_map: Sequence[str], fields: Collection[Field], has_output: np.ndarray) -> None:
        self.type_map = list(type_map)
        self.fields = {field.name: field for field in fields}
        self.has_output = has_output

    def read(self, sample: Sample) -> Frame:
        """Loads and checks a frame. An `InputError` names the file and the frame of any mistake."""
        beat()
        stored = sample.frames.load(sample.number, self.fields)
        real = stored.types >= 0
        types = self._remap(sample, stored.types[real])
        if not self.has_output[types].any():
            raise InputError(
                f"{sample.where('type')}: has no atom with an output, since all are padding or in "
                "model.atom_exclude_types. Leave this frame out."
            )
        box = np.zeros((3, 3))
        if any(stored.periodic):
            box = self._array(sample, stored, Field("box", False, 9, required=True), types).reshape(3, 3)
            _check_cell(sample, box[list(stored.periodic)], len(types))
        arrays = {
            name: self._array(sample, stored, field, types)
            for name, field in self.fields.items()
            if name in stored.arrays or field.required or field.default is not None
        }
        frame = Frame(
            location=sample.where("coord"),
            types=types,
            coord=self._array(sample, stored, Field("coord", True, 3, required=True), types),
            box=box,
            periodic=stored.periodic,
            arrays=arrays,
            key=sample,
        )
        if any(field.name in arrays for field in WEIGHTS):
            self._drop_weightless(frame)
        return frame

    def _drop_weightless(self, frame: Frame) -> None:
        """Removes the labels of weight 0, which must not enter the output bias either."""
        if negative := [f.name for f in WEIGHTS if f.name in frame.arrays and frame.arrays[f.name] < 0]:
            raise InputError(f"{frame.location}: its {negative[0]} is negative. Give 0 or more.")
        for name, each in self.fields.items():
            is_label = not each.required and each.default is None and each not in WEIGHTS
            if is_label and not frame.weight(name):
                frame.arrays.pop(name, None)

    def _remap(self, sample: Sample, types: np.ndarray) -> np.ndarray:
        """Translates the set's type indices into the model's."""
        names = sample.frames.names
        if names is None:
            sample.frames.check_numbers(self.type_map)
        limit = len(self.type_map if names is None else names)
        if len(types) and types.max() >= limit:
            known = f"model.type_map={self.type_map}" if names is None else f"its type map {names}"
            raise InputError(f"{sample.where('type')}: type {types.max()} has no name in {known}.")
        if names is None:
            return types.astype(np.int64)
        indices = np.array([self.type_map.index(name) if name in self.type_map else -1 for name in names])
        unknown = types[indices[types] < 0]
        if len(unknown):
            raise InputError(
                f"{sample.where('type_map')}: the type '{names[unknown[0]]}' is not in "
                f"model.type_map={self.type_map}. Add it there, or leave these frames out."
            )
        return indices[types]

    def _array(self, sample: Sample, stored: StoredFrame, field: Field, types: np.ndarray) -> np.ndarray:
        """Returns one checked array, or its default, as float64 (atoms, width) or (1, width)."""
        if field.name not in stored.arrays:
            if field.default is None:
                raise InputError(
                    f"{sample.where(field.name)}: '{field.name}' is missing, but the model or the loss "
                    "needs it. Add it to the frame."
                )
            return np.full((len(types) if field.per_atom else 1, field.width), field.default)
        try:
            values: np.ndarray = np.array(stored.arrays[field.name], dtype=np.float64).ravel()
        except ValueError:
            raise InputError(f"{sample.where(field.name)}: '{field.name}' is not made of numbers.") from None
        rows = len(types) if field.per_atom else 1
        if len(types) == len(stored.types) and values.size == rows * field.width > 0:
            values = values.reshape(rows, -1)
        else:
            values = self._shape(sample, field, values, stored.types >= 0, self.has_output[types])
        if not np.isfinite(values).all():
            raise InputError(
                f"{sample.where(field.name)}: '{field.name}' holds NaN or infinity. Correct or remove the "
                "frame."
            )
        return values

    @staticmethod
    def _shape(
        sample: Sample, field: Field, values: np.ndarray, real: np.ndarray, has_output: np.ndarray
    ) -> np.ndarray:
        """Shapes an array that has padding atoms, is a Hessian, or has rows for some types only."""
        width = (3 * len(real)) ** 2 if field == HESSIAN else field.width
        rows = len(real) if field.per_atom else 1
        if values.size == rows * width:
            if field == HESSIAN:
                keep = real.repeat(3)
                return values.reshape(len(keep), -1)[keep][:, keep].reshape(1, -1)
            return values.reshape(rows, width)[real if field.per_atom else slice(None)]
        is_atomic_label = field.name.startswith("atom_")
        if is_atomic_label and values.size == has_output.sum() * width:
            # DeePMD-kit also allows rows for the labelled types only.
            every_atom = np.zeros((len(has_output), width))
            every_atom[has_output] = values.reshape(-1, width)
            return every_atom
        hint = " If only some types are labelled, list the others in model.atom_exclude_types."
        raise InputError(
            f"{sample.where(field.name)}: '{field.name}' has {values.size} numbers, but a frame of "
            f"{len(real)} atoms needs {rows * width}.{hint if is_atomic_label else ''}"
        )


def _check_cell(sample: Sample, vectors: np.ndarray, num_atoms: int) -> None:
    """Refuses periodic cell vectors that are singular, or leave no room for the atoms."""
    extents = np.linalg.svd(vectors, compute_uv=False)
    if extents.min() < SMALLEST_CELL_HEIGHT or extents.prod() < SMALLEST_ATOM_VOLUME * num_atoms:
        raise InputError(
            f"{sample.where('box')}: the cell {vectors.tolist()} is singular or has no room for its atoms. "
            'Give it in Å, or mark the system as not periodic (a file named nopbc; pbc="F F F" in XYZ).'
        )


def standard_name(stored: str, stored_as: Mapping[str, str]) -> str | None:
    """Returns our name of a stored array, or None if `stored_as` gives that name to another array."""
    for name, spelling in stored_as.items():
        if spelling == stored:
            return name
    name = "atom_" + stored.removeprefix("atomic_") if stored.startswith("atomic_") else stored
    return None if name in stored_as else name


class MemorySet(FrameSet):
    """Frames that are held in memory. `path` names them in messages."""

    def __init__(self, path: str, names: Sequence[str], frames: Sequence[StoredFrame]) -> None:
        self.path = path
        self.names = list(names)
        self.num_types = len(names)
        self.sizes = np.array([(frame.types >= 0).sum() for frame in frames])
        self.first_with = {name: i for i in reversed(range(len(frames))) for name in frames[i].arrays}
        self._frames = frames

    def load(self, index: int, names: Collection[str]) -> StoredFrame:
        return self._frames[index]
