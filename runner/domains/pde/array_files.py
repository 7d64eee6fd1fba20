"""Finds the files that a split names, and opens those of MATLAB, NumPy, PyTorch and HDF5."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from runner.base.handles import close_earlier, generation, track
from runner.base.hdf5 import check_stored_size
from runner.base.paths import find_paths, in_order
from runner.base.stamps import Stamp, stamp
from runner.contracts import InputError, beat
from runner.domains.pde import meshes, netcdf
from runner.domains.pde.arrays import ArrayFile, LazyArray, Openers, guarded
from runner.domains.pde.options import FilesOptions, TrajectoriesOptions

_OF_A_SAMPLE = re.compile(r"(\d+)/(.+)")
_LISTS_OF_FRAMES = (".pvd", ".series")


def open_all(paths: Sequence[str], options: FilesOptions) -> list[ArrayFile]:
    """Opens the given files, and the data files in the given folders. A path may be a shell pattern.

    The `.npy` files of one folder count as one file, whose arrays are named after them without the suffix.
    """
    files = [
        file
        for pattern in paths
        for path in in_order(find_paths(pattern), options.numeric_order) or [Path(pattern)]
        for file in _data_files(path, pattern.rstrip("/"), options)
    ]
    opened = []
    if mesh_files := list(filter(meshes.is_mesh, files)):
        opened = meshes.open_meshes(
            mesh_files, options, joins_numbered=isinstance(options, TrajectoriesOptions)
        )
    # A mesh may keep its values in a file of another format, as XDMF does.
    taken = {os.path.realpath(file) for each in opened for file in each.files}
    others = [file for file in files if not meshes.is_mesh(file)]
    for file in (file for file in others if not taken or os.path.realpath(file) not in taken):
        beat()
        with guarded(file):
            if file.suffix.lower() != ".npy":
                opened += _open(file, options)
                continue
            group = [each for each in others if each.suffix.lower() == ".npy" and each.parent == file.parent]
            if group[0] is file:
                openers = {f.stem: partial(np.lib.format.open_memmap, f, mode="r") for f in group}
                opened.append(ArrayFile(file.parent, dict(openers), files=group))
    return opened


def _data_files(path: Path, pattern: str, options: FilesOptions) -> list[Path]:
    """Returns the data files at `path`, which is one match of the user's `pattern`."""
    if path.is_file():
        return [path]
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a data file, or a folder of them.")
    known = tuple(f".{suffix.lstrip('.').lower()}" for suffix in options.suffixes) or _SUFFIXES
    files = [f for f in path.iterdir() if f.name.lower().endswith(known) and f.name[0] != "." and f.is_file()]
    if not isinstance(options, TrajectoriesOptions):  # Each mesh is then a sample, whatever lists it.
        if options.refuse_ambiguous:
            _refuse_iterations(files)
        files = [file for file in files if file.suffix.lower() not in _LISTS_OF_FRAMES] or files
    if not files and (path / "system/controlDict").exists():
        raise InputError(f"{path} is an OpenFOAM case. Run foamToVTK in it, and give '{pattern}/VTK'.")
    if not files:
        raise InputError(
            f"{path} is a folder without data. Fields are read from {', '.join(known)}. "
            f"For the folders inside it, give the pattern '{_inner_pattern(pattern, known)}'."
        )
    return in_order(files, options.numeric_order)


def _inner_pattern(pattern: str, suffixes: tuple[str, ...]) -> str:
    """Returns a pattern for the nearest folders with data inside those that `pattern` matches."""
    for depth in (1, 2):
        files = find_paths(pattern + "/*" * (depth + 1))
        if folders := {f.parent.parts[-depth:] for f in files if f.name.lower().endswith(suffixes)}:
            levels = [set(names) for names in zip(*folders, strict=True)]
            return "/".join([pattern, *(min(names) if len(names) == 1 else "*" for names in levels)])
    return f"{pattern}/*"


def _refuse_iterations(files: Sequence[Path]) -> None:
    """Refuses to take each time of an OpenFOAM case for a solution. In a steady case, only the last is."""
    index = next((file for file in files if file.name.endswith(".vtm.series")), None)
    if index and sum(file.suffix == ".vtm" for file in files) > 1:
        raise InputError(
            f"{index.parent} holds several times of one case, which may include its initial guess. For a "
            "steady case, keep only the last, as foamToVTK -latestTime does. For a transient one, use "
            f"data=trajectories, or name {index.name} to give the model the time. The pattern "
            f"'{index.parent}/*.vtm' takes each as a sample."
        )


def _open(path: Path, options: FilesOptions) -> list[ArrayFile]:
    if options.decode_netcdf and path.suffix.lower() in netcdf.SUFFIXES:
        return [netcdf.open_netcdf(path)]
    reader = _hdf5 if h5py.is_hdf5(path) else _READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"{path} has no known format. Fields are read from {', '.join(_SUFFIXES)}.")
    opened = reader(path)
    if options.decode_netcdf and netcdf.needs_decoding(opened[0]):
        return [netcdf.open_netcdf(path)]
    return opened


