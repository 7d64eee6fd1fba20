"""Systems of frames as one numbered source, and how often training draws each."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.contracts import InputError, OptionError, Quantity, Source, fingerprint
from runner.domains.atomistic.data.deepmd import folder_stores, hdf5_stores, read_sets
from runner.domains.atomistic.data.extxyz import XyzSet
from runner.domains.atomistic.data.frames import FrameSet, Sample

HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")
XYZ_SUFFIXES = (".xyz", ".extxyz")


class System(NamedTuple):
    """The unit that is weighted: a DeePMD system, or an XYZ file."""

    sets: Sequence[FrameSet]
    identity: object
    """With the content of `files`, all that its frames depend on, as JSON data."""
    files: Sequence[str] = ()


def find_systems(location: str, stored_as: dict[str, str]) -> list[System]:
    """The systems in a folder, an XYZ file, an HDF5 file or one group of it (`file.hdf5#/group`)."""
    path, group = Path(location).expanduser(), "/"
    if not path.exists() and "#" in location:
        file, _, group = location.rpartition("#")
        path = Path(file).expanduser()
    if not path.exists():
        raise InputError(f"{path}: no such file or folder.")
    systems = []
    if path.is_dir():
        for folder in folder_stores(path):
            identity = [folder.read_entries, "nopbc" in folder.entries, stored_as]
            systems.append(System(read_sets(folder, stored_as), identity, folder.files))
    elif path.suffix.lower() in HDF5_SUFFIXES:
        for store in hdf5_stores(path, group or "/"):
            identity = [store.path.rpartition("#")[2], stored_as]
            systems.append(System(read_sets(store, stored_as), identity, [] if systems else store.files))
    elif path.suffix.lower() in XYZ_SUFFIXES:
        systems.append(System([XyzSet(path, stored_as)], stored_as, [str(path)]))
    else:
        raise InputError(
            f"{path}: expected a folder or a file ending in {', '.join(HDF5_SUFFIXES + XYZ_SUFFIXES)}."
        )
    if not systems:
        raise InputError(
            f"{location}: holds no frames. A system is a folder or group with type.raw and set.*; "
            "XYZ and HDF5 files must be named themselves."
        )
    return systems


def system_probabilities(sizes: np.ndarray, auto_prob: str, sys_probs: Sequence[float] | None) -> np.ndarray:
    """(systems,) the chance that a draw comes from each, by DeePMD's rules."""
    if sys_probs is not None:
        given = np.array(sys_probs)
        if len(given) != len(sizes):
            raise OptionError("data.sys_probs", sys_probs, f"the data has {len(sizes)} systems.")
        is_free = given < 0
        rest = 1 - given[~is_free].sum()
        if rest < -1e-6 or (rest > 1e-6 and not is_free.any()):
            raise OptionError("data.sys_probs", sys_probs, "must sum to 1, or less if some are negative.")
        given[is_free] = max(rest, 0) * sizes[is_free] / max(sizes[is_free].sum(), 1)
        return given / given.sum()
    if auto_prob == "prob_uniform":
        return np.full(len(sizes), 1 / len(sizes))
    shares = np.zeros(len(sizes))
    for block in auto_prob.split(";")[1:] or [f"0:{len(sizes)}:1"]:
        first, end, weight = block.split(":")
        members = slice(int(first), int(end))
        if not members.start < members.stop <= len(sizes) or shares[members].any():
            problem = f"blocks must be disjoint ranges of the {len(sizes)} systems."
            raise OptionError("data.auto_prob", auto_prob, problem)
        shares[members] = float(weight) * sizes[members] / sizes[members].sum()
    if not shares.any():
        raise OptionError("data.auto_prob", auto_prob, "needs a block of positive weight.")
    return shares / shares.sum()


class FrameSource(Source):
    def __init__(
        self,
        systems: Sequence[System],
        auto_prob: str = "prob_sys_size",
        sys_probs: Sequence[float] | None = None,
    ) -> None:
        self.systems = systems
        self.sets = [frames for system in systems for frames in system.sets]
        self._starts = np.cumsum([0, *(len(frames.sizes) for frames in self.sets)])
        self._weights = self._frame_weights(auto_prob, sys_probs)

    def _frame_weights(self, auto_prob: str, sys_probs: Sequence[float] | None) -> np.ndarray | None:
        copies = [np.concatenate([frames.copies() for frames in system.sets]) for system in self.systems]
        sizes = np.array([counts.sum() for counts in copies])
        if not sizes.all():
            raise InputError(
                f"{self.systems[int(sizes.argmin())].sets[0].path}: numb_copy is 0 for every frame."
            )
        shares = system_probabilities(sizes, auto_prob, sys_probs) / sizes
        weights = np.concatenate([share * counts for share, counts in zip(shares, copies, strict=True)])
        return None if np.allclose(weights, weights[0], rtol=1e-12, atol=0) else weights

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, ids: Sequence[int]) -> list[Sample]:
        owners = np.searchsorted(self._starts, ids, side="right") - 1
        return [Sample(self.sets[k], int(i - self._starts[k])) for k, i in zip(owners, ids, strict=True)]

    def files(self) -> list[str]:
        return [file for system in self.systems for file in system.files]

    def fingerprint(self) -> str:
        return fingerprint([system.identity for system in self.systems], self.files())

    def quantities(self, ids: Sequence[int]) -> list[Quantity]:
        from runner.domains.atomistic.data import overview

        return overview.quantities(dict(zip(ids, self.read(ids), strict=True)))

    def doubts(self, ids: Sequence[int]) -> list[str]:
        from runner.domains.atomistic.data import overview

        return list(overview.doubts(self.sets, self.read(ids)))

    def sizes(self) -> np.ndarray:
        return np.concatenate([frames.sizes for frames in self.sets]).astype(np.int64)

    def sampling_weights(self) -> np.ndarray | None:
        return self._weights

    def sample_spans(self) -> list[tuple[str, range]]:
        return [(place, range(len(frames.sizes))) for frames in self.sets if (place := frames.place())]

    def describe(self) -> str:
        sizes = self.sizes()
        atoms = str(sizes.max()) if sizes.min() == sizes.max() else f"{sizes.min()} to {sizes.max()}"
        return f"{len(self)} frames of {atoms} atoms in {len(self.systems)} system(s)"
