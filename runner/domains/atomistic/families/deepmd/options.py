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
        None, "Text file: r in Å, then a pair energy in eV for each pair of types.", path=True, machine=True
    )
    sw_rmin: float | None = option(
        None, "Blend: below this soft minimum distance only the pair energy acts, in Å; else 0.8.", minimum=0
    )
    sw_rmax: float | None = option(
        None, "Blend: above this soft minimum distance only the network acts, in Å; else 1.0.", above=0
    )
    smin_alpha: float = option(0.1, "Blend: decay length of the soft minimum, in Å.", above=0)
    grid: list[float] | None = option(None, "Filled in from the file: its first r, last r and row count.")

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
            raise OptionError("zbl", True, "cannot be combined with a table. Give one.")
        if self.blends and not (self.zbl or self.table is not None or self.grid is not None):
            raise OptionError("table", None, "the other short_range options need a table, or zbl=true.")
        if not self.blends and self.smin_alpha != self.defaults()["smin_alpha"]:
            raise OptionError("smin_alpha", self.smin_alpha, "needs a table, or zbl=true with sw_rmax.")
        start, end = self.switch_range
        if start >= end:
            raise OptionError("sw_rmin", start, f"must be below sw_rmax={end}.")


class DeepmdOptions(ModelOptions):
    """The options of all of DeePMD-kit's models."""

    rcut_smth: float = option(0.5, "Where the switch starts to fall, in Å.", minimum=0, binds=DESCRIPTOR)
    sel: int | list[int] | str = option(
        "auto",
        "Neighbour slots (se_a: for each type); auto:1.1 is the data's largest count × 1.1.",
        minimum=0,
        binds=DESCRIPTOR,
        adapted=True,
    )
    keep_all_neighbours: bool | None = option(
        None,
        "Use neighbours beyond sel too; false drops them; null uses them, but sel must fit a new run's data.",
        binds=DESCRIPTOR,
        adapted=True,
    )
    axis_neuron: int = option(
        4, "Columns of the embedding on the descriptor's second side.", minimum=1, binds=SHAPES
    )
    env_protection: float = option(
        0.0, "Added to each distance before dividing, in Å.", minimum=0, binds=DESCRIPTOR
    )
    exclude_types: list[list[int | str]] = option(
        [], "Pairs of types whose rows the descriptor zeroes.", binds=DESCRIPTOR, adapted=True
    )
    pair_exclude_types: list[list[int | str]] = option(
        [], "Pairs of types that are not neighbours at all.", binds=DESCRIPTOR, adapted=True
    )
    data_stat_protect: float = option(
        0.01, "Floor of the deviation of fparam and aparam.", above=0, binds=INPUTS
    )
    short_range: ShortRangeOptions = option(
        {}, "The repulsive wall, or a blend with a pair energy.", binds=("fitting", "short_range")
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
            raise OptionError("sel", self.sel, "expected counts, auto, or auto:FACTOR with a factor from 1.")
        for key in ("exclude_types", "pair_exclude_types"):
            if any(len(pair) != 2 for pair in getattr(self, key)):
                raise OptionError(key, getattr(self, key), "expected pairs, such as [[O, H]].")
        if self.fitting.type not in (None, "ener") and (self.short_range.blends or self.spin.use_spin):
            raise OptionError("fitting.type", self.fitting.type, "spin and short_range need the ener head.")
        if self.short_range.blends and self.spin.use_spin:
            raise OptionError("spin.use_spin", self.spin.use_spin, "cannot be combined with a blend.")


class EmbeddingOptions(DeepmdOptions):
    """The options of the models that have an embedding net: se_a and DPA-1."""

    neuron: list[int] = option([10, 20, 40], "Widths of the embedding net.", minimum=1, binds=SHAPES)
    activation_function: Activation = option("tanh", "Activation of the embedding net.", binds=DESCRIPTOR)
    resnet_dt: bool = option(
        False, "Scale each residual branch of the embedding net by a trainable vector.", binds=SHAPES
    )
    type_one_side: bool = option(
        False, "Embed by the neighbour's type alone, not the centre's too.", binds=SHAPES
    )
    set_davg_zero: bool = option(
        False, "Do not centre the environment matrix.", binds="descriptor.environment"
    )
    tabulate: bool | None = option(
        None,
        "Train through the embedding table; null: wherever it applies and pays. Always off in fp64.",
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
            raise OptionError("axis_neuron", self.axis_neuron, f"at most the last width, {self.neuron[-1]}.")
