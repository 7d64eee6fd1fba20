"""Chooses VTK's reader for a file, and reads the blocks of one time step."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.base.stamps import cached_for_files
from runner.contracts import InputError
from runner.domains.pde.arrays import guarded
from runner.domains.pde.meshes.toolkit import arrays_of, checked, new, to_vtk

Block = tuple[tuple[str, ...], Any]
"""The names of a block and of the groups around it, from the outside in, and its VTK data set."""

_XML = {
    "u": "UnstructuredGrid",
    "p": "PolyData",
    "i": "ImageData",
    "r": "RectilinearGrid",
    "s": "StructuredGrid",
}
_LEGACY, _EXODUS, _XDMF = "IOLegacy.DataSetReader", "IOExodus.ExodusIIReader", "IOXdmf2.XdmfReader"
_READERS = {
    ".vtk": _LEGACY,
    **{f".{p}vt{end}": f"IOXML.XML{p.upper()}{kind}Reader" for p in ("", "p") for end, kind in _XML.items()},
    ".vtm": "IOXML.XMLMultiBlockDataReader",
    ".vtkhdf": "IOHDF.HDFReader",
    **dict.fromkeys((".xdmf", ".xmf"), _XDMF),
    **dict.fromkeys((".e", ".exo", ".ex2"), _EXODUS),
}
COLLECTIONS = (".pvd", ".series")
SUFFIXES = (*_READERS, *COLLECTIONS)
_END = "end_of_the_file"


def is_mesh(path: Path) -> bool:
    """Tells by its name whether a file holds a mesh or a series of meshes."""
    return path.suffix.lower() in SUFFIXES


def stored_times(path: Path, files: list[Path]) -> list[float]:
    """Returns the times of the steps that a file holds. `files` are all that it is read from."""

    def read() -> list[float]:
        with _reader(path, files) as reader:
            return _times(reader)

    return [] if _READERS.get(path.suffix.lower()) == _LEGACY else cached_for_files("mesh times", files, read)


def read_blocks(path: Path, files: list[Path], step: int, with_sets: bool) -> list[Block]:
    """Reads one time step of a file. `with_sets` adds the side sets and node sets of Exodus."""
    with _reader(path, files) as reader:
        if reader.IsA("vtkExodusIIReader"):
            return _exodus(reader, step, with_sets)
        if reader.IsA("vtkXMLPUnstructuredDataReader"):  # The pieces stay apart, to find their shared nodes.
            count, pieces = reader.GetNumberOfPieces(), []
            for piece in range(count):
                reader.UpdatePiece(piece, count, 0)
                pieces.append(reader.GetOutput().NewInstance())
                pieces[-1].ShallowCopy(reader.GetOutput())
            return [((), piece) for piece in pieces]
        if len(times := _times(reader)) > 1:
            reader.UpdateTimeStep(times[step])
        else:
            reader.Update()
        return list(_leaves(reader.GetOutputDataObject(0)))


@contextlib.contextmanager
def _reader(path: Path, files: list[Path]) -> Iterator[Any]:
    """Yields a reader that has read the file's header. Whatever VTK reports becomes an `InputError`."""
    if (name := _READERS.get(path.suffix.lower())) is None:
        raise InputError(f"{path} is of no known format. Meshes are read from {', '.join(_READERS)}.")
    for file in files:
        with guarded(file):
            _check_length(file)
    with guarded(path):
        reader, is_text = new(name, FileName=os.fsencode(path)), False
        if name == _LEGACY:
            for kind in ("Scalars", "ColorScalars", "Vectors", "Normals", "Tensors", "TCoords", "Fields"):
                getattr(reader, f"ReadAll{kind}On")()
            with path.open("rb") as file:
                is_text = not re.search(rb"(?im)^\s*binary\s*$", b"".join(file.readlines(2000)[2:5]))
        if is_text:
            # VTK fills a short array of text with arbitrary memory, and reports nothing. So a word is added
            # to the file, which VTK reports as an unknown keyword only if it has read all that came before.
            text = path.read_bytes() + f"\n{_END}\n".encode()
            reader.SetBinaryInputString(text, len(text))
            reader.ReadFromInputStringOn()
        with checked(_END if is_text else None):
            reader.UpdateInformation()
            yield reader


def _check_length(path: Path) -> None:
    """Refuses those files that are cut short on which VTK would crash, or for which it would give zeros."""
    reader = _READERS.get(path.suffix.lower(), "")
    with path.open("rb") as file:
        start = file.read(4)
        file.seek(max(path.stat().st_size - 4096, 0))
        if reader.startswith("IOXML") and b"</VTKFile" not in file.read():
            raise ValueError("it does not end with </VTKFile>, so it is cut short or of another format")
    if reader == _EXODUS and start in (b"CDF\x01", b"CDF\x02"):
        from scipy.io import netcdf_file

        try:
            netcdf_file(path, mmap=True).close()
        except (ValueError, IndexError, TypeError) as error:
            raise ValueError("it is shorter than its header says") from error


def _times(reader: Any) -> list[float]:
    key = new("CommonExecutionModel.StreamingDemandDrivenPipeline").TIME_STEPS()
    return list(reader.GetOutputInformation(0).Get(key) or ())


def _exodus(reader: Any, step: int, with_sets: bool) -> list[Block]:
    for kind in (reader.NODAL, reader.ELEM_BLOCK, reader.GLOBAL):
        reader.SetAllArrayStatus(kind, 1)
    for kind in (reader.SIDE_SET, reader.NODE_SET):
        for index in range(reader.GetNumberOfObjects(kind)):
            reader.SetObjectStatus(kind, index, with_sets)
    reader.ApplyDisplacementsOff()
    reader.GenerateImplicitNodeIdArrayOn()
    reader.SetTimeStep(step)
    reader.Update()
    blocks = list(_leaves(reader.GetOutput()))
    histories = {reader.GetGlobalResultArrayName(i) for i in range(reader.GetNumberOfGlobalResultArrays())}
    for _, block in blocks:  # A global variable comes with its values at all times.
        for name, values in arrays_of(block.GetFieldData()).items():
            if name in histories:
                block.GetFieldData().AddArray(to_vtk(values[step : step + 1], name))
    return blocks


def _leaves(data: Any, names: tuple[str, ...] = ()) -> Iterator[Block]:
    """Yields the data sets in a tree of blocks, each with the field data of the groups around it."""
    if data is None or data.IsA("vtkDataSet"):
        yield from [] if data is None else [(names, data)]
        return
    if not data.IsA("vtkDataObjectTree"):
        raise ValueError(f"it holds a {data.GetClassName()}, and no mesh or grid")
    children = data.NewTreeIterator()
    children.VisitOnlyLeavesOff()
    children.TraverseSubTreeOff()
    children.InitTraversal()
    while not children.IsDoneWithTraversal():
        child, name = children.GetCurrentDataObject(), children.GetCurrentMetaData().Get(data.NAME())
        for key, values in arrays_of(data.GetFieldData()).items():
            child.GetFieldData().AddArray(to_vtk(values, key))
        yield from _leaves(child, (*names, name) if name else names)
        children.GoToNextItem()
