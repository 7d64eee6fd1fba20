"""Summarises frames for `inspect`, in the usual units, and looks for the usual mistakes in them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from scipy.spatial import ConvexHull, KDTree, QhullError

from runner.contracts import Arrays, Quantity
from runner.domains.atomistic.data.frames import PER_ATOM, WEIGHTS, FrameSet, Sample

_EXCESS = "energy per atom − composition's median"
UNITS = {
    "coord": "Å",
    "box": "Å",
    "nearest distance": "Å",
    "energy per atom": "eV",
    _EXCESS: "eV",
    "atom_ener": "eV",
    "force": "eV/Å",
    "virial per atom": "eV",
    "stress": "eV/Å³",
    "volume per atom": "Å³",
}
_UNSCREENED = (
    "energy per atom",
    "atoms",
    "coord",
    "box",
    "nearest distance",
    "volume per atom",
    *(field.name for field in WEIGHTS),
)
_LOOKALIKES = {"energy": "ener|^e$", "force": "force|^f$", "virial": "viri|stress"}
_LARGEST_STRESS = 1.0  # eV/Å³, or 160 GPa
_SHORTEST_BOND = 0.3  # Å
_BLOCK_ATOMS, _BLOCK_FILLING = 20, 0.62
"""A ball fills 0.52 of the box around it, and a molecule less."""
_DOUBTED_FRAMES = 200


def _arrays(sample: Sample) -> Arrays:
    """Returns all that a frame holds, unchecked and without padding, and the quantities derived from it."""
    frames = sample.frames
    stored = frames.load(sample.number, frames.small_arrays())
    is_real, found = stored.types >= 0, {}
    for name, given in stored.arrays.items():
        with suppress(ValueError):
            values = np.asarray(given, np.float64)
            is_per_atom = PER_ATOM.fullmatch(name) and values.size % len(is_real) == 0
            found[name] = values.reshape(len(is_real), -1)[is_real] if is_per_atom else values
    count = max(is_real.sum(), 1)
    box = found.get("box", np.empty(0))
    if all(stored.periodic) and box.size == 9 and (volume := abs(np.linalg.det(box.reshape(3, 3)))) > 0:
        found["volume per atom"] = np.array(volume / count)
        if "virial" in found:
            found["stress"] = -found.pop("virial") / volume
    for name in found.keys() & {"energy", "virial"}:
        found[f"{name} per atom"] = found.pop(name) / count
    if count > 1 and np.isfinite(coord := found.get("coord", np.nan)).all():
        found["nearest distance"] = KDTree(coord).query(coord, [2])[0].min()
    kind = {0: "open", 3: "periodic"}.get(sum(stored.periodic), "partly periodic")
    names = np.array(frames.names or [f"type {number}" for number in range(frames.num_types)])
    return found | {
        "atoms": np.array(count),
        "types": names.take(stored.types[is_real], mode="clip"),
        "cells": np.array(kind),
    }


def _stored_name(quantity: str) -> str:
    """Returns the array that a quantity is derived from."""
    derived = {"stress": "virial", "nearest distance": "coord", "volume per atom": "box", _EXCESS: "energy"}
    return derived.get(quantity, quantity.removesuffix(" per atom"))


def _excess_energies(
    energies: Mapping[int, np.ndarray], types: Mapping[int, np.ndarray]
) -> dict[int, np.ndarray]:
    """Subtracts the median of the frames with the same atoms, as other compositions rightly differ."""
    by_formula = defaultdict[tuple[str, ...], list[int]](list)
    for index in energies:
        by_formula[tuple(sorted(types[index].tolist()))].append(index)
    excess: dict[int, np.ndarray] = {}
    for ids in by_formula.values():
        median = np.median(np.concatenate([energies[index].ravel() for index in ids]))
        excess |= {index: energies[index] - median for index in ids}
    return excess


def quantities(samples: Mapping[int, Sample]) -> list[Quantity]:
    """Returns every input and label of these samples, which are given by id."""
    values = defaultdict[str, dict[int, np.ndarray]](dict)
    for index, sample in samples.items():
        for name, array in _arrays(sample).items():
            values[name][index] = array
    values[_EXCESS] = _excess_energies(values.get("energy per atom", {}), values["types"])

    def place(name: str, index: int, entry: int) -> str:
        array, where = values[name][index], samples[index].where(_stored_name(name))
        return f"{where}, atom {entry // array.shape[1]}" if np.ndim(array) == 2 and name != "box" else where

    def stored_as(name: str) -> list[str]:
        wanted = name, _stored_name(name)
        sets = {sample.frames for sample in samples.values()}
        return sorted(
            {stored for frames in sets for stored, ours in frames.stored_names.items() if ours in wanted}
        )

    return [
        Quantity(
            name=name,
            values=arrays,
            unit=UNITS.get(name, ""),
            stored_as=stored_as(name),
            place=partial(place, name),
            is_screened=name not in _UNSCREENED,
        )
        for name, arrays in sorted(values.items())
    ]


def doubts(sets: Sequence[FrameSet], samples: Sequence[Sample]) -> Iterator[str]:
    """Yields a line for each likely mistake in the sets' names, or in a random part of the samples."""
    spellings = defaultdict[str, dict[str, str]](dict)
    for frames in sets:
        for name in frames.names or ():
            spellings[name.casefold()].setdefault(name, frames.locate("type_map"))
    for found in spellings.values():
        if len(found) > 1:
            named = " and ".join(f"'{name}' in {path}" for name, path in found.items())
            yield f"{named} are different types. If they are one element, spell them alike."
    for label in _LOOKALIKES:
        names = {
            s.lower(): frames.path
            for frames in sets
            for s, ours in frames.stored_names.items()
            if ours == label
        }
        if {name.startswith("ref_") for name in names} == {True, False}:
            named = " and ".join(f"'{name}' in {path}" for name, path in names.items())
            yield f"{named} are both read as the {label}. Check that one method made them."
    chosen = np.random.default_rng(0).permutation(len(samples))[:_DOUBTED_FRAMES]
    looked_at = {samples[place]: _arrays(samples[place]) for place in sorted(chosen)}
    yield from _labels_under_other_names(looked_at)
    yield from _other_units(looked_at)
    yield from _lost_cells(looked_at)


