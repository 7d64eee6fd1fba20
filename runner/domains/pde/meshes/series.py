"""Finds out which files and time steps make up each single mesh or series of meshes."""

import itertools
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from runner.base.stamps import cached_for_files
from runner.contracts import InputError
from runner.domains.pde.arrays import guarded
from runner.domains.pde.meshes.formats import COLLECTIONS, Part, read_blocks, stored_times
from runner.domains.pde.meshes.members import member
from runner.domains.pde.meshes.toolkit import arrays_of

_LAST_NUMBER = re.compile(r"(.*?)(\d+(?:\.\d+)?(?:[eE][-+]\d+)?)(\D*)")
TIME_NAMES = ("TimeValue", "TIME")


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
    members = {file: series.files() for file, series in collections.items()}
    listed, repeated = {m.resolve() for part in parts.values() for m in part.files[1:]}, set()
    for file in sorted(members, key=lambda file: -len(members[file])):
        own = {each.resolve() for each in members[file][1:]}
        repeated |= {file} if own <= listed else set()
        listed |= own | {each.resolve() for each in collections[file].listed}
    groups: dict[object, list[Series]] = {}
    for index, file in enumerate(files):
        if file not in repeated and file.resolve() not in listed:
            series = collections.get(file) or _steps(parts[file])
            match = _LAST_NUMBER.fullmatch(file.stem) if joins_numbered and file in parts else None
            key = (
                (file.parent, match[1], match[3], file.suffix) if match and len(series.frames) == 1 else index
            )
            groups.setdefault(key, []).append(series)
    return [_numbered(group) if len(group) > 1 else group[0] for group in groups.values()]


def _rounded(time: float | str) -> float:
    """Removes the last digits of a time, in which a restart may differ from the first run."""
    return float(f"{float(time):.14g}")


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
    frames = [
        tuple(
            Part.of(member(path, file), name or number)
            for (number, _, name), files in sorted(by_time[time].items())
            for file in (files if are_parts else files[-1:])
        )
        for time in sorted(by_time)
    ]
    return Series(path, frames, sorted(by_time), listed)


def _numbered(meshes: list[Series]) -> Series:
    """Joins single meshes in the order of their numbers, which are the times unless the files state those."""
    numbers = {mesh.path: float(_LAST_NUMBER.findall(mesh.path.stem)[-1][1]) for mesh in meshes}
    meshes = sorted(meshes, key=lambda mesh: numbers[mesh.path])
    times = [numbers[mesh.path] for mesh in meshes]
    stated = [(_stated_time(mesh) or [math.nan])[0] for mesh in meshes] if _stated_time(meshes[0]) else []
    if len(set(stated)) > 1:  # Some writers state the same time in every file.
        times = stated
    for (before, start), (mesh, time) in itertools.pairwise(zip(meshes, times, strict=True)):
        if not time > start:
            raise InputError(
                f"{mesh.path} follows {before.path.name} by its number, but their times are {time:g} and "
                f"{start:g}. Give each run its own folder, or list the files with their times in a .pvd."
            )
    return Series(meshes[0].path, [mesh.frames[0] for mesh in meshes], times)


def _stated_time(mesh: Series) -> list[float]:
    def read() -> list[float]:
        fields = [arrays_of(data.GetFieldData()) for _, data in read_blocks(mesh.frames[0][0])]
        return [float(t) for own in fields for name in TIME_NAMES if name in own for t in own[name].flat][:1]

    return mesh.times or cached_for_files("mesh time", mesh.files(), read)


def write_collection(path: Path, entries: Sequence[tuple[float, Path]]) -> None:
    """Writes a `.pvd` file, which lists the files of a series with their times."""
    root = ElementTree.Element("VTKFile", type="Collection", version="0.1")
    collection = ElementTree.SubElement(root, "Collection")
    for time, file in entries:
        name = Path(os.path.relpath(file, path.parent)).as_posix()
        ElementTree.SubElement(collection, "DataSet", timestep=repr(float(time)), part="0", file=name)
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
