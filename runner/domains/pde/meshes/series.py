"""Finds out which files and time steps make up each single mesh or series of meshes."""

import itertools
import json
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from runner.base.stamps import cached_for_files
from runner.contracts import InputError
from runner.domains.pde.arrays import guarded
from runner.domains.pde.meshes.formats import COLLECTIONS, Part, read_blocks, stored_times
from runner.domains.pde.meshes.members import member
from runner.domains.pde.meshes.toolkit import arrays_of

_NUMBER = r"\d+(?:\.\d+)?(?:[eE][-+]\d+)?"
_LAST_NUMBER = re.compile(rf"(.*?)({_NUMBER})(\D*)")
TIME_NAMES = ("TimeValue", "TIME")

Place = tuple[object, float]
"""What the files of one series have in common, and the number of one of them."""


@dataclass
class Series:
    """The frames of a series in increasing time, each made of one or more parts. A single mesh has one."""

    path: Path
    frames: list[tuple[Part, ...]]
    times: list[float]
    listed: Sequence[Path] = ()
    """The entries of an index file, with those that a restart has replaced."""

    def files(self) -> list[Path]:
        """Returns each file that is read, once."""
        parts = {part.path: part for frame in self.frames for part in frame}
        return list(dict.fromkeys([self.path, *(file for part in parts.values() for file in part.files)]))


def find_series(files: Sequence[Path], joins_numbered: bool) -> list[Series]:
    """Returns the meshes and series in `files`, without those that another of the files includes."""
    collections = {file: _collection(file) for file in files if file.suffix.lower() in COLLECTIONS}
    parts = {file: Part.of(file) for file in files if file not in collections}
    listed = {each.resolve() for part in parts.values() for each in part.files[1:]}
    members = {file: {each.resolve() for each in series.files()[1:]} for file, series in collections.items()}
    repeated = set()
    for file in sorted(members, key=lambda file: -len(members[file])):
        if members[file] <= listed:
            repeated.add(file)
        listed |= members[file] | {each.resolve() for each in collections[file].listed}
    kept = [file for file in files if file not in repeated and file.resolve() not in listed]
    found = [collections.get(file) or _steps(parts[file]) for file in kept]
    return _joined(_joined(found, _place_by_name), _place_by_folder) if joins_numbered else found


def with_wildcard(path: Path) -> str:
    """Returns the file's name with `*` in place of its last number."""
    match = _LAST_NUMBER.fullmatch(path.stem)
    return f"{match[1]}*{match[3]}{path.suffix}" if match else path.name


def _rounded(time: float | str) -> float:
    """Removes the last digits of a time, in which a restart may differ from the first run.

    A time that was stored in single precision becomes 0.1 again, in place of 0.100000001.
    """
    short = float(f"{float(time):.6g}")
    return short if float(np.float32(short)) == float(time) else float(f"{float(time):.14g}")


def _steps(part: Part) -> Series:
    """Returns the time steps within one file. Of two with the same time, the later one counts."""
    if len(times := stored_times(part)) > 1 and not times[-1] > times[0]:
        raise InputError(
            f"{part.path} starts at the time {times[0]:g} and ends at {times[-1]:g}. It may be cut short. "
            "Copy it again, or export it with increasing times."
        )
    steps = sorted({_rounded(time): step for step, time in enumerate(times)}.items())
    frames: list[tuple[Part, ...]] = [(part._replace(step=step),) for _, step in steps]
    return Series(part.path, frames or [(part,)], [time for time, _ in steps])


