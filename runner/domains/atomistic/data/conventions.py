"""Translates the names and units in other programs' files into ours."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from runner.contracts import Arrays
from runner.domains.atomistic.config.data import ENERGY_UNITS, LENGTH_UNITS
from runner.domains.atomistic.data.charges import with_charge_spin
from runner.domains.atomistic.data.frames import FrameEntries, standard_name

SPELLINGS = {
    "pos": "coord",
    "positions": "coord",
    "lattice": "box",
    "forces": "force",
    "virials": "virial",
    "energies": "atom_ener",
}
CASELESS = {*SPELLINGS, *SPELLINGS.values(), "species", "energy", "pbc", "stress", "properties"}
MACE_AND_NEP_NAMES = {
    **{
        f"ref_{name}": SPELLINGS.get(name, name)
        for name in ("energy", "forces", "force", "stress", "virials", "virial", "dipole", "hessian")
    },
    "config_weight": "frame_weight",
    "weight": "frame_weight",
    "config_stress_weight": "virial_weight",
    "config_virials_weight": "virial_weight",
    "config_energy_weight": "energy_weight",
    "config_forces_weight": "force_weight",
    "config_type": "config_type",
}
"""Our names for the keys of MACE and NEP, which are read under `data.conventions`."""
STRESS_OR_VIRIAL = {"stress": "virial", "virial": "stress"}
UNIT_KEY = re.compile(r"(energy|length|force|stress|virial)[-_]units?", re.IGNORECASE)
POWERS = {
    **dict.fromkeys(("coord", "box"), (0, 1)),
    **dict.fromkeys(("energy", "atom_ener", "virial", "force_mag"), (1, 0)),
    "force": (1, -1),
    "hessian": (1, -2),
    "stress": (1, -3),
}
"""Each array's powers of the energy unit and of the length unit. Other arrays are never converted."""
PRESSURE_UNITS = {"gpa": 1 / 160.21766208, "kbar": 1 / 1602.1766208, "bar": 1 / 1602176.6208}
FROM_VOIGT = [0, 5, 4, 5, 1, 3, 4, 3, 2]
"""A stress of six numbers is xx, yy, zz, yz, xz, xy, as in ASE."""
AGREEMENT = 0.02
"""Two labels of one stress may differ by this fraction, since each is rounded."""


def usual_spelling(name: str) -> str:
    """Returns our spelling of a name in a file, such as `force` for `Forces`."""
    return SPELLINGS.get(name.lower(), name.lower()) if name.lower() in CASELESS else name


def numbers(values: Any) -> np.ndarray:
    """Converts words to float64, Fortran's 1.0D+00 included. Other text is kept, for its reader to refuse."""
    values = np.asarray(values)
    if values.dtype.kind not in "OU":
        return values
    for convert in (float, lambda word: float(str(word).upper().replace("D", "E"))):
        try:
            return np.array(list(map(convert, values.ravel().tolist()))).reshape(values.shape)
        except (ValueError, TypeError):
            continue
    return values


