"""Reads LAMMPS's text dumps and data files through ASE, and decides what their type numbers mean.

Left to itself, ASE takes the types 1, 2, … for H, He, …, and gives a dump with forces an energy of 0.
"""

import io
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from runner.base.errors import import_extra
from runner.contracts import InputError, OptionError, beat
from runner.domains.atomistic.data.conventions import ReadOptions
from runner.domains.atomistic.data.frames import FrameEntries
from runner.domains.atomistic.data.listed import ListedSet, read_unpacked

log = logging.getLogger(__name__)

HEAD_BYTES = 16384
"""The number of bytes that are read to tell whether LAMMPS wrote a file."""
MASS_TOLERANCE = 1e-3
"""A mass names an element if it lies within this fraction of the element's. A placeholder of 1.0 does not."""
CURE = "Name the types 1, 2, … with data.lammps_types, as in 'data.lammps_types=[O,H]'"

_DUMP = re.compile(r"^ITEM: TIMESTEP\s*$", re.MULTILINE)
_DATA = re.compile(r"^\s*(\d+)\s+atom types\b", re.MULTILINE)
_OTHER_COLUMNS = re.compile(r"initial_charges|[cfvdi]2?_.*")
"""Matches ASE's arrays that are kept. Its masses and momenta would be those of the wrong elements."""


def is_lammps_file(path: Path) -> bool:
    """Returns whether a file is a text dump or a data file, which have no fixed suffix."""
    head = _text(path, HEAD_BYTES)
    return bool(_DUMP.search(head) or _DATA.search(head))


def _text(path: Path, size: int = -1) -> str:
    return read_unpacked(path, size).decode("utf-8-sig", "replace")


