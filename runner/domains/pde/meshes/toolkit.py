"""Calls VTK: makes its objects, converts its arrays, and collects the errors that it prints."""

import contextlib
import functools
import os
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from runner.base.errors import import_extra

Arrays = dict[str, np.ndarray]

LOCK = threading.RLock()
"""Held while VTK works, since its messages are global. A fork waits for it, to inherit the real stderr."""
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


@functools.cache
def _module(name: str) -> Any:
    # A pool of threads would not survive the fork into a loader worker.
    import_extra("vtkmodules.vtkCommonCore", "meshes").vtkSMPTools.SetBackend("Sequential")
    return import_extra(f"vtkmodules.{name}", "meshes")


def new(name: str, **settings: Any) -> Any:
    """Makes an object, such as `IOXML.XMLPolyDataReader`, and calls `Set…` for each of the settings."""
    module, kind = name.split(".")
    made = getattr(_module(f"vtk{module}"), f"vtk{kind}")()
    for key, value in settings.items():
        getattr(made, f"Set{key}")(value)
    return made


def filtered(name: str, *inputs: Any, **settings: Any) -> Any:
    """Returns the output of a VTK filter."""
    algorithm = new(name, **settings)
    for each in inputs:
        algorithm.AddInputDataObject(each)
    algorithm.Update()
    return algorithm.GetOutputDataObject(0)


def to_numpy(array: Any) -> np.ndarray:
    """Returns a VTK array as (tuples,) or (tuples, components), without a copy where that is possible."""
    return _module("util.numpy_support").vtk_to_numpy(array)


def to_vtk(values: np.ndarray, name: str = "", array_type: int | None = None) -> Any:
    """Returns a copy of `values`, which are (tuples,) or (tuples, components), as a VTK array."""
    array = _module("util.numpy_support").numpy_to_vtk(values, deep=True, array_type=array_type)
    array.SetName(name)
    return array


def arrays_of(data: Any) -> Arrays:
    """Returns the numeric arrays of a data set's point data, cell data or field data."""
    arrays = (data.GetArray(index) for index in range(data.GetNumberOfArrays()))
    return {array.GetName(): to_numpy(array) for array in arrays if array is not None and array.GetName()}


def with_arrays(geometry: Any, arrays: Mapping[str, Arrays]) -> Any:
    """Returns a data set with the given geometry, and with the arrays of `points`, `cells` and `field`."""
    made = geometry.NewInstance()
    made.CopyStructure(geometry)
    for location, own in arrays.items():
        for name, values in own.items():
            data_at(made, location).AddArray(to_vtk(values, name))
    return made


def data_at(dataset: Any, location: str) -> Any:
    """Returns the point data, cell data or field data of a data set."""
    return dataset.GetAttributesAsFieldData(("points", "cells", "field").index(location))


@contextlib.contextmanager
def checked(expected: str | None = None, mutes: bool = False) -> Iterator[None]:
    """Raises a `ValueError` if VTK reports an error or a warning, in place of printing it.

    VTK raises nothing itself, and goes on with partial data. If `expected` is given, VTK must report that,
    and nothing else. `mutes` also catches what HDF5, libxml2 and Exodus write straight to stderr.
    """
    window, logger = new("CommonCore.StringOutputWindow"), _module("vtkCommonCore").vtkLogger
    printed: list[str] = []
    with LOCK:
        previous, verbosity = window.GetInstance(), logger.GetCurrentVerbosityCutoff()
        window.SetInstance(window)
        logger.SetStderrVerbosity(logger.VERBOSITY_ERROR if mutes else logger.VERBOSITY_OFF)
        try:
            with _stderr_into(printed) if mutes else contextlib.nullcontext():
                yield
        finally:
            window.SetInstance(previous)
            logger.SetStderrVerbosity(verbosity)
            reported = os.fsencode(window.GetOutput() or "").decode(errors="replace")
            problems = re.findall(r"(?:ERROR|Warning): In .*\n(.*)", reported)
            problems += re.findall(r"(?:XDMF Error in .*? line \d+| ERR\|) (.*)", "".join(printed))
            # VTK's writer of XDMF gives most arrays the type None, which its reader reports and then reads.
            for problem in problems:
                if "Attribute Type None" not in problem and not (expected and expected in problem):
                    raise ValueError(re.sub(r"^vtk\w+ \(\w+\): | for file: *$", "", problem))
    if expected and not problems:
        raise ValueError("an array has fewer values than it declares, or one that is no number")


@contextlib.contextmanager
def _stderr_into(texts: list[str]) -> Iterator[None]:
    with tempfile.TemporaryFile() as file:
        stderr = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            file.seek(0)
            texts.append(file.read().decode(errors="replace"))