@dataclass(frozen=True)
class ReadOptions:
    """The options of `Atoms` that decide what a file's frames are."""

    stored_as: dict[str, str] = field(default_factory=dict)
    energy_unit: str | None = None
    length_unit: str | None = None
    conventions: bool = True
    numeric_order: bool = True
    """This is not part of `identity`, since a fingerprint reads the files in their order."""
    charge_and_spin: bool = True
    """This is not part of `identity`, since no cached statistic depends on it."""
    lammps_types: tuple[str, ...] = ()
    """This enters only the identity of LAMMPS's files."""
    lammps_by_ase: bool = False
    """Whether LAMMPS's files are read like any other that ASE knows, as `data.read_by_ase` asks."""

    def identity(self, has_conventions: bool = True) -> Any:
        """Returns these options for a data fingerprint. An unset option stays out of a digest.

        The units and `conventions` therefore enter only if one of them is set. `has_conventions` is false for
        a format to which no convention applies.
        """
        others = [self.energy_unit, self.length_unit, has_conventions and self.conventions]
        return [self.stored_as, *others] if any(others) else self.stored_as

    def name(self, stored: str) -> str | None:
        """Returns our name of a stored array, or None if the user has named another array in its place."""
        given = self.stored_as
        spelled = stored if stored in given.values() else usual_spelling(stored)
        name = standard_name(spelled, given)
        if (
            self.conventions
            and spelled not in given.values()
            and (alias := MACE_AND_NEP_NAMES.get(stored.lower()))
        ):
            name = None if alias in given else alias
        # Stress and virial are one label, so the one that the user named hides the other.
        return None if name and name not in given and STRESS_OR_VIRIAL.get(name) in given else name

    def factors(self, keys: Mapping[str, Any]) -> dict[str, float]:
        """Returns the factors other than 1 that turn each array into eV and Å.

        A unit that a frame declares among its `keys` comes before the options.
        """
        matches = [(UNIT_KEY.fullmatch(key), unit) for key, unit in keys.items() if self.conventions]
        declared = {match[1].lower(): str(unit) for match, unit in matches if match}
        if not (declared or self.energy_unit or self.length_unit):
            return {}
        energy = _factor("energy", declared.pop("energy", self.energy_unit or "eV"))
        length = _factor("coord", declared.pop("length", self.length_unit or "angstrom"))
        factors = {name: energy**first * length**second for name, (first, second) in POWERS.items()}
        factors |= {name: _factor(name, unit) for name, unit in declared.items()}
        return {name: factor for name, factor in factors.items() if factor != 1}

    def arrays(self, frame: FrameEntries, wanted: Collection[str], factors: Mapping[str, float]) -> Arrays:
        """Returns a frame's keys and columns under our names, the `wanted` ones as numbers in eV and Å.

        It raises a `ValueError` if two of those contradict each other.
        """
        wanted = {"coord", "box", *wanted}
        if "virial" in wanted:
            wanted.add("stress")
        arrays: Arrays = {}
        keys = frame.keys
        if self.charge_and_spin and "charge_spin" not in self.stored_as:
            keys = with_charge_spin(keys, "charge_spin" in wanted, ignored=self.stored_as.values())
        for group in (keys, frame.columns):
            stored_names: dict[str, str] = {}
            for stored, values in group.items():
                if (name := self.name(stored)) is None or (self.conventions and UNIT_KEY.fullmatch(name)):
                    continue
                values = numbers(values) if name in wanted else values
                is_repeated = self.conventions and name in wanted and name in stored_names
                if is_repeated and not np.array_equal(arrays[name], values):
                    cure = f"Choose one with +data.stored_as.{name}={stored}"
                    raise ValueError(f"'{stored_names[name]}' and '{stored}' differ. {cure}")
                stored_names[name], arrays[name] = stored, values
        arrays = converted(arrays, {name: factors[name] for name in wanted & factors.keys()})
        if (stress := arrays.pop("stress", None)) is not None and "box" in arrays:
            virial = _virial(stress, arrays["box"]) if "virial" in wanted else stress
            if self.conventions and "virial" in wanted and "virial" in arrays:
                given = arrays["virial"].astype(float).ravel()
                if given.size == 9 and np.abs(given - virial).max() > AGREEMENT * np.abs(given).max() + 1e-3:
                    raise ValueError(
                        f"its virial is not −volume × stress: {given[0]:.6g} against {virial[0]:.6g} eV for "
                        "xx. Choose one with +data.stored_as.virial=virial or +data.stored_as.stress=stress"
                    )
            arrays.setdefault("virial", virial)
        return arrays


def converted(arrays: Arrays, factors: Mapping[str, float]) -> Arrays:
    """Returns the arrays, with the numeric ones multiplied by their `factors`."""
    present = [name for name in factors if name in arrays and arrays[name].dtype.kind in "fiu"]
    return arrays | {name: arrays[name].astype(np.float64) * factors[name] for name in present}


def _factor(name: str, unit: str) -> float:
    """Returns the factor that turns the array `name` from `unit` into eV and Å."""
    energy, length = POWERS[name]
    text = unit.lower().replace(" ", "")
    quotient = re.fullmatch(r"(.+)/(\D+?)(?:\^|\*\*)?([23³]?)", text)
    if not length:
        found = ENERGY_UNITS.get(text)
    elif not energy:
        found = LENGTH_UNITS.get(text)
    elif quotient and quotient[1] in ENERGY_UNITS and quotient[2] in LENGTH_UNITS:
        is_right = int(quotient[3].replace("³", "3") or 1) == -length
        found = ENERGY_UNITS[quotient[1]] * LENGTH_UNITS[quotient[2]] ** length if is_right else None
    else:
        found = PRESSURE_UNITS.get(text) if name == "stress" else None
    if found is None:
        raise ValueError(f"'{unit}' is no known unit of {name}. Write it like eV, hartree/bohr or GPa")
    return found


def _virial(stress: np.ndarray, box: np.ndarray) -> np.ndarray:
    if stress.size not in (6, 9):
        raise ValueError(f"the stress has {stress.size} numbers, not 9 or 6")
    full = stress.ravel()[FROM_VOIGT] if stress.size == 6 else stress.ravel()
    return -abs(np.linalg.det(box.astype(float).reshape(3, 3))) * full.astype(float)
