"""The options that DeePMD-kit's models share. A null size is worked out from the data."""

import re

from runner.config.options import OptionError, option
from runner.domains.atomistic.config.models import DESCRIPTOR, INPUTS, Activation, ModelOptions, WallOptions

SHAPES = "descriptor"
"""What an option binds if it changes the shape of any of the descriptor's weights."""
AUTO_SEL = re.compile(r"auto(?::([1-9]\d*\.?\d*))?")


class ShortRangeOptions(WallOptions):
    """The section `model.short_range`. A table or a switch chooses DeePMD-kit's blend, and no wall."""

    table: str | None = option(
        None,
        "A text file with a pair energy that replaces the network at short range, as DeePMD-kit's "
        "use_srtab does. Its columns are r in Å, and the energy of each pair of types in eV.",
        path=True,
        machine=True,
    )
    sw_rmin: float | None = option(
        None,
        "For a blend with a pair energy: only the pair energy acts if an atom's (soft) minimum distance is "
        "below this, in Å. null means 0.8.",
        minimum=0,
    )
    sw_rmax: float | None = option(
        None,
        "For a blend with a pair energy: only the network acts if an atom's (soft) minimum distance is "
        "above this, in Å. null means 1.0.",
        above=0,
    )
    smin_alpha: float = option(
        0.1,
        "For a blend with a pair energy: the decay length of the soft minimum over an atom's distances, in "
        "Å.",
        above=0,
    )
    grid: list[float] | None = option(
        None, "Filled in from the table: its first r, its last r, and its number of rows."
    )

    @property
    def blends(self) -> bool:
        return any(value is not None for value in (self.table, self.grid, self.sw_rmin, self.sw_rmax))

    @property
    def least_distance(self) -> float:
        return self.grid[0] if self.grid else 0.0

    @property
    def switch_range(self) -> tuple[float, float]:
        """The soft minimum distances in Å between which the blend goes over to the network."""
        return 0.8 if self.sw_rmin is None else self.sw_rmin, self.sw_rmax or 1.0

    def check(self) -> None:
        if self.zbl and self.table is not None:
            raise OptionError("zbl", True, "short_range.table is given too. Give one of them.")
        if self.blends and not (self.zbl or self.table is not None or self.grid is not None):
            raise OptionError(
                "table",
                None,
                "sw_rmin and sw_rmax blend the network with a pair energy. Give a table, or zbl=true.",
            )
        if not self.blends and self.smin_alpha != self.defaults()["smin_alpha"]:
            raise OptionError("smin_alpha", self.smin_alpha, "needs a table, or zbl=true with sw_rmax.")
        start, end = self.switch_range
        if start >= end:
            raise OptionError("sw_rmin", start, f"must be below sw_rmax={end}.")


