"""Named arrays in MATLAB, NumPy, PyTorch and HDF5 files, with the sample axis first."""

import math
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from runner.base.claims import refuse_hollow
from runner.contracts import InputError

_MOST_SAMPLES = 10**8
_MOST_VALUES = 10**9


class _LazyDataset:
    """Reads one sample at a time. MATLAB stores all axes in reverse."""

    def __init__(self, path: Path, name: str, is_matlab: bool) -> None:
        self._path, self._name, self._is_matlab = path, name, is_matlab
        self._opened: dict[int, h5py.Dataset] = {}
        dataset = self._dataset()
        refuse_hollow(dataset)
        self.shape, self.dtype = dataset.shape[:: -1 if is_matlab else 1], dataset.dtype

    def _dataset(self) -> h5py.Dataset:
        # A handle does not survive the fork into a loader worker.
        if os.getpid() not in self._opened:
            self._opened[os.getpid()] = h5py.File(self._path, "r", locking=False)[self._name]
        return self._opened[os.getpid()]

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._dataset()[..., index].T if self._is_matlab else self._dataset()[index]


def _hdf5(path: Path) -> dict[str, Callable[[], Any]]:
    with path.open("rb") as raw:
        is_matlab = raw.read(6) == b"MATLAB"
    names: list[str] = []
    with h5py.File(path, "r", locking=False) as file:
        file.visititems(lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None)
    return {name: partial(_LazyDataset, path, name, is_matlab) for name in names}


def _matlab(path: Path) -> dict[str, Callable[[], Any]]:
    from scipy.io import loadmat, whosmat

    def read(name: str) -> np.ndarray:
        return loadmat(path, variable_names=[name], appendmat=False)[name]

    return {name: partial(read, name) for name, _, _ in whosmat(path, appendmat=False)}


def _numpy(path: Path) -> dict[str, Callable[[], Any]]:
    def read(name: str) -> np.ndarray:
        with np.load(path, allow_pickle=False) as archive:
            return archive[name]

    with np.load(path, allow_pickle=False) as archive:
        return {name: partial(read, name) for name in archive.files}


def _pytorch(path: Path) -> dict[str, Callable[[], Any]]:
    content = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(content, Mapping):
        raise ValueError("it holds no dict of tensors")
    return {
        str(name): value.detach().numpy for name, value in content.items() if isinstance(value, torch.Tensor)
    }


_READERS = {".mat": _matlab, ".npz": _numpy, ".pt": _pytorch, ".pth": _pytorch}
_READERS |= dict.fromkeys((".h5", ".hdf5"), _hdf5)


class ArrayFile:
    """HDF5, which includes MATLAB v7.3, stays on disk. Of the others, the wanted arrays are read whole."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise InputError(
                f"{path} {'is a folder' if path.exists() else 'does not exist'}. Name a data file."
            )
        reader = _hdf5 if h5py.is_hdf5(path) else _READERS.get(path.suffix.lower())
        if reader is None:
            raise InputError(f"{path} is of no known format. Fields are read from {', '.join(_READERS)}.")
        self._openers = self.guarded(partial(reader, path))
        self.names = list(self._openers)

    def open(self, name: str) -> Any:
        """Has `shape` and `dtype`, and gives a sample by its index."""
        array = self.guarded(self._openers[name])
        if array.dtype.kind not in "biuf":
            raise InputError(f"{self.path}: '{name}' holds {array.dtype}, not real numbers.")
        if math.prod(array.shape[:1]) > _MOST_SAMPLES or math.prod(array.shape[1:]) > _MOST_VALUES:
            raise InputError(
                f"{self.path}: '{name}' is {array.shape}, beyond {_MOST_SAMPLES:.0e} samples of "
                f"{_MOST_VALUES:.0e} values. Split or subsample it."
            )
        return array

    def guarded(self, read: Callable[[], Any]) -> Any:
        try:
            return read()
        except InputError:
            raise
        except Exception as error:  # Each library has its own errors for a file that is cut short or foreign.
            is_pickle = "weights_only" in str(error) or "allow_pickle" in str(error)
            cause = (
                "it holds more than tensors, and is not unpickled" if is_pickle else str(error) or repr(error)
            )
            raise InputError(
                f"{self.path} cannot be read: {cause.splitlines()[0].rstrip('.')}. Copy or export it again."
            ) from error