@functools.lru_cache(maxsize=128)
def _handle(path: Path, version: Stamp | None, current: tuple[int, int]) -> h5py.File:
    """Opens an HDF5 file once for each `version` and each `generation()`, which key the cache."""
    return track(path, h5py.File(path, "r", locking=False))


def _hdf5(path: Path) -> list[ArrayFile]:
    """Opens an HDF5 file, whose arrays stay on disk.

    MATLAB stores all axes in reverse. Numbered groups, as in PDEBench, are stacked as samples.
    """
    with path.open("rb") as raw:
        is_matlab = raw.read(6) == b"MATLAB"
    close_earlier(path, only_if_changed=True)
    version = stamp(path)

    @functools.lru_cache(maxsize=8)
    def dataset(name: str, current: tuple[int, int]) -> h5py.Dataset:
        return _handle(path, version, current)[name]

    def lazy(name: str) -> LazyArray:
        stored = dataset(name, generation())
        check_stored_size(stored)
        if is_matlab:
            return LazyArray(
                stored.shape[::-1], stored.dtype, lambda index: dataset(name, generation())[index[::-1]].T
            )
        return LazyArray(stored.shape, stored.dtype, lambda index: dataset(name, generation())[index])

    def stacked(members: list[str]) -> LazyArray:
        first = lazy(members[0])

        def read(index: tuple[Any, ...]) -> Any:
            name = members[index[0]]
            stored = dataset(name, generation())
            if stored.shape != first.shape:
                raise InputError(
                    f"{path}: '{name}' has the shape {stored.shape}, but '{members[0]}' has {first.shape}. "
                    "All samples need the same shape."
                )
            return stored[index[1:]]

        return LazyArray((len(members), *first.shape), first.dtype, read)

    names, by_sample, attributes = _list_hdf5(path, is_matlab)
    openers: Openers = {name: partial(lazy, name) for name in names}
    for name, members in by_sample.items():
        openers[name] = partial(stacked, sorted(members, key=lambda member: int(member.partition("/")[0])))
    numbers = {name: value for name, value in attributes[""].items() if np.asarray(value).dtype.kind in "iuf"}
    openers |= {name: partial(np.asarray, value) for name, value in numbers.items() if name not in openers}
    return [ArrayFile(path, openers, attributes=attributes)]


def _list_hdf5(path: Path, is_matlab: bool) -> tuple[list[str], dict[str, list[str]], dict[str, Any]]:
    """Returns a file's plain arrays, the copies of each array in numbered groups, and all attributes."""
    names: list[str] = []
    by_sample: dict[str, list[str]] = {}
    with h5py.File(path, "r", locking=False) as file:
        attributes = {"": dict(file.attrs)}

        def visit(name: str, item: Any) -> None:
            if (match := _OF_A_SAMPLE.fullmatch(name)) and isinstance(item, h5py.Dataset):
                by_sample.setdefault(match[2], []).append(name)
            elif isinstance(item, h5py.Dataset):
                names.append(name)
            if not (is_matlab or name[0].isdecimal()):
                attributes[name] = dict(item.attrs)

        file.visititems(visit)
    return names, by_sample, attributes


def _matlab(path: Path) -> list[ArrayFile]:
    from scipy.io import loadmat, whosmat

    @functools.cache
    def read(name: str) -> np.ndarray:
        return loadmat(path, variable_names=[name], appendmat=False)[name]

    return [ArrayFile(path, {name: partial(read, name) for name, _, _ in whosmat(path, appendmat=False)})]


def _numpy(path: Path) -> list[ArrayFile]:
    @functools.cache
    def read(name: str) -> np.ndarray:
        with np.load(path, allow_pickle=False) as archive:
            return archive[name]

    with np.load(path, allow_pickle=False) as archive:
        return [ArrayFile(path, {name: partial(read, name) for name in archive.files})]


def _pytorch(path: Path) -> list[ArrayFile]:
    def openers(content: Any) -> Openers:
        if not isinstance(content, Mapping):
            raise ValueError("it holds neither a dict of tensors nor a list of such dicts")
        return {
            str(key): partial(value.numpy, force=True)
            for key, value in content.items()
            if isinstance(value, torch.Tensor)
        }

    content = torch.load(path, map_location="cpu", weights_only=True)
    if isinstance(content, list) and content:
        return [ArrayFile(path, openers(sample), number=number) for number, sample in enumerate(content)]
    return [ArrayFile(path, openers(content))]


_READERS = {".mat": _matlab, ".npz": _numpy, ".pt": _pytorch, ".pth": _pytorch, ".h5": _hdf5, ".hdf5": _hdf5}
_SUFFIXES = (*_READERS, ".npy", *netcdf.SUFFIXES, *meshes.SUFFIXES)
