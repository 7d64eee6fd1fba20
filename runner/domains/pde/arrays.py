"""Defines the form in which every reader offers a file: a collection of named arrays."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from runner.base.errors import InputError, RunError

_MOST_SAMPLES = 10**8
_MOST_VALUES = 10**11
_COMPLEX_PARTS = (("real", "imag"), ("r", "i"))

Openers = dict[str, Callable[[], Any]]


@dataclass(frozen=True)
class LazyArray:
    """An array that stays on disk. Its index is a tuple with an integer or a slice for each axis."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[tuple[Any, ...]], Any]

    def __getitem__(self, index: Any) -> Any:
        return self.read(index)


class Mesh(Protocol):
    """The geometry that the arrays of a solver's file lie on."""

    location: Literal["points", "cells"]
    """Whether the arrays have a value for each point, or for each cell."""
    dimension: int
    """The highest dimension among the cells: 3 for a volume, 2 for a surface, or 0 for bare points."""
    is_surface: bool
    """Whether the mesh is a surface in space, and neither a volume nor the domain of a 2-D simulation."""

    def at(self, location: Literal["points", "cells"]) -> "ArrayFile":
        """Returns the same file, read at the given location."""

    def write(
        self,
        path: Path,
        frame: int | None,
        arrays: Mapping[str, np.ndarray],
        channels: Mapping[str, Sequence[str]],
        time: float | None = None,
    ) -> None:
        """Writes a `.vtu` file with the mesh and the data of a stored frame, and with `arrays` added.

        Each array is shaped (*points, channels). `channels` may name that last axis, for each array. If
        `frame` is None, the file has the geometry of the first frame, and none of the stored data.
        """


@dataclass
class ArrayFile:
    """The named arrays of one file, whatever its format. The files of a series count as one."""

    path: Path
    openers: Openers
    _: KW_ONLY
    files: Sequence[Path] = ()
    """All files that the arrays are read from. By default that is `path`."""
    number: int | None = None
    """The sample's number in its file, if these are the arrays of just one sample or trajectory."""
    attributes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The HDF5 attributes, by the name of their group or array."""
    axes: Mapping[str, str] = field(default_factory=dict)
    """The axes of those arrays for which the format states them, in the letters of `data.axes`."""
    dimensions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The names of each array's dimensions, in a format that has them."""
    auxiliary: Collection[str] = ()
    """The arrays that are no fields of the solver, such as times, areas and ids. They are read on request."""
    mesh: Mesh | None = None

    def __post_init__(self) -> None:
        self.names, self.files = list(self.openers), self.files or [self.path]

    @property
    def fields(self) -> list[str]:
        """The names of the arrays that are not auxiliary."""
        return [name for name in self.names if name not in self.auxiliary]

    def open(self, name: str) -> Any:
        """Returns an array of real or complex numbers, which has `shape` and `dtype` and can be indexed."""
        with guarded(self.path):
            array = self.openers[name]()
        if array.dtype.names in _COMPLEX_PARTS:
            array = _as_complex(array)
        if array.dtype.kind not in "biufc":
            raise InputError(f"{self.path}: '{name}' holds {array.dtype}, not numbers.")
        if math.prod(array.shape[:1]) > _MOST_SAMPLES or math.prod(array.shape[1:]) > _MOST_VALUES:
            raise InputError(
                f"{self.path}: '{name}' has the shape {array.shape}, but at most {_MOST_SAMPLES:.0e} "
                f"samples of {_MOST_VALUES:.0e} values can be read. Split or subsample it."
            )
        return array


def _as_complex(pairs: Any) -> LazyArray:
    """Joins the real and the imaginary part, which MATLAB and NetCDF store as a record of two numbers."""
    real, imaginary = pairs.dtype.names

    def read(index: tuple[Any, ...]) -> Any:
        values = pairs[index]
        return values[real] + 1j * values[imaginary]

    return LazyArray(pairs.shape, np.result_type(pairs.dtype[0], np.complex64), read)


@contextlib.contextmanager
def guarded(path: Path) -> Iterator[None]:
    """Turns any error in reading `path` into an `InputError` that names the file."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:  # Each library has its own errors for a file that is cut short or foreign.
        is_pickle = "weights_only" in str(error) or "allow_pickle" in str(error)
        cause = "it holds more than tensors, and is not unpickled" if is_pickle else str(error) or repr(error)
        raise InputError(
            f"{path} cannot be read: {cause.splitlines()[0].rstrip('.')}. Copy or export it again."
        ) from error