def _collection(path: Path) -> Series:
    """Reads a `.pvd` or a `.series`. A restart lists some times again, and its entries replace the old."""
    by_time: dict[float, dict[tuple[str, ...], list[str]]] = {}
    with guarded(path):
        if path.suffix.lower() == ".pvd":
            entries: list[Any] = [{"timestep": 0} | i.attrib for i in ElementTree.parse(path).iter("DataSet")]
        else:
            items = json.loads(path.read_bytes()).get("files", [])
            entries = [{"timestep": item.get("time", "nan"), "file": item.get("name")} for item in items]
        if not entries or not all(e.get("file") and math.isfinite(float(e["timestep"])) for e in entries):
            raise ValueError("it must list at least one file, and each with its time")
        for entry in entries:
            part = tuple(entry.get(key, "") for key in ("part", "group", "name"))
            by_time.setdefault(_rounded(entry["timestep"]), {}).setdefault(part, []).append(entry["file"])
        listed = [path.parent / entry["file"] for entry in entries]
    # Files that share each of their times are parts that the solver did not number, and no restart.
    are_parts = all(len(set(files)) > 1 for parts in by_time.values() for files in parts.values())
    frames = []
    for time in sorted(by_time):
        frame = []
        for (number, _, name), files in sorted(by_time[time].items()):
            kept = files if are_parts else files[-1:]
            frame += [Part.of(member(path, file), name or number) for file in kept]
        frames.append(tuple(frame))
    return Series(path, frames, sorted(by_time), listed)


def _place_by_name(mesh: Series) -> Place | None:
    if match := _LAST_NUMBER.fullmatch(mesh.path.stem):
        return (mesh.path.parent, match[1], match[3], mesh.path.suffix), float(match[2])
    return None


def _place_by_folder(mesh: Series) -> Place | None:
    """Finds a file in a folder that is named after the file's time, as OpenFOAM's sampled surfaces are."""
    folder = mesh.path.parent
    if re.fullmatch(_NUMBER, folder.name):
        time = stated_time(mesh)
        if time is not None and math.isclose(time, float(folder.name), rel_tol=1e-5):
            return (folder.parent, mesh.path.name), float(folder.name)
    return None


def _joined(found: list[Series], place_of: Callable[[Series], Place | None]) -> list[Series]:
    """Joins the single meshes whose places differ only in their number."""
    groups: dict[object, list[tuple[float, Series]]] = {}
    for index, series in enumerate(found):
        place = place_of(series) if len(series.frames) == 1 and not series.listed else None
        key, number = place or (index, 0)
        groups.setdefault(key, []).append((number, series))
    return [_numbered(group) if len(group) > 1 else group[0][1] for group in groups.values()]


def _numbered(group: list[tuple[float, Series]]) -> Series:
    """Joins single meshes in the order of their numbers, which are the times unless the files state those."""
    group = sorted(group, key=lambda pair: pair[0])
    times, meshes = [number for number, _ in group], [mesh for _, mesh in group]
    # Some writers state the same time in every file.
    if stated_time(meshes[0]) is not None and len(set(stated := list(map(stated_time, meshes)))) > 1:
        times = [math.nan if time is None else time for time in stated]
    for (before, start), (mesh, time) in itertools.pairwise(zip(meshes, times, strict=True)):
        if not time > start:
            raise InputError(
                f"{mesh.path} follows {before.path.name} by its number, but their times are {time:g} and "
                f"{start:g}. Give each run its own folder, or list the files with their times in a .pvd."
            )
    return Series(meshes[0].path, [mesh.frames[0] for mesh in meshes], times)


def stated_time(mesh: Series) -> float | None:
    """Returns the time that a single mesh states in its header or its field data, if any."""

    def read() -> float | None:
        for _, data in read_blocks(mesh.frames[0][0]):
            fields = arrays_of(data.GetFieldData())
            for name in TIME_NAMES:
                if name in fields and fields[name].size:
                    return _rounded(fields[name].flat[0])
        return None

    return mesh.times[0] if mesh.times else cached_for_files("stated time", mesh.files(), read)


def write_collection(path: Path, entries: Sequence[tuple[float, Path]]) -> None:
    """Writes a `.pvd` file, which lists the files of a series with their times."""
    root = ElementTree.Element("VTKFile", type="Collection", version="0.1")
    collection = ElementTree.SubElement(root, "Collection")
    for time, file in entries:
        name = Path(os.path.relpath(file, path.parent)).as_posix()
        ElementTree.SubElement(collection, "DataSet", timestep=repr(float(time)), part="0", file=name)
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
