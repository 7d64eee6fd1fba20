"""Reads the files that ASE knows, the arrays of MD17, and DeePMD-kit's LMDB."""

import functools
import logging
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from runner.base.errors import import_extra
from runner.base.stamps import Stamp, cached_for_files, stamp
from runner.contracts import InputError, beat
from runner.domains.atomistic.data.conventions import ReadOptions
from runner.domains.atomistic.data.frames import PER_ATOM, FrameEntries
from runner.domains.atomistic.data.listed import ListedSet, read_unpacked

log = logging.getLogger(__name__)

MD17_NAMES = {
    "z": "Z",
    "nuclear_charges": "Z",
    "R": "coord",
    "coords": "coord",
    "E": "energy",
    "energies": "energy",
    "F": "force",
    "forces": "force",
    "e_unit": "energy-unit",
    "r_unit": "length-unit",
}
LMDB_NAMES = {"coords": "coord", "cells": "box", "energies": "energy", "forces": "force", "virials": "virial"}


class AseSet(ListedSet):
    """The frames of a file that ASE reads, held in memory. ASE gives eV and Å, whatever the file has."""

    def __init__(self, path: Path, reading: ReadOptions) -> None:
        super().__init__(str(path), replace(reading, energy_unit=None, length_unit=None))
        formats = import_extra("ase.io.formats", "atomistic")
        try:
            kind = formats.filetype(str(path))
            if kind.startswith("lammps"):
                if not reading.lammps_by_ase:  # `LammpsSet` has taken all that it can read.
                    raise ValueError("only LAMMPS's text dumps and data files are read")
                self.doubt = (
                    f"{path} is read as when this run began, by ASE, which may take type 1 for H and gives "
                    "a frame with forces an energy of 0. To predict or to train anew, give "
                    "data.lammps_types or data.read_by_ase=[]."
                )
                log.warning("%s", self.doubt)
            self._frames = [self._frame(atoms) for atoms in _read_with_ase(path, kind)]
        except Exception as error:  # ASE's readers raise errors of any kind.
            problem = f"ASE cannot read it ({type(error).__name__}: {error})"
            raise InputError(f"{path}: {problem}. Convert it to extended XYZ.") from None
        self.adopt(self.catalogue(self._frames))
        if kind in ("vasp-out", "vasp-xml"):
            self.unconverged = [step for step in _unconverged(read_unpacked(path)) if step < len(self.sizes)]

    def _frame(self, atoms: Any) -> FrameEntries:
        """Returns the entries of an `ase.Atoms`, with the results of its calculator as labels."""
        beat()
        count, results = len(atoms), dict(getattr(atoms.calc, "results", {}))
        if "free_energy" in results and "energy" not in self.stored_as:  # The forces are its derivatives.
            results["energy"] = results.pop("free_energy")
        by_atom = {
            name: results.pop(name)
            for name in ("forces", "energies", "magmoms", "charges")
            if name in results
        }
        columns = {"species": atoms.get_chemical_symbols()} | atoms.arrays | by_atom
        keys = atoms.info | results | {"pbc": atoms.pbc}
        if atoms.cell.any():
            keys["box"] = atoms.cell.array
        plain = (str, int, float, np.ndarray, np.generic)
        return FrameEntries(
            {name: np.asarray(values) for name, values in keys.items() if isinstance(values, plain)},
            {n: np.reshape(v, (count, -1)) for n, v in columns.items() if n != "numbers" and v is not None},
        )

    def stored(self, index: int) -> FrameEntries:
        return self._frames[index]


def _read_with_ase(path: Path, kind: str) -> Iterator[Any]:
    """Yields the `ase.Atoms` of a file whose format ASE calls `kind`."""
    if kind != "db":
        yield from import_extra("ase.io", "atomistic").iread(path, ":", kind, do_not_split_by_at_sign=True)
        return
    for row in import_extra("ase.db", "atomistic").connect(path, use_lock_file=False).select():
        atoms = row.toatoms()  # `iread` would drop the row's keys, and with them its weight.
        atoms.info |= row.key_value_pairs
        for key, values in row.data.items():
            is_per_atom = np.ndim(values) == 2 and len(values) == len(atoms) and "force" in key.lower()
            (atoms.arrays if is_per_atom else atoms.info)[key] = values
        yield atoms


def _unconverged(text: bytes) -> list[int]:
    """Returns the steps of an OUTCAR or a vasprun.xml that used all of NELM. VASP calls them converged."""
    limit = re.search(rb'\bNELM(?:\s*=|">)\s*(\d+)', text)
    iterations = dict(re.findall(rb"Iteration\s*(\d+)\(\s*(\d+)\)", text)).values()
    counts = [int(each) for each in iterations] or [
        s.count(b"<scstep>") for s in text.split(b"<calculation>")[1:]
    ]
    return [step for step, count in enumerate(counts) if limit and count >= int(limit[1])]