def _labels_under_other_names(frames: Mapping[Sample, Arrays]) -> Iterator[str]:
    """Yields a line for each label that frames lack while they have an array of a similar name."""
    held = [set(map(_stored_name, arrays)) for arrays in frames.values()]
    for label, pattern in _LOOKALIKES.items():
        lacking = [names - {"atom_ener", "force_mag", *_UNSCREENED} for names in held if label not in names]
        others = Counter(
            name for names in lacking for name in sorted(names) if re.search(pattern, name.lower())
        )
        for other, count in others.most_common(1):
            yield (
                f"{count / len(held):.0%} of the frames have no '{label}', but '{other}', which is not read. "
                f"If that is the label, rename it, or give +data.stored_as.{label}={other}."
            )


def _other_units(frames: Mapping[Sample, Arrays]) -> Iterator[str]:
    """Yields a line if the stresses or the distances of a file suggest another unit."""
    by_set = defaultdict[tuple[str, str], list[float]](list)
    for sample, arrays in frames.items():
        for name in arrays.keys() & {"stress", "nearest distance"}:
            by_set[name, sample.frames.locate(_stored_name(name))].append(np.abs(arrays[name]).max())
    told = set()
    for (name, path), values in sorted(by_set.items()):
        usual = np.median(values)
        if name not in told and (usual > _LARGEST_STRESS if name == "stress" else usual < _SHORTEST_BOND):
            told.add(name)
            guess = "in kbar or GPa" if name == "stress" else "in nm, or in fractions of the cell"
            sign = " VASP's kbar have the opposite sign: divide them by -1602.18." * (name == "stress")
            size = f"the {name} is about {usual:.3g} {UNITS[name]}"
            yield f"{path}: {size}. If it is {guess}, convert it.{sign}"


def _lost_cells(frames: Mapping[Sample, Arrays]) -> Iterator[str]:
    """Yields a line for the first open frame that looks like a crystal."""

    def formula(arrays: Arrays) -> tuple[str, ...]:
        return tuple(sorted(arrays["types"].tolist()))

    crystals = Counter(formula(arrays) for arrays in frames.values() if arrays["cells"] == "periodic")
    opens = {sample: arrays for sample, arrays in frames.items() if arrays["cells"] == "open"}
    molecules = Counter(map(formula, opens.values()))
    for sample, arrays in opens.items():
        if crystals[formula(arrays)] > molecules[formula(arrays)]:
            sign = "most frames of these atoms have one"
        elif _fills_a_box(arrays.get("coord", np.empty(0))):
            sign = "its atoms fill a box, as a crystal's do"
        else:
            continue
        yield f"{sample.where('coord')} has no periodic cell, though {sign}. Check its Lattice, pbc or nopbc."
        return


def _fills_a_box(coord: np.ndarray) -> bool:
    with suppress(QhullError, ValueError):
        return (
            len(coord) >= _BLOCK_ATOMS
            and ConvexHull(coord).volume > _BLOCK_FILLING * np.ptp(coord, axis=0).prod()
        )
    return False
