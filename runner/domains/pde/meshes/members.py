"""Finds the files that a mesh file refers to, and refuses those that VTK would misread without a word."""

import functools
import math
import re
from pathlib import Path
from xml.etree import ElementTree

import h5py

from runner.contracts import InputError, beat
from runner.domains.pde.arrays import guarded


def member(index: Path, name: str) -> Path:
    """Returns the file that `index` lists under a name."""
    if not (path := index.parent / name.replace("\\", "/")).is_file():
        raise InputError(
            f"{index} lists {path}, which does not exist. Copy it there, or remove its entry. "
            "Meshes can also be named without their index, by a pattern such as 'run/*.vtk'."
        )
    return path


def with_members(path: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """Returns a file and those that it refers to: its pieces, its blocks, or its heavy data."""
    beat()
    suffix, names = path.suffix.lower(), []
    with guarded(path):
        if re.fullmatch(r"\.(pvt.|vtm|xd?mf|xml)", suffix) and path not in above:
            for item in ElementTree.parse(path).iter():
                if item.get("Format", "").upper() in ("HDF", "BINARY") and (
                    text := (item.text or "").strip()
                ):
                    names.append(text.rpartition(":")[0] or text)
                names.append(item.get("Source") or item.get("file") or item.get("href") or "")
    members = [member(path, name) for name in dict.fromkeys(names) if name]
    return [path, *(file for each in members for file in with_members(each, (*above, path)))]


@functools.lru_cache(maxsize=2**14)
def check_length(path: Path, version: int) -> None:
    """Refuses a file with too few values, if VTK would crash or give zeros. `version` keys the cache."""
    with guarded(path), path.open("rb") as file:
        start, suffix = file.read(4), path.suffix.lower()
        file.seek(max(path.stat().st_size - 4096, 0))
        if re.fullmatch(r"\.p?vt[upirsm]", suffix) and b"</VTKFile" not in file.read():
            raise ValueError("it does not end with </VTKFile>, so it is cut short or of another format")
        if suffix in (".xdmf", ".xmf"):
            _check_xdmf(path)
        elif start in (b"CDF\x01", b"CDF\x02"):
            from scipy.io import netcdf_file

            try:
                netcdf_file(path, mmap=True).close()
            except (ValueError, IndexError, TypeError) as error:
                raise ValueError("it is shorter than its header says") from error


def _check_xdmf(path: Path) -> None:
    for item in ElementTree.parse(path).iter("DataItem"):
        beat()
        text, kind = (item.text or "").strip(), item.get("Format", "XML").upper()
        if len(item) or item.get("Reference") or not item.get("Dimensions") or kind not in ("XML", "HDF"):
            continue
        declared, found = math.prod(map(int, item.attrib["Dimensions"].split())), len(text.split())
        if kind == "HDF":
            name, _, key = text.rpartition(":")
            with guarded(heavy := member(path, name)), h5py.File(heavy, "r", locking=False) as file:
                found = min(file[key].size, declared)
        if found != declared:
            raise ValueError(f"the DataItem '{text[:40].split(chr(10))[0]}' has {found} of {declared} values")
