"""Reads a frame's total charge and spin multiplicity, and refuses a model that would ignore them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from runner.contracts import Arrays, InputError, Statistic, Statistics
from runner.domains.atomistic.data.frames import Field, Frame, Sample

KEYS = {"charge": 0, "total_charge": 0, "spin": 1, "total_spin": 1, "multiplicity": 1}
"""The keys of a frame that give `charge_spin`, each with its place in that array. `total_…` are MACE's."""
NEUTRAL_SINGLET = (0.0, 1.0)
"""The charge and the multiplicity of a frame that states only the other one."""
CHARGES, MULTIPLICITIES = range(-100, 100), range(100)
ROUNDING = 0.01
"""Two charges are equal within this, since a file may give the sum of rounded partial charges."""


def with_charge_spin(
    keys: Mapping[str, Any], is_read: bool = True, ignored: Collection[str] = ()
) -> dict[str, Any]:
    """Returns a frame's keys with `charge_spin`, if they state a charge or a multiplicity.

    The key `spin` is taken out, since the array of that name holds the atoms' magnetic moments. If the array
    `is_read`, a key that is no number, or that contradicts another, raises a `ValueError`. The `ignored`
    keys are read as something else.
    """
    stated = [
        key for key in keys if str(key).lower() in KEYS and key not in ignored and np.size(keys[key]) == 1
    ]
    if not stated:
        return dict(keys)
    given = np.ravel(keys.get("charge_spin", ()))
    sources = [("charge_spin", place, value) for place, value in enumerate(given[:2])]
    sources += [(key, KEYS[key.lower()], np.ravel(keys[key])[0]) for key in stated]
    found: dict[int, tuple[str, float]] = {}
    for key, place, value in sources if is_read else ():
        try:
            first, number = found.setdefault(place, (key, float(value)))
        except (ValueError, TypeError):
            cure = "Give a total charge, and a multiplicity 2S + 1, or set data.charge_and_spin=false"
            raise ValueError(f"{key}={value} is not a number. {cure}") from None
        if float(value) != number:
            raise ValueError(f"'{first}' gives {number:g}, but '{key}' gives {value}. Remove one of them")
    pair = [found[place][1] if place in found else usual for place, usual in enumerate(NEUTRAL_SINGLET)]
    others = {key: value for key, value in keys.items() if key != "spin" or key not in stated}
    return others | {"charge_spin": np.array(pair)}


def charge_spin_field(default: Sequence[float] | None) -> Field:
    """Returns the input `charge_spin` of a model. Without a `default`, every frame must give it."""
    return Field("charge_spin", False, 2, required=True, default=tuple(default) if default else None)


def embedding_rows(frame: Frame) -> tuple[int, int]:
    """Returns the rows of a frame's charge and multiplicity in DeePMD-kit's embedding tables."""
    charge, multiplicity = frame.arrays["charge_spin"][0].tolist()
    if charge not in CHARGES or multiplicity not in MULTIPLICITIES:
        problem = "it must be a whole charge from -100 to 99, and a multiplicity from 0 to 99"
        raise InputError(f"{frame.location}: charge_spin is {charge:g}, {multiplicity:g}, but {problem}.")
    return CHARGES.index(charge), MULTIPLICITIES.index(multiplicity)


def refuse_mixed_states(sources: Sequence[Any], statistics: Statistics) -> None:
    """Raises an `InputError` if frames differ in charge or multiplicity. Call it if the model reads neither.

    An isolated atom has a multiplicity of its own, and is not compared.
    """
    sets = [frames for source in sources for frames in source.sets]
    if not any(frames.tells_charges and "charge_spin" in frames.first_with for frames in sets):
        return
    requests = [
        Statistic(name="charge_states", source=source, settings={}, measure=_extremes, merge=np.maximum)
        for source in sources
    ]
    found = [each["extremes"] for each in statistics(requests) if each]
    highest, lowest = np.max(found or [np.zeros((2, 2))], axis=0) * [[1], [-1]]
    if (highest - lowest > ROUNDING).any():
        path = next(frames.locate("charge_spin") for frames in sets if "charge_spin" in frames.first_with)
        raise InputError(
            f"{path}: the frames have charges from {lowest[0]:g} to {highest[0]:g} and multiplicities from "
            f"{lowest[1]:g} to {highest[1]:g}, but this model reads neither. "
            "Use model=dpa3 model.add_chg_spin_ebd=true, or train on one state. "
            "If the atoms alone decide the state, set data.charge_and_spin=false."
        )


def _extremes(samples: list[Sample]) -> Arrays:
    """Returns the (2, 2) highest charge and multiplicity of some frames, and the lowest ones negated."""
    states = []
    for sample in samples:
        if sample.frames.sizes[sample.number] > 1:
            arrays = sample.frames.load(sample.number, ["charge_spin"]).arrays
            pair = np.ravel(arrays.get("charge_spin", NEUTRAL_SINGLET))
            if pair.size != 2 or pair.dtype.kind not in "fiu" or not np.isfinite(pair).all():
                raise InputError(f"{sample.where('charge_spin')}: expected a charge and a multiplicity.")
            states.append(pair.astype(float))
    return {"extremes": np.stack([np.max(states, 0), -np.min(states, 0)])} if states else {}
