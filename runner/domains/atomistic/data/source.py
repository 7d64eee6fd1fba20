"""Joins systems of frames into one numbered source, and decides how often training draws each."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from runner.contracts import InputError, OptionError, Quantity, Source, fingerprint
from runner.domains.atomistic.data.finding import System
from runner.domains.atomistic.data.frames import FrameKind, FrameSet, Sample


def system_probabilities(sizes: np.ndarray, auto_prob: str, sys_probs: Sequence[float] | None) -> np.ndarray:
    """Returns the chance that a draw comes from each system, by DeePMD-kit's rules."""
    if sys_probs is not None:
        given = np.array(sys_probs)
        if len(given) != len(sizes):
            raise OptionError(
                "data.sys_probs", sys_probs, f"the data has {len(sizes)} systems. Give one entry for each."
            )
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
            problem = (
                f"each block FIRST:END:WEIGHT must lie within the {len(sizes)} systems, and overlap no other."
            )
            raise OptionError("data.auto_prob", auto_prob, problem)
        shares[members] = float(weight) * sizes[members] / max(sizes[members].sum(), 1)
    if not shares.any():
        raise OptionError("data.auto_prob", auto_prob, "needs a block of positive weight.")
    return shares / shares.sum()


class FrameSource(Source):
    """Numbers the frames of some systems. Its samples are `Sample`s, which are read only when collated."""

    def __init__(
        self,
        systems: Sequence[System],
        auto_prob: str = "prob_sys_size",
        sys_probs: Sequence[float] | None = None,
        chosen: np.ndarray | None = None,
    ) -> None:
        """Takes the frames that the mask `chosen` picks, or all. The other arguments are `data`'s options."""
        self.systems = systems
        self.sets = [frames for system in systems for frames in system.sets]
        self._starts = np.cumsum([0, *(len(frames.sizes) for frames in self.sets)])
        self._chosen = np.ones(self._starts[-1], dtype=bool) if chosen is None else chosen
        self._places = np.flatnonzero(self._chosen)
        self._weights = self._frame_weights(auto_prob, sys_probs)

    def _frame_weights(self, auto_prob: str, sys_probs: Sequence[float] | None) -> np.ndarray | None:
        """Returns each frame's chance of being drawn, or None if all are equal."""
        copies = [np.concatenate([frames.copies() for frames in system.sets]) for system in self.systems]
        for system, counts in zip(self.systems, copies, strict=True):
            if not counts.any():
                raise InputError(
                    f"{system.sets[0].path}: numb_copy is 0 for every frame. Correct it, or leave this "
                    "system out."
                )
        if not len(self):
            return None
        indices = np.repeat(np.arange(len(copies)), list(map(len, copies)))[self._places]
        counts = np.concatenate(copies)[self._places]
        sizes = np.bincount(indices, counts, len(copies))
        weights = (system_probabilities(sizes, auto_prob, sys_probs) / sizes.clip(min=1))[indices] * counts
        return None if np.allclose(weights, weights[0], rtol=1e-12, atol=0) else weights

    def __len__(self) -> int:
        return len(self._places)

    def read(self, ids: Sequence[int]) -> list[Sample]:
        places = self._places[np.asarray(ids, dtype=np.int64)]
        indices = np.searchsorted(self._starts, places, side="right") - 1
        return [Sample(self.sets[k], int(i - self._starts[k])) for k, i in zip(indices, places, strict=True)]

    def evenly_spaced(self, count: int) -> list[Sample]:
        """Returns `count` samples from the first frame to the last, but at least one, and each only once."""
        return self.read(np.linspace(0, len(self) - 1, min(max(count, 1), len(self)), dtype=int).tolist())

    def by_set(self) -> Iterator[tuple[FrameSet, np.ndarray]]:
        """Yields each set, with the numbers of those of its frames that belong to this source."""
        for frames, ends in zip(self.sets, itertools.pairwise(self._starts), strict=True):
            yield frames, np.flatnonzero(self._chosen[slice(*ends)])

    def of_kind(self, is_wanted: Callable[[FrameKind], bool]) -> np.ndarray:
        """Returns the mask of the frames whose kind is wanted."""
        every = [frames.kinds() for frames in self.sets]
        masks = [np.array(list(map(is_wanted, kinds)))[kind_of] for kinds, kind_of in every]
        return np.concatenate(masks)[self._places]

    def isolated_atoms(self) -> np.ndarray:
        """Returns the mask of the frames that give an element's energy in vacuum."""
        return self.of_kind(lambda kind: kind.config_type.lower() == "isolatedatom") & (self.sizes() == 1)

    def name(self, mask: np.ndarray) -> str:
        """Names the first few frames of a mask, for a message."""
        samples = self.read(np.flatnonzero(mask)[:5].tolist())
        by_file = itertools.groupby(samples, lambda sample: sample.frames.locate("coord"))
        places = [f"{path}, frame {', '.join(str(s.number) for s in group)}" for path, group in by_file]
        return "; ".join(places) + (", …" if mask.sum() > len(samples) else "")

    def files(self) -> list[str]:
        return [file for system in self.systems for file in system.files]

    def fingerprint(self) -> str:
        part = [] if self._chosen.all() else [np.packbits(self._chosen).tobytes().hex()]
        return fingerprint([system.identity for system in self.systems] + part, self.files())

    def quantities(self, ids: Sequence[int]) -> list[Quantity]:
        from runner.domains.atomistic.data import overview  # SciPy is slow to import.

        return overview.quantities(dict(zip(ids, self.read(ids), strict=True)))

    def doubts(self, ids: Sequence[int]) -> list[str]:
        from runner.domains.atomistic.data import overview

        return list(overview.doubts(self.sets, self.read(ids)))

    def sizes(self) -> np.ndarray:
        return np.concatenate([frames.sizes for frames in self.sets]).astype(np.int64)[self._places]

    def sampling_weights(self) -> np.ndarray | None:
        return self._weights

    def sample_spans(self) -> list[tuple[str, range]]:
        spans = []
        for frames, numbers in self.by_set():
            if len(numbers) and (place := frames.place()):
                runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
                spans += [(place, range(run[0], run[-1] + 1)) for run in runs]
        return spans

    def content_of(self, sample: Sample) -> object:
        frames = sample.frames
        stored = frames.load(sample.number, frames.small_arrays())
        # Files may number the elements differently, and store an array in another shape.
        types = [frames.names[number] if frames.names else number for number in stored.types.tolist()]
        arrays = {name: np.ravel(array) for name, array in stored.arrays.items() if name != "real_atom_types"}
        return " ".join(map(str, types)), arrays

    def describe(self) -> str:
        sizes = self.sizes()
        atoms = str(sizes.max()) if sizes.min() == sizes.max() else f"{sizes.min()} to {sizes.max()}"
        return f"{len(self)} frames of {atoms} atoms in {len(self.systems)} system(s)"
