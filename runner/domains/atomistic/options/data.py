"""Options of the atomistic data sets."""

import re
from typing import Literal

from runner.base.options import REQUIRED, OptionError, Options, option

AUTO_PROB = re.compile(r"prob_uniform|prob_sys_size(;\d+:\d+:(\d+\.?\d*|\.\d+))*")


class _FramesOptions(Options):
    kinds = ("atoms",)

    neighbour_cache_mb: float = option(
        1024.0,
        "Memory that each process may spend on keeping neighbour lists, in MB.",
        minimum=0,
        machine=True,
    )


class AtomsOptions(_FramesOptions):
    train: str | list[str] = option(
        REQUIRED,
        "Training systems: folders (searched recursively), HDF5 files or extended XYZ files.",
        path=True,
        machine=True,
    )
    val: str | list[str] | None = option(None, "Validation systems, likewise.", path=True, machine=True)
    test: str | list[str] | None = option(
        None, "Test systems, likewise; scored once, at the end.", path=True, machine=True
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

    def check(self) -> None:
        if self.train == []:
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
    num_train: int = option(256, "Training frames.", minimum=1)
    num_val: int = option(32, "Validation frames.", minimum=0)
    num_test: int = option(0, "Test frames; scored once, at the end.", minimum=0)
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
