"""The classes that the `data` config builds."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from runner.base.errors import import_extra, suggest
from runner.contracts import Data, InputError, OptionError, Task, derive_key
from runner.domains.atomistic.config.data import AtomsOptions, EmtOptions
from runner.domains.atomistic.data.conventions import ReadOptions, usual_spelling
from runner.domains.atomistic.data.emt import EmtSet
from runner.domains.atomistic.data.extxyz import ONLY_IN_XYZ
from runner.domains.atomistic.data.finding import System, find_systems
from runner.domains.atomistic.data.frames import standard_name
from runner.domains.atomistic.data.listed import ListedSet
from runner.domains.atomistic.data.source import FrameSource

log = logging.getLogger(__name__)


class FrameData(Data):
    """The base class of the data sets of frames."""

    options: Any
    train: Any
    val: FrameSource | None
    test: FrameSource | None

    def task(self, loss: Any, datasets: Mapping[str, Any]) -> Task:
        """Returns the task that trains on all of `datasets`, which must all hold frames."""
        # The only import that points upwards: the engine asks the data for its task.
        from runner.domains.atomistic.training.losses.terms import Loss
        from runner.domains.atomistic.training.task import AtomisticTask

        if not isinstance(loss, Loss):
            raise InputError(f"{type(loss).__name__} is not a loss for atoms. Choose one such as loss=ener.")
        if others := [name for name, data in datasets.items() if not isinstance(data, FrameData)]:
            raise InputError(
                f"data.sources.{others[0]} holds no atoms, so it cannot be mixed with those that do."
            )
        train = {name: data.train for name, data in datasets.items() if data.train is not None}
        val = {name: data.val for name, data in datasets.items() if data.val is not None}
        test = [data.test for data in datasets.values() if data.test is not None]
        return AtomisticTask(
            loss, train, val, max(data.options.neighbour_cache_mb for data in datasets.values()), test
        )


class Atoms(FrameData):
    """Reads frames from files: DeePMD-kit's layouts, extended XYZ, MD17's arrays, and whatever ASE reads."""

    def __init__(self, **options: Any) -> None:
        self.options = parsed = AtomsOptions.parse(options)
        stored_as = _with_standard_keys(parsed.stored_as)
        self._reading = ReadOptions(
            stored_as,
            parsed.energy_unit,
            parsed.length_unit,
            parsed.conventions,
            parsed.numeric_order,
            parsed.charge_and_spin,
            tuple(parsed.lammps_types or ()),
        )
        self.train = None
        self.val = self._open_held_out("val", parsed.val)
        self.test = self._open_held_out("test", parsed.test)
        if parsed.train:
            everything = self._find(parsed.train, self._reading)
            usable = self._usable("train", everything)
            held_out = self._choose_held_out(everything, usable)
            self.train = FrameSource(
                everything.systems, parsed.auto_prob, parsed.sys_probs, usable & ~held_out
            )
            if parsed.val_fraction:
                self.val = FrameSource(everything.systems, chosen=held_out)
            self._check_stored_as()

    def _find(self, paths: str | list[str], reading: ReadOptions) -> FrameSource:
        systems = []
        for path in [paths] if isinstance(paths, str) else paths:
            by_ase = path in self.options.read_by_ase and not reading.lammps_types
            systems += find_systems(path, replace(reading, lammps_by_ase=by_ase))
        return FrameSource(systems)

    def _open_held_out(self, split: str, paths: str | list[str] | None) -> FrameSource | None:
        """Opens a held-out split, whose files need not use the names that the training files have."""
        if not paths:
            return None
        reading = self._reading
        source = self._find(paths, reading)
        held = {name for frames in source.sets for name in frames.stored_names}
        if reading.conventions and reading.stored_as and not held & set(reading.stored_as.values()):
            source = self._find(paths, replace(reading, stored_as={}))
            usual = [name for name in reading.stored_as if any(name in s.first_with for s in source.sets)]
            if usual:
                log.warning(
                    "data.%s has none of the arrays that data.stored_as names, so its own %s is read.",
                    split,
                    " and ".join(usual),
                )
        return FrameSource(source.systems, chosen=self._usable(split, source))

    def _usable(self, split: str, source: FrameSource) -> np.ndarray:
        """Returns the mask of the frames that are kept, and warns of the unconverged ones."""
        unconverged = np.concatenate(
            [np.isin(numbers, frames.unconverged) for frames, numbers in source.by_set()]
        )
        skips = self.options.skip_unconverged
        if unconverged.any():
            fate = "They are left out." if skips else "They are used, as data.skip_unconverged is false."
            count = f"{unconverged.sum()} of {len(source)} frames are unconverged, having used all of NELM"
            if skips and unconverged.all():
                cure = "Run VASP with a higher NELM, or use them with data.skip_unconverged=false"
                raise InputError(f"data.{split}: {count}: {source.name(unconverged)}. {cure}.")
            log.warning("data.%s: %s: %s. %s", split, count, source.name(unconverged), fate)
        return ~(unconverged & skips)

    def _choose_held_out(self, source: FrameSource, usable: np.ndarray) -> np.ndarray:
        """Returns the mask that `val_fraction` picks. Isolated atoms stay, as they only pin energies."""
        held_out, fraction = np.zeros_like(usable), self.options.val_fraction
        if fraction:
            candidates = np.flatnonzero(usable & ~source.isolated_atoms())
            if (count := max(round(fraction * len(candidates)), 1)) >= len(candidates):
                raise OptionError(
                    "data.val_fraction",
                    fraction,
                    f"this would hold out all {len(candidates)} frames. Lower it, or give data.val.",
                )
            held_out[np.random.default_rng(derive_key("held out")).permutation(candidates)[:count]] = True
        return held_out

    def _check_stored_as(self) -> None:
        """Refuses a name that no file of any split has. Each frame may have its own set of labels."""
        sets = [frames for source in (self.train, self.val, self.test) if source for frames in source.sets]
        for key, (name, stored) in zip(self.options.stored_as, self._reading.stored_as.items(), strict=True):
            holders = [frames for frames in sets if name in frames.stored_names.values()]
            if not holders:
                held = sorted({each for frames in sets for each in frames.stored_names})
                raise OptionError(f"data.stored_as.{key}", stored, f"no file has it. {suggest(stored, held)}")
            if name in ONLY_IN_XYZ and not all(isinstance(frames, ListedSet) for frames in holders):
                raise OptionError(f"data.stored_as.{key}", stored, f"'{name}' is read from XYZ files only.")


def _with_standard_keys(stored_as: Mapping[str, str]) -> dict[str, str]:
    """Returns `stored_as` with our spelling of its keys, and refuses duplicates."""
    result: dict[str, str] = {}
    for key, stored in stored_as.items():
        name = standard_name(usual_spelling(key), {}) or key
        for other, taken in result.items():
            if other == name or taken == stored:
                raise OptionError(
                    f"data.stored_as.{key}", stored, f"'{other}' is already read from '{taken}'."
                )
        result[name] = stored
    return result


class Emt(FrameData):
    """Generates alloys, and labels them with ASE's EMT."""

    def __init__(self, **options: Any) -> None:
        self.options = EmtOptions.parse(options)
        self.train, self.val, self.test = map(self._source, ("train", "val", "test"))

    def _source(self, split: str) -> FrameSource | None:
        num_frames = getattr(self.options, f"num_{split}")
        if not num_frames:
            return None
        settings = [getattr(self.options, name) for name in ("elements", "cells", "rattle", "strain", "seed")]
        identity = ["emt", import_extra("ase", "atomistic").__version__, split, num_frames, settings]
        return FrameSource([System([EmtSet(self.options, split, num_frames)], identity)])