class DeepmdOptions(ModelOptions):
    """The options of all of DeePMD-kit's models."""

    rcut_smth: float = option(
        0.5, "The distance at which the switching function starts to fall, in Å.", minimum=0, binds=DESCRIPTOR
    )
    sel: int | list[int] | str = option(
        "auto",
        "The number of neighbour slots of an atom. se_a has one number for each type of neighbour. auto:F "
        "is F times the most neighbours in the data, and auto is auto:1.1.",
        minimum=0,
        binds=DESCRIPTOR,
        adapted=True,
    )
    keep_all_neighbours: bool | None = option(
        None,
        "What to do with neighbours beyond sel. true uses them, and false drops the farthest, as "
        "DeePMD-kit does. null uses them too, but refuses a new run whose data exceeds sel.",
        binds=DESCRIPTOR,
        adapted=True,
    )
    axis_neuron: int = option(
        4, "The number of embedding columns in the descriptor's second factor.", minimum=1, binds=SHAPES
    )
    env_protection: float = option(
        0.0,
        "A length that is added to each distance before dividing by it, in Å.",
        minimum=0,
        binds=DESCRIPTOR,
    )
    exclude_types: list[list[int | str]] = option(
        [],
        "Pairs of types that add nothing to the descriptor, but still fill neighbour slots, such as [[O, "
        "H]].",
        binds=DESCRIPTOR,
        adapted=True,
    )
    pair_exclude_types: list[list[int | str]] = option(
        [],
        "Pairs of types that do not count as neighbours at all, such as [[O, H]].",
        binds=DESCRIPTOR,
        adapted=True,
    )
    data_stat_protect: float = option(
        0.01, "The smallest standard deviation by which fparam and aparam are divided.", above=0, binds=INPUTS
    )
    short_range: ShortRangeOptions = option(
        {}, "The repulsive wall, or DeePMD-kit's blend with a pair energy.", binds=("fitting", "short_range")
    )

    @property
    def embedding_width(self) -> int:
        """The number of equivariant features."""
        raise NotImplementedError

    def idle(self) -> dict[str, str]:
        idle = {}
        if self.fitting.numb_fparam == self.fitting.numb_aparam == 0:
            idle["data_stat_protect"] = "fparam or aparam"
        if not self.spin.use_spin:
            idle["spin.virtual_scale"] = "magnetic types"
        return idle

    def check(self) -> None:
        super().check()
        if self.rcut_smth >= self.rcut:
            raise OptionError("rcut_smth", self.rcut_smth, f"must be below rcut={self.rcut}.")
        if isinstance(self.sel, str) and not AUTO_SEL.fullmatch(self.sel):
            raise OptionError(
                "sel",
                self.sel,
                "expected numbers of neighbours, auto, or auto:FACTOR with a factor of at least 1.",
            )
        for key in ("exclude_types", "pair_exclude_types"):
            if any(len(pair) != 2 for pair in getattr(self, key)):
                raise OptionError(key, getattr(self, key), "expected pairs, such as [[O, H]].")
        if self.fitting.type not in (None, "ener") and (self.short_range.blends or self.spin.use_spin):
            raise OptionError(
                "fitting.type",
                self.fitting.type,
                "model.spin and a blend in model.short_range need the ener head. Remove them.",
            )
        if self.short_range.blends and self.spin.use_spin:
            raise OptionError(
                "spin.use_spin",
                self.spin.use_spin,
                "a model with spins cannot blend with a pair energy. Remove short_range.table, sw_rmin and "
                "sw_rmax.",
            )


class EmbeddingOptions(DeepmdOptions):
    """The options of the models that have an embedding net: se_a and DPA-1."""

    neuron: list[int] = option(
        [10, 20, 40], "The widths of the embedding net's layers.", minimum=1, binds=SHAPES
    )
    activation_function: Activation = option("tanh", "The embedding net's activation.", binds=DESCRIPTOR)
    resnet_dt: bool = option(
        False, "Scales each residual branch of the embedding net by a trainable vector.", binds=SHAPES
    )
    type_one_side: bool = option(
        False,
        "Lets the embedding depend only on the neighbour's type, and not on the centre atom's too.",
        binds=SHAPES,
    )
    set_davg_zero: bool = option(
        False, "Does not subtract the mean from the environment matrix.", binds="descriptor.environment"
    )
    tabulate: bool | None = option(
        None,
        "For se_a: interpolates the embedding nets from a table during training, which is faster. null "
        "does so wherever it is possible and saves work. It is always off in fp64.",
        binds=(),
    )
    tabulate_from: float | None = option(
        None,
        "Filled in from the data: the shortest distance that the table covers, in Å.",
        minimum=0,
        binds=(),
    )

    @property
    def embedding_width(self) -> int:
        return self.neuron[-1]

    def check(self) -> None:
        super().check()
        if not self.neuron:
            raise OptionError("neuron", self.neuron, "give at least one width.")
        if self.axis_neuron > self.neuron[-1]:
            raise OptionError(
                "axis_neuron",
                self.axis_neuron,
                f"must be at most the last width in neuron, {self.neuron[-1]}.",
            )