class LammpsSet(ListedSet):
    """The frames of a dump or a data file, held in memory. Atoms are in the order of their ids.

    If neither the file nor `data.lammps_types` names the types, type n is the n-th of the model's type map.
    """

    def __init__(self, path: Path, reading: ReadOptions) -> None:
        text = _text(path)
        if units := re.search(r"^ITEM: UNITS\s+(\w+)", text, re.MULTILINE):
            reading = replace(reading, energy_unit=None, length_unit=None)
        super().__init__(str(path), reading)
        self._is_named, self._num_declared, self._has_warned = True, 0, False
        try:
            is_dump = _DUMP.search(text)
            self._frames = list(
                self._dump(text, units[1] if units else "metal") if is_dump else self._data(text)
            )
        except InputError:
            raise
        except Exception as error:  # ASE's readers raise errors of any kind.
            raise InputError(f"{path}: ASE cannot read this file of LAMMPS ({error!r}).") from None
        self.adopt(self.catalogue(self._frames))
        if not self._is_named:
            self._type_of = {name: int(name) - 1 for name in self._type_of}
            self.names, self.num_types = None, max(*map(int, self._type_of), self._num_declared)

    def stored(self, index: int) -> FrameEntries:
        return self._frames[index]

    def check_numbers(self, type_map: Sequence[str]) -> None:
        """Refuses a type map that has other types than the file. A simulation may use any part of it."""
        if all(map(str.isdigit, type_map)):
            raise InputError(f"{self.path}: has type numbers, and no elements. {CURE}.")
        if len(type_map) != self.num_types:
            counts = f"has the type numbers 1 to {self.num_types}, and the model has {len(type_map)} types"
            raise InputError(f"{self.path}: {counts}. {CURE}.")
        if len(type_map) > 1 and not self._has_warned:
            self._has_warned = True
            guess = ", ".join(f"{number} as {name}" for number, name in enumerate(type_map, start=1))
            log.warning(
                "%s names no elements, so the model's order is assumed: %s. %s.", self.path, guess, CURE
            )

    def _dump(self, text: str, units: str) -> Iterator[FrameEntries]:
        """Yields the frames of a dump, whose unit style is `units`."""
        read = import_extra("ase.io", "atomistic").read
        for index, part in enumerate(_DUMP.split(text)[1:]):
            beat()
            count = re.search(r"^ITEM: NUMBER OF ATOMS\s+(\d+)", part, re.MULTILINE)
            header = re.search(r"^ITEM: ATOMS(.*)\n([\s\S]*?)(?=^ITEM:|\Z)", part, re.MULTILINE)
            # ASE would return the atoms that are left of a frame that a killed job has cut short.
            if not (count and header and len(header[2].strip().splitlines()) == int(count[1])):
                problem = "it does not list as many atoms as it announces. Remove this frame"
                raise InputError(f"{self.path}, frame {index}: {problem}.")
            columns = header[1].split()
            if not {"type", "element"} & set(columns):
                raise InputError(f"{self.path}: has no column type or element. Add one to the dump command.")
            atoms = read(io.StringIO(f"ITEM: TIMESTEP{part}"), format="lammps-dump-text", units=units)
            symbols = atoms.get_chemical_symbols() if "element" in columns else None
            masses = np.loadtxt(header[2].splitlines(), str, ndmin=2) if "mass" in columns else None
            if masses is not None and not symbols and not self.reading.lammps_types:
                by_type = masses[:, [columns.index("type"), columns.index("mass")]].astype(float)
                symbols = self._by_mass(dict(by_type.tolist()), atoms.arrays["type"])
            yield self._frame(atoms, symbols)

    def _data(self, text: str) -> Iterator[FrameEntries]:
        """Yields the one frame of a data file."""
        atoms = import_extra("ase.io", "atomistic").read(io.StringIO(text), format="lammps-data")
        types, symbols = atoms.arrays["type"], None
        self._num_declared = int(_DATA.findall(text)[0])
        section = re.search(r"^Atom Type Labels.*\n\s*((?:\s*\d+\s+\S+.*\n?)+)", text, re.MULTILINE)
        if section:
            labels = dict(re.findall(r"^\s*(\d+)\s+([^\s#]+)", section[1], re.MULTILINE))
            symbols = [labels[str(number)] for number in types]
        elif atoms.has("masses") and not self.reading.lammps_types:
            symbols = self._by_mass(dict(zip(types, atoms.get_masses(), strict=True)), types)
        atoms.info.clear()
        yield self._frame(atoms, symbols)

    def _by_mass(self, masses: dict[Any, float], types: np.ndarray) -> list[str] | None:
        """Returns each atom's element by the mass of its type, or None if all masses are placeholders."""
        table = import_extra("ase.data", "atomistic")
        elements = {}
        for number, mass in masses.items():
            errors = np.abs(table.atomic_masses[1:] / mass - 1)
            if errors.min() < MASS_TOLERANCE:
                elements[number] = table.chemical_symbols[1 + errors.argmin()]
        if elements and (others := masses.keys() - elements.keys()):
            problem = f"the mass {masses[min(others)]:g} of type {min(others):g} matches no element"
            raise InputError(f"{self.path}: {problem}. {CURE}.")
        return [elements[number] for number in types] if elements else None

    def _frame(self, atoms: Any, symbols: list[str] | None) -> FrameEntries:
        """Returns the entries of an `ase.Atoms`, whose atoms the file itself calls `symbols`."""
        columns = {name: values for name, values in atoms.arrays.items() if _OTHER_COLUMNS.fullmatch(name)}
        columns |= {"species": self._names(atoms.arrays.get("type"), symbols), "pos": atoms.positions}
        if atoms.calc:
            columns["forces"] = atoms.calc.results["forces"]
        keys = atoms.info | {"pbc": atoms.pbc, "box": atoms.cell.array}
        return FrameEntries(
            {name: np.asarray(values) for name, values in keys.items()},
            {name: np.reshape(values, (len(atoms), -1)) for name, values in columns.items()},
        )

    def _names(self, types: np.ndarray | None, symbols: list[str] | None) -> list[str]:
        """Returns each atom's type name, or else its type number as text."""
        if types is None:
            return symbols or []
        if types.min() < 1:
            raise InputError(f"{self.path}: has the type {types.min()}, but LAMMPS counts them from 1.")
        if given := self.reading.lammps_types:
            if types.max() > len(given):
                raise OptionError(
                    "data.lammps_types", list(given), f"{self.path} has the type {types.max()}."
                )
            return [given[number - 1] for number in types]
        if symbols and set(symbols) == {"C"} and len(set(types)) > 1:
            problem = "all its types are called C, as LAMMPS does without `dump_modify element`"
            raise InputError(f"{self.path}: {problem}. {CURE}.")
        self._is_named = bool(symbols)
        return symbols or list(map(str, types))
