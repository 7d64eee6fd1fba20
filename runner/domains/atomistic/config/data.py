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
        "The memory that each process may use to cache neighbour lists, in MB.",
        minimum=0,
        machine=True,
    )


class AtomsOptions(_FramesOptions):
    """The options of `data=atoms`, which reads frames from files."""

    without_training = MappingProxyType({"train": None, "val_fraction": 0.0})

    train: str | list[str] | None = option(
        REQUIRED,
        "The training frames: files, folders (searched recursively) or shell patterns.",
        path=True,
        machine=True,
    )
    val: str | list[str] | None = option(
        None, "The validation frames, given like train.", path=True, machine=True
    )
    test: str | list[str] | None = option(
        None,
        "The test frames, given like train. They are evaluated once, at the end of the run.",
        path=True,
        machine=True,
    )
    numeric_order: bool = option(
        True,
        "Sorts the files of a folder or a pattern by the numbers in their names, so that 9 comes before "
        "10. false sorts the names as text.",
    )
    val_fraction: float = option(
        0.0,
        "The fraction of the training frames to hold out for validation, in place of val.",
        minimum=0,
        below=1,
    )
    auto_prob: str = option(
        "prob_sys_size",
        "How often each system (a DeePMD-kit folder, or a file) is drawn. prob_sys_size draws by the "
        "number of frames, and prob_uniform draws all systems equally often. "
        "'prob_sys_size;0:2:0.3;2:5:0.7' gives 30% to systems 0 and 1, and 70% to systems 2 to 4.",
    )
    sys_probs: list[float] | None = option(
        None,
        "The probability of drawing each training system. Systems with a negative entry share the "
        "remaining probability by their numbers of frames.",
        maximum=1,
    )
    stored_as: dict[str, str] = option(
        {},
        "The names of arrays in the files, where they are unusual, such as {energy: energy_xtb, force: "
        "forces_xtb}.",
    )

    energy_unit: str | None = option(
        None,
        "The energy unit of files that declare none: eV, meV, Hartree, Ry, kcal/mol or kJ/mol. null means "
        "eV, or kcal/mol for MD17's .npz files.",
    )
    length_unit: str | None = option(
        None, "The length unit of files that declare none: Angstrom, Bohr or nm. null means Angstrom."
    )
    conventions: bool = option(
        True,
        "Reads the keys that MACE and NEP define: labels such as REF_energy, weights such as "
        "config_weight, IsolatedAtom frames, and declared units.",
    )
    charge_and_spin: bool = option(
        True,
        "Reads a frame's keys charge and spin (the multiplicity) as the input charge_spin. If the model "
        "does not take that input, data whose frames differ in it is refused.",
    )
    lammps_types: list[str] | None = option(
        None,
        "The elements of the types 1, 2, … in LAMMPS's dumps and data files. null uses the elements or "
        "masses in the file, or else the model's type map.",
    )
    read_by_ase: list[str] = option(
        [],
        "Filled in for runs of the first release: the entries of train, val and test whose LAMMPS files "
        "are read as ASE reads them, with type 1 as H and an energy of 0. lammps_types overrides it.",
        path=True,
        machine=True,
    )
    skip_unconverged: bool = option(
        True, "Leaves out VASP's ionic steps that used all NELM electronic iterations."
    )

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
                "expected prob_sys_size, prob_uniform, or blocks of systems as in "
                "'prob_sys_size;0:2:0.3;2:5:0.7'.",
            )
        if self.sys_probs is not None and self.auto_prob != "prob_sys_size":
            raise OptionError("sys_probs", self.sys_probs, "data.auto_prob is given too. Give one of them.")


class EmtOptions(_FramesOptions):
    """The options of `data=emt`, which generates alloys."""

    num_train: int = option(256, "The number of training frames.", minimum=1)
    num_val: int = option(32, "The number of validation frames.", minimum=0)
    num_test: int = option(
        0, "The number of test frames, which are evaluated once, at the end of the run.", minimum=0
    )
    elements: list[Literal["Al", "Ni", "Cu", "Pd", "Ag", "Pt", "Au"]] = option(
        ["Cu", "Au"], "The metals of the random fcc alloy."
    )
    cells: int = option(
        2, "The number of cubic unit cells, of four atoms each, along each edge of a frame.", minimum=1
    )
    rattle: float = option(
        0.1, "The largest standard deviation of the atoms' random displacements, in Å.", minimum=0
    )
    strain: float = option(0.03, "The largest entry of the random strain tensor.", minimum=0, maximum=0.2)
    seed: int = option(0, "The seed of the generated frames. It is independent of the run's seed.")

    def check(self) -> None:
        if not self.elements or len(set(self.elements)) < len(self.elements):
            raise OptionError("elements", self.elements, "give at least one element, and each only once.")
