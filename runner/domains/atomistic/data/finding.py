"""Finds the systems that a path or a pattern names.

A new file format is a `FrameSet` listed in `_FORMATS`.
"""

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from runner.contracts import InputError
from runner.domains.atomistic.data.conventions import ReadOptions
from runner.domains.atomistic.data.deepmd import folder_stores, hdf5_stores, read_sets
from runner.domains.atomistic.data.extxyz import XyzSet
from runner.domains.atomistic.data.frames import FrameSet
from runner.domains.atomistic.data.other_formats import AseSet, LmdbSet, Md17Set

_PACKED = r"(\.(gz|bz2|xz))?"
_HDF5 = r".*\.(hdf5|h5|hdf)"
_FORMATS: dict[str, Any] = {
    rf".*\.(ext)?xyz{_PACKED}": XyzSet,
    r".*\.npz": Md17Set,
    r".*\.l?mdb": LmdbSet,
    rf".*\.(traj|db)|outcar.*|vasprun.*\.xml{_PACKED}": AseSet,
}
"""The reader for each pattern of file names. Any other file goes to ASE, but only if it is named itself."""


class System(NamedTuple):
    """The unit that `auto_prob` and `sys_probs` weight: a DeePMD system, or a file."""

    sets: Sequence[FrameSet]
    identity: object
    """All that its frames depend on besides the content of `files`, as JSON data."""
    files: Sequence[str] = ()


def find_systems(location: str, reading: ReadOptions) -> list[System]:
    """Returns the systems in a folder, a file, an HDF5 group (`file.hdf5#/group`), or a pattern's matches."""
    path, group = Path(location).expanduser(), "/"
    if not path.exists() and "#" in location:
        file, _, group = location.rpartition("#")
        path = Path(file).expanduser()
    paths = [path] if path.exists() else _matches(path)
    if not paths:
        raise InputError(f"{path}: no such file or folder.")
    systems = []
    for each in paths:
        systems += _in_folder(each, reading) if each.is_dir() else _in_file(each, group or "/", reading)
    if not systems:
        raise InputError(
            f"{location}: holds no frames. A system is a folder or group with type.raw, or a file such as "
            ".xyz, .traj, .db, .npz, OUTCAR or vasprun.xml. HDF5 and other files must be named themselves."
        )
    return systems


def _matches(pattern: Path) -> list[Path]:
    root = next(folder for folder in pattern.parents if folder.exists())
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207  It skips hidden files.
    return sorted(root / name for name in found)


def _in_folder(folder: Path, reading: ReadOptions) -> list[System]:
    """Returns DeePMD's systems below a folder or, if there are none, its files of a known format.

    Beside such systems, other files are usually what they were made from.
    """
    if stores := folder_stores(folder):
        settings = reading.identity(has_conventions=False)
        return [
            System(
                read_sets(each, reading), [each.read_entries, "nopbc" in each.entries, settings], each.files
            )
            for each in stores
        ]
    files = {
        file.resolve(): file
        for file in reversed(_matches(folder / "**" / "*"))
        if file.is_file() and _format(file) and not (file.name == "lock.mdb" or _repeats_outcar(file))
    }
    return [system for file in sorted(files.values()) for system in _in_file(file, "/", reading)]


def _repeats_outcar(file: Path) -> bool:
    """Returns whether this is a `vasprun.xml` whose frames an `OUTCAR` beside it has too."""
    return file.name.startswith("vasprun.xml") and any(file.parent.glob("OUTCAR" + file.name[11:]))


def _format(file: Path) -> Any:
    """Returns the reader for a file's name, or None."""
    return next((kind for name, kind in _FORMATS.items() if re.fullmatch(name, file.name.lower())), None)


def _in_file(file: Path, group: str, reading: ReadOptions) -> list[System]:
    if not re.fullmatch(_HDF5, file.name.lower()):
        return [System([(_format(file) or AseSet)(file, reading)], reading.identity(), [str(file)])]
    settings = reading.identity(has_conventions=False)
    # Only the first system lists the file, so that its content enters the fingerprint once.
    return [
        System(
            read_sets(store, reading), [store.path.rpartition("#")[2], settings], [] if place else store.files
        )
        for place, store in enumerate(hdf5_stores(file, group))
    ]
