"""The options that DeePMD-kit's models share. A null size is worked out from the data."""

import re

from runner.config.options import OptionError, Options, option
from runner.domains.atomistic.config.models import DESCRIPTOR, INPUTS, Activation, ModelOptions

SHAPES = "descriptor"
"""What an option binds if it changes the shape of any of the descriptor's weights."""
AUTO_SEL = re.compile(r"auto(?::([1-9]\d*\.?\d*))?")


class ShortRangeOptions(Options):
    """The section `model.short_range`, which blends in a pair energy where atoms come close."""

    table: str | None = option(
        None, "Text file: r in Å, then a pair energy in eV for each pair of types.", path=True, machine=True
    )
    zbl: bool = option(False, "Use the universal ZBL repulsion in place of a file.")
    sw_rmin: float = option(
        0.8, "Below this soft minimum distance only the pair energy acts, in Å.", minimum=0
    )
    sw_rmax: float = option(1.0, "Above this soft minimum distance only the network acts, in Å.", above=0)
    smin_alpha: float = option(0.1, "Decay length of the soft minimum, in Å.", above=0)
    grid: list[float] | None = option(None, "Filled in from the file: its first r, last r and row count.")

    @property
    def enabled(self) -> bool:
        """Whether the model has a pair energy."""
        return self.zbl or self.table is not None or self.grid is not None

    def check(self) -> None:
        if self.zbl and self.table is not None:
            raise OptionError("zbl", True, "cannot be combined with a table. Give one.")
        if not self.enabled and self.as_dict() != self.defaults():
            raise OptionError("table", None, "the other short_range options need a table, or zbl=true.")
        if self.sw_rmin >= self.sw_rmax:
            raise OptionError("sw_rmin", self.sw_rmin, f"must be below sw_rmax={self.sw_rmax}.")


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
        "Use neighbours beyond sel too, which is then only a divisor; null: only after init_from.",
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
        {}, "A pair energy that takes over at short distances.", binds=("fitting", "short_range")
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
        if self.fitting.type not in (None, "ener") and (self.short_range.enabled or self.spin.use_spin):
            raise OptionError("fitting.type", self.fitting.type, "spin and short_range need the ener head.")
        if self.short_range.enabled and self.spin.use_spin:
            raise OptionError("spin.use_spin", self.spin.use_spin, "cannot be combined with short_range.")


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
