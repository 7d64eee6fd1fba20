"""Chooses VTK's reader for a file, and reads the blocks of one time step."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from runner.base.stamps import cached_for_files, stamp
from runner.contracts import InputError
from runner.domains.pde.arrays import guarded
from runner.domains.pde.meshes.geometry import count
from runner.domains.pde.meshes.members import check_length, with_members
from runner.domains.pde.meshes.toolkit import arrays_of, checked, data_at, new, to_vtk

Block = tuple[tuple[str, ...], Any]
"""The names of a block and of the groups around it, from the outside in, and its VTK data set."""

_XML = {
    "u": "UnstructuredGrid",
    "p": "PolyData",
    "i": "ImageData",
    "r": "RectilinearGrid",
    "s": "StructuredGrid",
}
_READERS = {
    ".vtk": "IOLegacy.DataSetReader",
    **{f".{p}vt{end}": f"IOXML.XML{p.upper()}{kind}Reader" for p in ("", "p") for end, kind in _XML.items()},
    ".vtm": "IOXML.XMLMultiBlockDataReader",
    ".vtkhdf": "IOHDF.HDFReader",
    **dict.fromkeys((".xdmf", ".xmf"), "IOXdmf2.XdmfReader"),
    **dict.fromkeys((".e", ".exo", ".ex2"), "IOExodus.ExodusIIReader"),
    ".cgns": "IOCGNSReader.CGNSReader",
}
COLLECTIONS = (".pvd", ".series")
SUFFIXES = (*_READERS, *COLLECTIONS)
_END = "end_of_the_file"


class Part(NamedTuple):
    """One time step of one file. `files` are all that it is read from, and `version` has their stamps."""

    path: Path
    files: tuple[Path, ...]
    version: int
    name: str = ""
    step: int = 0

    @classmethod
    def of(cls, path: Path, name: str = "") -> "Part":
        """Returns the first step of a file."""
        files = tuple(dict.fromkeys(with_members(path)))
        return cls(path, files, hash(tuple(map(stamp, files))), name)


def is_mesh(path: Path) -> bool:
    """Tells by its name whether a file holds a mesh or a series of meshes."""
    return path.suffix.lower() in SUFFIXES


def stored_times(part: Part) -> list[float]:
    """Returns the times of the steps that a file holds, from its header."""

    def read() -> list[float]:
        with _reader(part) as reader:
            return _times(reader)

    return [] if part.path.suffix.lower() == ".vtk" else cached_for_files("mesh times", part.files, read)


def read_blocks(part: Part, with_sets: bool = False) -> list[Block]:
    """Reads one time step of a file. `with_sets` adds the side sets and node sets of Exodus."""
    if part.path.suffix.lower() == ".vtk":
        with guarded(part.path):
            return list(_leaves(_legacy(part.path)))
    with _reader(part) as reader:
        if reader.IsA("vtkExodusIIReader"):
            return _exodus(reader, part.step, with_sets)
        if reader.IsA("vtkXMLPUnstructuredDataReader"):
            return list(_pieces(reader))
        if reader.IsA("vtkCGNSReader"):
            if len(_times(reader)) > 1:  # Solvers differ in how they link a solution to its time.
                raise InputError(f"{part.path} has several time steps. Export a file for each step.")
            reader.EnableAllPointArrays()
            reader.EnableAllCellArrays()
        if len(times := _times(reader)) > 1:
            reader.UpdateTimeStep(times[part.step])
        else:
            reader.Update()
        blocks = list(_leaves(reader.GetOutputDataObject(0)))
        if reader.IsA("vtkXdmfReader"):
            for _, block in blocks:
                _restore_components(block, part.path)
        return blocks


def _pieces(reader: Any) -> Iterator[Block]:
    """Yields the pieces of a parallel file one by one, so that their shared nodes can be found."""
    total = reader.GetNumberOfPieces()
    for number in range(total):
        reader.UpdatePiece(number, total, 0)
        piece = reader.GetOutput().NewInstance()
        piece.ShallowCopy(reader.GetOutput())
        yield (), piece


@contextlib.contextmanager
def _reader(part: Part) -> Iterator[Any]:
    """Yields a reader that has read the file's header. Whatever VTK reports becomes an `InputError`.

    Each read has a new reader. One that was kept would hold files open, and XDMF's would give the arrays of
    an earlier step in place of absent ones.
    """
    path = part.path
    if (name := _READERS.get(path.suffix.lower())) is None:
        raise InputError(f"{path} has no known format. Meshes are read from {', '.join(_READERS)}.")
    for file in part.files:
        check_length(file, part.version)
    with guarded(path), checked(mutes=not name.startswith("IOXML")):
        reader = new(name, FileName=os.fsencode(path))
        reader.UpdateInformation()
        yield reader


def _legacy(path: Path) -> Any:
    with path.open("rb") as raw:
        header = raw.read(2000).lower().split(b"\n", 2)[-1].split()
    is_text, is_curved = header[:1] == [b"ascii"], header[2:3] == [b"structured_grid"]
    reader = new(
        "IOLegacy.StructuredGridReader" if is_curved else _READERS[".vtk"], FileName=os.fsencode(path)
    )
    for kind in ("Scalars", "ColorScalars", "Vectors", "Normals", "Tensors", "TCoords", "Fields"):
        getattr(reader, f"ReadAll{kind}On")()
    if is_text:
        # VTK fills a short array of text with arbitrary memory, and reports nothing. So a word is added to
        # the file, which VTK reports as an unknown keyword only if it has read all that came before.
        text = path.read_bytes() + f"\n{_END}\n".encode()
        reader.SetBinaryInputString(text, len(text))
        reader.ReadFromInputStringOn()
    with checked(_END if is_text else None):
        if is_curved:  # `Update` would first scan the file for its extent, and crash if it is cut short.
            reader.ReadMeshSimple(os.fsencode(path), grid := new("CommonDataModel.StructuredGrid"))
            return grid
        reader.Update()
        return reader.GetOutputDataObject(0)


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
    names = {reader.GetGlobalResultArrayName(i) for i in range(reader.GetNumberOfGlobalResultArrays())}
    for _, block in blocks:  # A global variable comes with its values at all times. The rest is notes.
        histories = arrays_of(block.GetFieldData())
        block.SetFieldData(new("CommonDataModel.FieldData"))
        for name in sorted(names & histories.keys()):
            block.GetFieldData().AddArray(to_vtk(histories[name][step : step + 1], name))
    return blocks


def _restore_components(block: Any, path: Path) -> None:
    """Shapes the arrays that XDMF gives no type, as VTK's own writer does. The reader leaves them flat."""
    for location in ("points", "cells"):
        for name, values in arrays_of(data_at(block, location)).items():
            if values.ndim == 1 and len(values) != (rows := count(block, location)):
                attributes = ElementTree.parse(path).iter("Attribute")
                items = [item for each in attributes if each.get("Name") == name for item in each]
                if items and rows * int(items[0].get("Dimensions", "1").split()[-1]) == len(values):
                    data_at(block, location).AddArray(to_vtk(values.reshape(rows, -1), name))


def _leaves(data: Any, names: tuple[str, ...] = ()) -> Iterator[Block]:
    """Yields the data sets in a tree of blocks, each with the field data of the groups around it."""
    if data is None:
        return
    if data.IsA("vtkDataSet"):
        yield names, data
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
