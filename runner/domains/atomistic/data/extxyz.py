"""Extended XYZ: indexed once, then read a frame at a time. ASE parses the line of keys and values."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from runner.base.errors import import_extra
from runner.base.stamps import remembered
from runner.contracts import InputError, beat
from runner.domains.atomistic.data.frames import Frame, FrameSet, StoredFrame, standard_name

PROPERTIES = re.compile(r"""(?:^|\s)properties\s*=\s*["']?([^\s"']+)""", re.IGNORECASE)
KEY = re.compile(r"([^\s=\"]+)\s*=")
SPELLINGS = {
    "pos": "coord",
    "positions": "coord",
    "lattice": "box",
    "forces": "force",
    "virials": "virial",
    "energies": "atom_ener",
}
CASELESS = {*SPELLINGS, *SPELLINGS.values(), "species", "energy", "pbc", "stress", "properties"}
WRITTEN_AS = {"force": "forces", "atom_ener": "energies"}
ONLY_IN_XYZ = ("species", "pbc", "stress")
RIVALS = {"stress": "virial", "virial": "stress"}
FROM_VOIGT = [0, 5, 4, 5, 1, 3, 4, 3, 2]
"""ASE writes a stress that has another name as xx, yy, zz, yz, xz, xy."""


def usual_spelling(name: str) -> str:
    return SPELLINGS.get(name.lower(), name.lower()) if name.lower() in CASELESS else name


class XyzSet(FrameSet):
    """All frames of one file. They may differ in size, periodicity and labels."""

    def __init__(self, path: Path, stored_as: dict[str, str]) -> None:
        self.path, self.stored_as = str(path), stored_as
        self.stored_names: dict[str, str | None] = {}
        index = remembered(["xyz", stored_as], [path], self._index)
        self.offsets, self.sizes = np.array(index["offsets"]), np.array(index["sizes"])
        self.stored_names, self.first_with = dict(index["stored_names"]), index["first_with"]
        self._adopt(index["names"])

    def _adopt(self, names: list[str]) -> None:
        self.names, self.num_types = names, len(names)
        self._type_of = {name: index for index, name in enumerate(names)}

    def _index(self) -> dict[str, Any]:
        offsets: list[int] = []
        sizes: list[int] = []
        names: dict[str, None] = {}
        first_of_kind: dict[tuple[str, ...], int] = {}
        with Path(self.path).open("rb") as file:
            while line := file.readline():
                if line.strip():
                    beat()
                    offsets.append(file.seek(file.tell() - len(line)))
                    header, columns = self._split(file, len(sizes))
                    names |= dict.fromkeys(columns["species"][:, 0].tolist())
                    first_of_kind.setdefault((*KEY.findall(header), *columns), len(sizes))
                    sizes.append(len(columns["species"]))
        if not sizes:
            raise InputError(f"{self.path}: holds no frames.")
        self.offsets = np.array(offsets)
        self._adopt(list(names))
        first_with = {name: i for i in reversed(first_of_kind.values()) for name in self.load(i, ()).arrays}
        found = {"names": list(names), "stored_names": self.stored_names, "first_with": first_with}
        return found | {"offsets": offsets, "sizes": sizes}

    def place(self) -> str:
        return str(Path(self.path).resolve())

    def _name(self, stored: str) -> str | None:
        given = self.stored_as
        name = standard_name(stored if stored in given.values() else usual_spelling(stored), given)
        # Stress and virial are one label, so the one that the user named hides the other.
        if name and name not in given and RIVALS.get(name) in given:
            name = None
        self.stored_names[stored] = name
        return name

    def _split(self, file: BinaryIO, index: int) -> tuple[str, dict[str, np.ndarray]]:
        """The next frame's second line, and its columns as (atoms, width) arrays of words."""
        try:
            count = file.readline().decode("utf-8-sig").strip()
            if not count.isdecimal() or not 0 < int(count) < 2**31:
                raise ValueError(f"expected the number of atoms, found {count[:40]!r}")
            lines = [line.decode() for line in itertools.islice(file, int(count) + 1)]
            if len(lines) <= int(count):
                raise ValueError(f"the file ends before its {count} atoms")
            return lines[0].strip(), self._columns(lines[0], [line.split() for line in lines[1:]])
        except ValueError as error:
            raise InputError(f"{self.path}, frame {index}: not extended XYZ: {error}.") from None

    def _columns(self, header: str, rows: list[list[str]]) -> dict[str, np.ndarray]:
        declared = PROPERTIES.search(header)
        parts = (declared[1] if declared else "species:S:1:pos:R:3").split(":")
        widths = [int(width) for width in parts[2::3]]
        for atom, row in enumerate(rows):
            if len(row) != sum(widths):
                raise ValueError(f"atom {atom} has {len(row)} columns, but Properties declares {sum(widths)}")
        blocks = np.split(np.array(rows, dtype=object), np.cumsum(widths)[:-1], axis=1)
        columns = {
            name: block
            for stored, block in zip(parts[::3], blocks, strict=True)
            if (name := self._name(stored))
        }
        if not {"species", "coord"} <= columns.keys():
            raise ValueError("Properties must declare species and pos")
        return columns

    def load(self, index: int, names: Collection[str]) -> StoredFrame:
        with Path(self.path).open("rb") as file:
            file.seek(self.offsets[index])
            header, columns = self._split(file, index)
        types = np.array([self._type_of[name] for name in columns.pop("species")[:, 0]])
        try:
            arrays = self._parse_header(header) | columns
            periodic = _periodic(arrays.pop("pbc", np.array("box" in arrays)))
            stress = arrays.pop("stress", None)
            if stress is not None and "virial" not in arrays and "box" in arrays:
                if stress.size == 6:
                    stress = stress.ravel()[FROM_VOIGT]
                elif stress.size != 9 and "virial" in names:
                    raise ValueError(f"the stress has {stress.size} numbers, not 9 or 6")
                arrays["virial"] = -abs(np.linalg.det(arrays["box"].reshape(3, 3))) * stress.astype(float)
        except (ValueError, TypeError, IndexError) as error:
            raise InputError(f"{self.path}, frame {index}: its second line is malformed ({error}).") from None
        return StoredFrame(types, periodic, arrays)

    def _parse_header(self, header: str) -> dict[str, np.ndarray]:
        values = import_extra("ase.io.extxyz", "atomistic").key_val_str_to_dict(header)
        # ASE folds 3×3 values column by column; this restores the order of the file. It also reads a key
        # without a value as True, which must not pass for the number 1.
        return {
            name: np.ravel(value, order="F")
            for stored, value in values.items()
            if (name := self._name(stored)) not in (None, "properties") and name
            if name == "pbc" or not isinstance(value, bool)
        }


def _periodic(flags: np.ndarray) -> tuple[bool, ...]:
    if flags.dtype.kind not in "bi":
        raise ValueError('pbc must be three flags, such as "T T F"')
    return tuple(bool(flag) for flag in np.broadcast_to(flags, 3))


def format_frame(
    frame: Frame, type_map: Sequence[str], per_atom: Mapping[str, Any], per_frame: Mapping
) -> str:
    """One frame as text, with (atoms, width) arrays as columns and the others as keys."""

    def numbers(values: Any) -> str:
        return " ".join(map(repr, np.ravel(values).astype(float).tolist()))

    columns = {"pos": frame.coord} | {WRITTEN_AS.get(name, name): rows for name, rows in per_atom.items()}
    keys = [f'Lattice="{numbers(frame.box)}"'] if any(frame.periodic) else []
    keys.append("Properties=species:S:1" + "".join(f":{n}:R:{rows.shape[1]}" for n, rows in columns.items()))
    for name, values in per_frame.items():
        keys.append(f"{name}={numbers(values)}" if np.size(values) == 1 else f'{name}="{numbers(values)}"')
    keys.append('pbc="' + " ".join("T" if flag else "F" for flag in frame.periodic) + '"')
    rows = np.hstack(list(columns.values()))
    atoms = [f"{type_map[kind]} {numbers(row)}" for kind, row in zip(frame.types, rows, strict=True)]
    return "\n".join([str(len(atoms)), " ".join(keys), *atoms, ""])
