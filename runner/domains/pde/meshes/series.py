"""Finds out which files and time steps make up each single mesh or series of meshes."""

import itertools
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from runner.base.stamps import cached_for_files, stamp
from runner.contracts import InputError, beat
from runner.domains.pde.arrays import guarded
from runner.domains.pde.meshes.formats import COLLECTIONS, read_blocks, stored_times
from runner.domains.pde.meshes.toolkit import arrays_of

_LAST_NUMBER = re.compile(r"(.*?)(\d+(?:\.\d+)?(?:[eE][-+]\d+)?)(\D*)")
TIME_NAMES = ("TimeValue", "TIME")


@dataclass(frozen=True)
class Part:
    """One time step of one file. `files` are all that it is read from, and `version` has their stamps."""

    path: Path
    files: tuple[Path, ...]
    version: int
    step: int = 0
    name: str = ""


@dataclass
class Series:
    """The frames of a series in increasing time, each made of one or more parts. A single mesh has one."""

    path: Path
    frames: list[tuple[Part, ...]]
    times: list[float]

    def files(self) -> list[Path]:
        """Returns each file that is read, once."""
        parts = {part.path: part for frame in self.frames for part in frame}
        return list(dict.fromkeys([self.path, *(file for part in parts.values() for file in part.files)]))


def find_series(files: Sequence[Path], joins_numbered: bool) -> list[Series]:
    """Returns the meshes and series in `files`, without those that another of the files includes."""
    collections = {file: _collection(file) for file in files if file.suffix.lower() in COLLECTIONS}
    parts = {file: _part(file) for file in files if file not in collections}
    members = {file: series.files() for file, series in collections.items()}
    listed, repeated = {m.resolve() for part in parts.values() for m in part.files[1:]}, set()
    for file in sorted(members, key=lambda file: -len(members[file])):
        own = {member.resolve() for member in members[file][1:]}
        repeated |= {file} if own <= listed else set()
        listed |= own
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


def _part(path: Path, name: str = "") -> Part:
    files = tuple(dict.fromkeys(_with_members(path)))
    return Part(path, files, hash(tuple(map(stamp, files))), name=name)


def _with_members(path: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """Returns a file and those that it refers to: its pieces, its blocks, or the heavy data of XDMF."""
    beat()
    if path in above or not re.fullmatch(r"\.(pvt.|vtm|xd?mf|xml)", path.suffix.lower()):
        return [path]
    names = []
    with guarded(path):
        for item in ElementTree.parse(path).iter():
            if item.get("Format", "").upper() in ("HDF", "BINARY") and (text := (item.text or "").strip()):
                names.append(text.rpartition(":")[0] or text)
            names.append(item.get("Source") or item.get("file") or item.get("href") or "")
    members = [_member(path, name) for name in dict.fromkeys(names) if name]
    return [path, *(file for member in members for file in _with_members(member, (*above, path)))]


def _member(index: Path, name: str) -> Path:
    if not (path := index.parent / name.replace("\\", "/")).is_file():
        raise InputError(f"{index} lists {path}, which does not exist. Copy it there, or remove its entry.")
    return path


def _steps(part: Part) -> Series:
    """Returns the time steps within one file. Of two with the same time, the later one counts."""
    times = stored_times(part.path, list(part.files))
    steps = sorted({time: step for step, time in enumerate(times)}.items())
    frames = [(Part(part.path, part.files, part.version, step),) for _, step in steps]
    return Series(part.path, list(frames) or [(part,)], [time for time, _ in steps])


def _collection(path: Path) -> Series:
    """Reads a `.pvd` or a `.series`. A restart lists some times again, and its entries replace the old."""
    with guarded(path):
        if path.suffix.lower() == ".pvd":
            items = [item.attrib for item in ElementTree.parse(path).iter("DataSet")]
            entries = [
                (i.get("timestep", 0), i.get("name") or i.get("part", ""), i.get("file")) for i in items
            ]
        else:
            entries = [
                (i.get("time"), "", i.get("name")) for i in json.loads(path.read_bytes()).get("files", [])
            ]
        if not entries or any(
            time is None or not file or not math.isfinite(float(time)) for time, _, file in entries
        ):
            raise ValueError("it must list at least one file, and each with its time")
    by_time: dict[float, dict[str, list[str]]] = {}
    for time, name, file in entries:
        by_time.setdefault(float(f"{float(time):.14g}"), {}).setdefault(name, []).append(str(file))
    # Files that share each of their times are parts that the solver did not number, and no restart.
    are_parts = all(len(set(files)) > 1 for parts in by_time.values() for files in parts.values())
    frames = [
        tuple(
            _part(_member(path, file), name)
            for name, files in sorted(by_time[time].items())
            for file in (files if are_parts else files[-1:])
        )
        for time in sorted(by_time)
    ]
    return Series(path, frames, sorted(by_time))


def _numbered(meshes: list[Series]) -> Series:
    """Joins single meshes in the order of their numbers, which are the times unless the files state those."""
    numbers = {mesh.path: float(_LAST_NUMBER.findall(mesh.path.stem)[-1][1]) for mesh in meshes}
    meshes = sorted(meshes, key=lambda mesh: numbers[mesh.path])
    times = [numbers[mesh.path] for mesh in meshes]
    if (
        _stated_time(meshes[0])
        and len({*(stated := [t for m in meshes for t in _stated_time(m) or [math.nan]])}) > 1
    ):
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
        fields = [
            arrays_of(data.GetFieldData()) for _, data in read_blocks(mesh.path, mesh.files(), 0, False)
        ]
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
