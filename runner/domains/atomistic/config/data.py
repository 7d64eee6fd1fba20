"""The options of the atomistic data sets."""

import re
from types import MappingProxyType
from typing import Literal

from runner.base.errors import suggest
from runner.config.options import REQUIRED, OptionError, Options, option

AUTO_PROB = re.compile(r"prob_uniform|prob_sys_size(;\d+:\d+:(\d+\.?\d*|\.\d+))*")

ENERGY_UNITS = {
    "ev": 1.0,
    "mev": 1e-3,
    "kcal/mol": 0.04336410424180094,
    "kj/mol": 0.010364269656262175,
    "hartree": 27.211386245988,
    "ha": 27.211386245988,
    "eh": 27.211386245988,
    "ry": 13.605693122994,
    "rydberg": 13.605693122994,
}
"""The value of each unit in eV, by CODATA 2018."""
LENGTH_UNITS = {"angstrom": 1.0, "ang": 1.0, "a": 1.0, "å": 1.0, "bohr": 0.529177210903, "nm": 10.0}
"""The value of each unit in Å."""


class _FramesOptions(Options):
    """The options that every data set of frames has."""

    kinds = ("atoms",)

    neighbour_cache_mb: float = option(
        1024.0,
        "Memory that each process may spend on keeping neighbour lists, in MB.",
        minimum=0,
        machine=True,
    )


class AtomsOptions(_FramesOptions):
    """The options of `data=atoms`, which reads frames from files."""

    without_training = MappingProxyType({"train": None, "val_fraction": 0.0})

    train: str | list[str] | None = option(
        REQUIRED,
        "Training frames: files, folders (searched recursively) or shell patterns.",
        path=True,
        machine=True,
    )
    val: str | list[str] | None = option(
        None, "Validation frames, given like train.", path=True, machine=True
    )
    test: str | list[str] | None = option(
        None, "Test frames, given like train. They are scored once, at the end.", path=True, machine=True
    )
    numeric_order: bool = option(
        True, "Sorts the files of a folder or a pattern by their numbers, 9 before 10. False sorts as text."
    )
    val_fraction: float = option(
        0.0, "In place of val, this share of the training frames is held out.", minimum=0, below=1
    )
    auto_prob: str = option(
        "prob_sys_size",
        "How often each system is drawn: prob_sys_size, prob_uniform, or blocks of systems as in "
        "'prob_sys_size;0:2:0.3;2:5:0.7'.",
    )
    sys_probs: list[float] | None = option(
        None, "The probability of each training system; negative entries share the rest by size.", maximum=1
    )
    stored_as: dict[str, str] = option(
        {}, "Arrays that the files hold under other names, such as {energy: REF_energy, force: REF_forces}."
    )

    energy_unit: str | None = option(
        None,
        "The energy unit of files that declare none: eV, meV, Hartree, Ry, kcal/mol or kJ/mol. "
        "null takes the format's own.",
    )
    length_unit: str | None = option(
        None, "The length unit of files that declare none: Angstrom, Bohr or nm."
    )
    conventions: bool = option(
        True, "Follow MACE's and NEP's conventions for label names, weights, isolated atoms and units."
    )
    charge_and_spin: bool = option(
        True,
        "Read a frame's keys charge and spin (the multiplicity) as charge_spin, and refuse frames that "
        "differ in them if the model reads neither.",
    )
    lammps_types: list[str] | None = option(
        None,
        "The names of the types 1, 2, … in LAMMPS's dumps and data files; null takes the file's elements or "
        "masses, or else the model's type map.",
    )
    read_by_ase: list[str] = option(
        [],
        "Entries of train, val and test whose LAMMPS files are read as ASE does: type 1 as H, and with an "
        "energy of 0. It is filled in for runs that began so. lammps_types overrides it.",
        path=True,
        machine=True,
    )
    skip_unconverged: bool = option(True, "Leave out VASP's steps that used all of NELM.")

    def check(self) -> None:
        if self.val and self.val_fraction:
            raise OptionError("val_fraction", self.val_fraction, "data.val is given too. Give one of them.")
        for key, known in (("energy_unit", ENERGY_UNITS), ("length_unit", LENGTH_UNITS)):
            if (unit := getattr(self, key)) and unit.lower() not in known:
                raise OptionError(key, unit, f"not a known unit. {suggest(unit, known)}")
        if not (self.train or (self.train is None and (self.val or self.test))):
            raise OptionError("train", self.train, "give at least one path.")
        if not AUTO_PROB.fullmatch(self.auto_prob):
            raise OptionError(
                "auto_prob",
                self.auto_prob,
                "expected prob_uniform, prob_sys_size, or prob_sys_size;first:end:weight;... .",
            )
        if self.sys_probs is not None and self.auto_prob != "prob_sys_size":
            raise OptionError("sys_probs", self.sys_probs, "cannot be combined with auto_prob. Give one.")


class EmtOptions(_FramesOptions):
    """The options of `data=emt`, which generates alloys."""

    num_train: int = option(256, "The number of training frames.", minimum=1)
    num_val: int = option(32, "The number of validation frames.", minimum=0)
    num_test: int = option(0, "The number of test frames, which are scored once, at the end.", minimum=0)
    elements: list[Literal["Al", "Ni", "Cu", "Pd", "Ag", "Pt", "Au"]] = option(
        ["Cu", "Au"], "The metals of the random fcc alloy."
    )
    cells: int = option(2, "Cubic cells of four atoms along each edge of a frame.", minimum=1)
    rattle: float = option(0.1, "The largest deviation of the atoms' displacements, in Å.", minimum=0)
    strain: float = option(0.03, "The largest entry of the random strain.", minimum=0, maximum=0.2)
    seed: int = option(0, "Selects the frames; independent of the run's seed.")

    def check(self) -> None:
        if not self.elements or len(set(self.elements)) < len(self.elements):
            raise OptionError("elements", self.elements, "give at least one element, and each only once.")
