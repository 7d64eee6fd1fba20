"""The base class of the formats whose frames each have their own atoms and labels."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runner.base.errors import import_extra
from runner.contracts import Arrays, InputError, beat
from runner.domains.atomistic.data.conventions import ReadOptions, numbers
from runner.domains.atomistic.data.frames import FrameEntries, FrameKind, FrameSet, StoredFrame

GEOMETRY = ("species", "coord", "box", "pbc", "properties", "Z")


def read_unpacked(path: Path, size: int = -1) -> bytes:
    """Returns the first `size` bytes of a file, or all. It unpacks a file that ends in .gz, .bz2 or .xz."""
    formats = import_extra("ase.io.formats", "atomistic")
    try:
        with formats.open_with_compression(str(path), "rb") as file:
            return bytes(file.read(size))
    except Exception as error:  # Each compression raises errors of its own.
        raise InputError(f"{path}: cannot be unpacked or read ({error}). Copy it again.") from None


class ListedSet(FrameSet):
    """A set whose frames must be listed by one pass over them.

    A subclass implements `stored`. Its constructor passes the `catalogue` of all frames, which it may cache,
    to `adopt`.
    """

    def __init__(self, path: str, reading: ReadOptions) -> None:
        self.path, self.reading, self.stored_as = path, reading, reading.stored_as
        self.tells_charges = reading.charge_and_spin

    def stored(self, index: int) -> FrameEntries:
        """Returns all entries of a frame, with its geometry, and in the file's units."""
        raise NotImplementedError

    def place(self) -> str:
        return str(Path(self.path).resolve())

    def factors(self, keys: Mapping[str, Any]) -> dict[str, float]:
        """Returns the factors that turn the arrays of a frame with these keys into eV and Å."""
        return self.reading.factors({key: values.flat[0] for key, values in keys.items() if values.size == 1})

    def catalogue(self, frames: Iterable[FrameEntries]) -> dict[str, Any]:
        """Returns the frames' type names, array names, sizes and kinds, as JSON data."""
        names: dict[str, None] = {}
        kind_index: dict[tuple[str, ...], int] = {}
        kinds: list[FrameKind] = []
        stored_names: dict[str, str | None] = {}
        sizes, kind_of = [], []
        for index, frame in enumerate(frames):
            beat()
            for stored in (*frame.keys, *frame.columns):
                if stored not in stored_names:
                    stored_names[stored] = self.reading.name(stored)
            labels = [v for key, v in frame.keys.items() if stored_names[key] == "config_type"]
            config_type = " ".join(map(str, labels[0].flat)) if labels and self.reading.conventions else ""
            signature = (config_type, *frame.keys, *frame.columns)
            if signature not in kind_index:
                kind_index[signature] = len(kinds)
                kinds.append(
                    FrameKind(config_type, list(self._arrays(frame, index, ()).keys() - {"species", "pbc"}))
                )
            symbols = self._symbols(frame, index)
            names |= dict.fromkeys(symbols)
            sizes.append(len(symbols))
            kind_of.append(kind_index[signature])
        if not sizes:
            raise InputError(f"{self.path}: holds no frames.")
        listed = [[kind.config_type, sorted(kind.arrays)] for kind in kinds]
        return {"names": list(names), "stored": stored_names, "sizes": sizes, "kinds": listed, "of": kind_of}

    def adopt(self, catalogue: Mapping[str, Any]) -> None:
        """Sets the attributes of a `FrameSet` from a `catalogue`."""
        self.names, self.stored_names = catalogue["names"], catalogue["stored"]
        self._type_of = {name: index for index, name in enumerate(catalogue["names"])}
        self.num_types, self.sizes = len(self._type_of), np.array(catalogue["sizes"])
        self._kinds = [FrameKind(*kind) for kind in catalogue["kinds"]], np.array(catalogue["of"])
        kinds, kind_of = self._kinds
        firsts = np.unique(kind_of, return_index=True)[1].tolist()
        # In reverse order, so that the earliest frame wins.
        self.first_with = {
            n: i for kind, i in zip(kinds[::-1], firsts[::-1], strict=True) for n in kind.arrays
        }

    def kinds(self) -> tuple[Sequence[FrameKind], np.ndarray]:
        return self._kinds

    def load(self, index: int, names: Collection[str]) -> StoredFrame:
        frame = self.stored(index)
        arrays = self._arrays(frame, index, names)
        types = np.array([self._type_of[name] for name in self._symbols(frame, index)])
        flags = [str(flag).lower() for flag in np.ravel(arrays.pop("pbc", "box" in arrays))]
        if len(flags) not in (1, 3) or not set(flags) <= {"t", "true", "1", "f", "false", "0"}:
            raise InputError(f'{self.path}, frame {index}: pbc must be three flags, such as "T T F".')
        arrays.pop("species", None)
        return StoredFrame(types, tuple(flag[0] in "t1" for flag in flags * (3 // len(flags))), arrays)

    def other_entries(self, index: int) -> FrameEntries:
        frame = self.stored(index)
        factors = self.factors(frame.keys)

        def without_geometry(group: Arrays) -> Arrays:
            named = ((stored, self.reading.name(stored), values) for stored, values in group.items())
            return {
                stored: numbers(values) * factors[name] if name in factors else values
                for stored, name, values in named
                if name not in GEOMETRY and not (factors and stored.lower().endswith(("unit", "units")))
            }

        return FrameEntries(*map(without_geometry, frame))

    def _arrays(self, frame: FrameEntries, index: int, names: Collection[str]) -> Arrays:
        """Returns a frame's entries under our names, those in `names` as numbers in eV and Å."""
        try:
            arrays = self.reading.arrays(frame, names, self.factors(frame.keys))
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.path}, frame {index}: {error}.") from None
        return {name: values for name, values in arrays.items() if name not in ("properties", "Z")}

    def _symbols(self, frame: FrameEntries, index: int) -> list[str]:
        """Returns each atom's type name, from the column `species` or else from `Z`."""
        named = {self.reading.name(stored): values for stored, values in frame.columns.items()}
        if "coord" not in named or not named.keys() & {"species", "Z"}:
            raise InputError(f"{self.path}, frame {index}: Properties must declare species and pos.")
        if "species" in named:
            return named["species"][:, 0].tolist()
        symbols = {
            str(n): name for n, name in enumerate(import_extra("ase.data", "atomistic").chemical_symbols)
        }
        found = list(map(str, named["Z"].flat))
        if unknown := set(found) - symbols.keys():
            raise InputError(f"{self.path}, frame {index}: {min(unknown)} is not an atomic number.")
        return [symbols[number] for number in found]
