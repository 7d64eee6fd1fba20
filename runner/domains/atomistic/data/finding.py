"""Finds the systems that a path or a pattern names.

A new file format is a `FrameSet` listed in `_FORMATS`.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from runner.base.paths import find_paths, in_order
from runner.contracts import InputError
from runner.domains.atomistic.data.conventions import ReadOptions
from runner.domains.atomistic.data.deepmd import read_sets
from runner.domains.atomistic.data.deepmd_stores import SystemStore, folder_stores, hdf5_stores
from runner.domains.atomistic.data.extxyz import XyzSet
from runner.domains.atomistic.data.frames import FrameSet
from runner.domains.atomistic.data.lammps_files import LammpsSet, is_lammps_file
from runner.domains.atomistic.data.other_formats import AseSet, LmdbSet, Md17Set

_PACKED = r"(\.(gz|bz2|xz))?"
_HDF5 = r".*\.(hdf5|h5|hdf)"
_FORMATS: dict[str, Any] = {
    rf".*\.(ext)?xyz{_PACKED}": XyzSet,
    r".*\.npz": Md17Set,
    r".*\.l?mdb": LmdbSet,
    rf".*\.(traj|db)|outcar.*|vasprun.*\.xml{_PACKED}": AseSet,
}
"""The reader for each pattern of file names. Any other file is read only if it is named itself."""


class System(NamedTuple):
    """The unit that `auto_prob` and `sys_probs` weight: a DeePMD system, or a file."""

    sets: Sequence[FrameSet]
    identity: object
    """All that its frames depend on besides the content of `files`, as JSON data."""
    files: Sequence[str] = ()


def find_systems(location: str, reading: ReadOptions) -> list[System]:
    """Returns the systems in a folder, a file, an HDF5 group (`file.hdf5#/group`), or a pattern's matches."""
    paths, group = _paths_and_group(location)
    paths = in_order(paths, reading.numeric_order)
    systems = []
    for each in paths:
        systems += _in_folder(each, reading) if each.is_dir() else _in_file(each, group or "/", reading)
    if not systems:
        raise InputError(
            f"{location}: holds no frames. A folder is searched for DeePMD-kit's systems, which have a "
            "type.raw, and for .xyz, .traj, .db, .npz, OUTCAR and vasprun.xml files. To read HDF5, LAMMPS "
            "or other files, give their own paths."
        )
    return systems


def _paths_and_group(location: str) -> tuple[list[Path], str]:
    """Returns what a location names. A `#` is part of the path, unless it follows an HDF5 file's name."""
    if paths := find_paths(location):
        return paths, "/"
    for mark in re.finditer("#", location):
        paths = find_paths(location[: mark.start()])
        if any(re.fullmatch(_HDF5, path.name.lower()) and path.is_file() for path in paths):
            return paths, location[mark.end() :]
    raise InputError(f"{Path(location).expanduser()}: no such file or folder.")


def _in_folder(folder: Path, reading: ReadOptions) -> list[System]:
    """Returns DeePMD's systems below a folder or, if there are none, its files of a known format.

    Beside such systems, other files are usually what they were made from.
    """
    if stores := folder_stores(folder, reading.numeric_order):
        settings = reading.identity(has_conventions=False)
        return [
            _system(each, reading, [each.read_entries, "nopbc" in each.entries, settings], each.files)
            for each in stores
        ]
    files = {
        file.resolve(): file
        for file in sorted(find_paths(folder / "**" / "*"), reverse=True)
        if file.is_file() and _format(file) and not (file.name == "lock.mdb" or _repeats_outcar(file))
    }
    ordered = in_order(files.values(), reading.numeric_order)
    return [system for file in ordered for system in _in_file(file, "/", reading)]


def _repeats_outcar(file: Path) -> bool:
    """Returns whether this is a `vasprun.xml` whose frames an `OUTCAR` beside it has too."""
    return file.name.startswith("vasprun.xml") and file.with_name("OUTCAR" + file.name[11:]).exists()


def _format(file: Path) -> Any:
    """Returns the reader for a file's name, or None."""
    return next((kind for name, kind in _FORMATS.items() if re.fullmatch(name, file.name.lower())), None)


def _in_file(file: Path, group: str, reading: ReadOptions) -> list[System]:
    if not re.fullmatch(_HDF5, file.name.lower()):
        if not (_format(file) or reading.lammps_by_ase) and is_lammps_file(file):
            identity = [reading.identity(), "lammps", reading.lammps_types]
            return [System([LammpsSet(file, reading)], identity, [str(file)])]
        return [System([(_format(file) or AseSet)(file, reading)], reading.identity(), [str(file)])]
    settings = reading.identity(has_conventions=False)
    # Only the first system lists the file, so that its content enters the fingerprint once.
    return [
        _system(store, reading, [store.path.rpartition("#")[2], settings], [] if place else store.files)
        for place, store in enumerate(hdf5_stores(file, group, reading.numeric_order))
    ]


def _system(store: SystemStore, reading: ReadOptions, identity: list[Any], files: Sequence[str]) -> System:
    """Reads a DeePMD system. The order of its sets enters the identity only if it is not that of `files`."""
    sets = store.set_folders
    ordered = in_order(sets, reading.numeric_order)
    return System(read_sets(store, reading), identity if ordered == sets else [*identity, ordered], files)