class Md17Set(ListedSet):
    """One molecule's trajectory, held in memory. It is in kcal/mol unless something says otherwise."""

    def __init__(self, path: Path, reading: ReadOptions) -> None:
        super().__init__(str(path), replace(reading, energy_unit=reading.energy_unit or "kcal/mol"))
        try:
            with np.load(path, allow_pickle=False) as file:
                held = list(file)
                self._arrays_by_name = {MD17_NAMES[k]: file[k] for k in file if k in MD17_NAMES}
        except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{path}: not a whole .npz file of numbers ({error}).") from None
        arrays = self._arrays_by_name
        if not {"Z", "coord"} <= arrays.keys() or arrays["coord"].shape[1:] != (arrays["Z"].size, 3):
            wanted = (
                "z (atoms) and R (frames, atoms, 3) as in MD17, or nuclear_charges and coords as in rMD17"
            )
            raise InputError(f"{path}: expected {wanted}. It has {', '.join(held)}.")
        count = len(arrays["coord"])
        if wrong := [n for n in ("energy", "force") if n in arrays and arrays[n].shape[:1] != (count,)]:
            raise InputError(
                f"{path}: the {wrong[0]} has shape {arrays[wrong[0]].shape}, for {count} frames."
            )
        # All frames are alike, so the first describes them.
        first = self.catalogue(map(self.stored, range(min(count, 1))))
        self.adopt(first | {"sizes": [arrays["Z"].size] * count, "of": [0] * count})

    def stored(self, index: int) -> FrameEntries:
        arrays = self._arrays_by_name
        keys = {name: values.astype(str) for name, values in arrays.items() if name.endswith("unit")}
        if "energy" in arrays:
            keys["energy"] = np.ravel(arrays["energy"][index])
        columns = {name: arrays[name][index] for name in ("coord", "force") if name in arrays}
        return FrameEntries(keys, {"Z": arrays["Z"].astype(int).reshape(-1, 1)} | columns)


class LmdbSet(ListedSet):
    """DeePMD-kit's LMDB, which is read a frame at a time. `file` is the folder's data.mdb."""

    def __init__(self, file: Path, reading: ReadOptions) -> None:
        super().__init__(str(file.parent if file.name == "data.mdb" else file), reading)
        self._file, self._stamp = str(file.resolve()), stamp(file)
        metadata = self._record("__metadata__")
        if not isinstance(metadata, dict) or not {"nframes", "type_map"} <= metadata.keys():
            raise InputError(
                f"{self.path}: its __metadata__ lacks nframes or type_map, as DeePMD-kit writes them."
            )
        self._type_map = np.array(metadata["type_map"], dtype=object)
        frames = map(self.stored, range(metadata["nframes"]))
        self.adopt(cached_for_files(["lmdb", vars(reading)], [file], lambda: self.catalogue(frames)))

    def _record(self, key: str) -> Any:
        lmdb, msgpack = (import_extra(name, "atomistic") for name in ("lmdb", "msgpack"))
        try:
            with _environment(self._file, self._stamp).begin() as transaction:
                return msgpack.unpackb(transaction.get(key.encode(), b""))
        except (lmdb.Error, ValueError) as error:
            raise InputError(f"{self.path}: not DeePMD-kit's LMDB: {key} cannot be read ({error}).") from None

    def stored(self, index: int) -> FrameEntries:
        try:
            record = self._record(f"{index:012d}").items()
            arrays = {
                LMDB_NAMES.get(k, k): _decoded(v) for k, v in record if isinstance(v, Mapping) and "data" in v
            }
            types = arrays.pop("atom_types").ravel()
            arrays.pop("orig", None)
            columns = {
                n: arrays.pop(n).reshape(len(types), -1)[types >= 0]
                for n in list(arrays)
                if PER_ATOM.fullmatch(n)
            }
            columns["species"] = self._type_map[types[types >= 0], None]
        except (KeyError, ValueError, TypeError, IndexError, AttributeError) as error:
            raise InputError(
                f"{self.path}, frame {index}: not a frame of DeePMD-kit's ({error!r})."
            ) from None
        return FrameEntries(
            {n: values for n, values in arrays.items() if n != "box" or values.any()}, columns
        )

    def place(self) -> str:
        return self._file


def _decoded(array: Mapping[str, Any]) -> np.ndarray:
    return np.frombuffer(array["data"], array["type"]).reshape(array["shape"])


@functools.lru_cache(maxsize=256)
def _environment(file: str, _: Stamp | None) -> Any:
    """Opens a database, which a process may do only once.

    Without locks it writes nothing and survives a fork.
    """
    return import_extra("lmdb", "atomistic").open(file, subdir=False, readonly=True, lock=False)
