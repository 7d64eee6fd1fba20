"""Options of the atomistic models. A null size is worked out from the data."""

import re
from typing import Any, Literal, get_args

from runner.base.errors import suggest
from runner.config.options import OptionError, Options, option

Activation = Literal["tanh", "gelu", "silu", "relu", "relu6", "softplus", "sigmoid", "none"]
HeadType = Literal["ener", "dipole", "polar", "dos", "property", "denoise"]

DESCRIPTOR = tuple(
    f"descriptor.{part}.*" for part in ("environment", "table", "net", "nets", "strip", "blocks", "edge_embd")
)
"""Bound by what changes the meaning of its weights. The type embedding depends on none of that."""
SHAPES, NETS, INPUTS = "descriptor", "fitting.nets.*", "fitting.inputs.*"

AUTO_SEL = re.compile(r"auto(?::([1-9]\d*\.?\d*))?")
OPTIONS_OF_HEAD = {
    "dos": ("numb_dos",),
    "polar": ("fit_diag", "scale", "shift_diag"),
    "property": ("property_name", "task_dim", "intensive", "distinguish_types"),
}
SILUT = re.compile(r"(?:silut|custom_silu)(?::(\d+\.?\d*))?")


def check_activation(name: str) -> None:
    if name not in get_args(Activation) and not SILUT.fullmatch(name):
        choices = suggest(name, [*get_args(Activation), "silut:3.0"])
        raise OptionError("activation_function", name, f"not a valid choice. {choices}")


class FittingOptions(Options):
    type: HeadType | None = option(
        None, "What the model predicts; null follows the loss and the labels.", binds=NETS
    )
    neuron: list[int] = option([120, 120, 120], "Widths of the fitting net.", minimum=1, binds="fitting.nets")
    activation_function: str = option("tanh", "Its activation: one of se_a's, or `silut:T`.", binds=NETS)
    resnet_dt: bool = option(True, "Scale each residual branch by a trainable vector.", binds="fitting.nets")
    numb_fparam: int | None = option(
        None, "Inputs per frame (fparam); 0 ignores those of the data.", minimum=0, binds=(NETS, INPUTS)
    )
    numb_aparam: int | None = option(
        None, "Inputs per atom (aparam); 0 ignores those of the data.", minimum=0, binds=(NETS, INPUTS)
    )
    default_fparam: list[float] | None = option(None, "Stands in for a missing fparam.")
    dim_case_embd: int = option(0, "Length of the one-hot input that names the task.", minimum=0, binds=NETS)
    case_index: int = option(0, "The position of its 1.", minimum=0, adapted=True)
    cases: list[str] = option(
        [], "Filled in from the tasks: the name that each position stands for.", adapted=True
    )
    numb_dos: int | None = option(None, "dos: the number of energy bins.", minimum=1)
    fit_diag: bool = option(True, "polar: fit a diagonal matrix between the equivariant features.")
    scale: float | list[float] = option(
        1.0, "polar: factor on the net's output; one, or one for each type.", adapted=True
    )
    shift_diag: bool = option(True, "polar: add each type's mean isotropic polarisability.")
    property_name: str | None = option(None, "property: the label's name, without .npy.")
    task_dim: int | None = option(None, "property: the number of values per frame.", minimum=1)
    intensive: bool = option(False, "property: average over the atoms instead of summing.")
    distinguish_types: bool = option(True, "property: fit a bias for each type, not one for all.")

    def check(self) -> None:
        check_activation(self.activation_function)
        defaults = self.defaults()
        for head, names in OPTIONS_OF_HEAD.items():
            for name in names:
                if self.type not in (None, head) and getattr(self, name) != defaults[name]:
                    raise OptionError(
                        name, getattr(self, name), f"belongs to the {head} head, not {self.type}."
                    )
        if self.case_index >= max(self.dim_case_embd, 1):
            raise OptionError("case_index", self.case_index, "must be below dim_case_embd.")
        if self.default_fparam is not None and self.numb_fparam not in (None, len(self.default_fparam)):
            raise OptionError("default_fparam", self.default_fparam, f"needs {self.numb_fparam} values.")


class SpinOptions(Options):
    use_spin: list[bool] | None = option(
        None, "Which types are magnetic; null means none, or with loss=ener_spin those that have spins."
    )
    virtual_scale: float | list[float] = option(
        0.3,
        "Distance of a spin's companion atom in Å/μB: one, one per magnetic type, or one per type.",
        minimum=0,
    )


class ShortRangeOptions(Options):
    table: str | None = option(
        None, "Text file: r in Å, then a pair energy in eV for each pair of types.", path=True, machine=True
    )
    zbl: bool = option(False, "Use the universal ZBL repulsion in place of a file.")
    sw_rmin: float = option(
        0.8, "Below this soft minimum distance only the pair energy acts, in Å.", minimum=0
    )
    sw_rmax: float = option(1.0, "Above this one only the network does, in Å.", above=0)
    smin_alpha: float = option(0.1, "Decay length of the soft minimum, in Å.", above=0)
    grid: list[float] | None = option(None, "Filled in from the file: its first r, last r and row count.")

    @property
    def enabled(self) -> bool:
        return self.zbl or self.table is not None or self.grid is not None

    def check(self) -> None:
        if self.zbl and self.table is not None:
            raise OptionError("zbl", True, "cannot be combined with a table. Give one.")
        if not self.enabled and self.as_dict() != self.defaults():
            raise OptionError("table", None, "the other short_range options need a table, or zbl=true.")
        if self.sw_rmin >= self.sw_rmax:
            raise OptionError("sw_rmin", self.sw_rmin, f"must be below sw_rmax={self.sw_rmax}.")


class ModelOptions(Options):
    """What every model of atoms has."""

    kinds = ("atoms",)

    type_map: list[str] | None = option(
        None, "Names of the atom types; null takes the data's, as they appear.", adapted=True
    )
    rcut: float = option(6.0, "Cut-off radius, in Å.", above=0, binds=(*DESCRIPTOR, "short_range"))
    atom_exclude_types: list[int | str] = option(
        [], "Types without an output, by index or name.", binds="fitting", adapted=True
    )
    preset_out_bias: dict[str, float | list[float]] = option(
        {},
        "Output bias of chosen types by name, in the label's unit; the others are fitted.",
        binds="fitting",
        adapted=True,
    )
    vacuum_energies: dict[str, float | None] | None = option(
        None,
        "The exact energy of a lone atom by type, in eV; null takes the data's IsolatedAtom frames.",
        binds="fitting.bias",
        adapted=True,
    )
    fitting: FittingOptions = option({}, "The head.", binds="fitting")
    spin: SpinOptions = option({}, "Magnetic moments as inputs.", binds=DESCRIPTOR, adapted=True)

    @property
    def pinned_bias(self) -> dict[str, Any]:
        """A vacuum energy of null is the bias too, but one that is fitted."""
        given = {name: energy for name, energy in (self.vacuum_energies or {}).items() if energy is not None}
        return self.preset_out_bias | given

    def check(self) -> None:
        if self.type_map is not None and not 0 < len(set(self.type_map)) == len(self.type_map):
            raise OptionError("type_map", self.type_map, "give at least one name, and each only once.")


class DeepmdOptions(ModelOptions):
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
        """Of the equivariant features."""
        raise NotImplementedError

    def as_recipe(self) -> dict[str, Any]:
        name = type(self).__name__.removesuffix("Options")
        return {"_target_": f"runner.domains.atomistic.{name}", **self.as_dict()}

    def idle(self) -> dict[str, str]:
        has_inputs = (self.fitting.numb_fparam, self.fitting.numb_aparam) != (0, 0)
        of_inputs = {} if has_inputs else {"data_stat_protect": "fparam or aparam"}
        return of_inputs | ({} if self.spin.use_spin else {"spin.virtual_scale": "magnetic types"})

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
    neuron: list[int] = option([10, 20, 40], "Widths of the embedding net.", minimum=1, binds=SHAPES)
    activation_function: Activation = option("tanh", "Activation of the embedding net.", binds=DESCRIPTOR)
    resnet_dt: bool = option(
        False, "Scale each of its residual branches by a trainable vector.", binds=SHAPES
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


class SeAOptions(EmbeddingOptions):
    pass


class Dpa1Options(EmbeddingOptions):
    set_davg_zero: bool = option(
        True, "Do not centre the environment matrix.", binds="descriptor.environment"
    )
    tebd_dim: int = option(8, "Width of the type embedding.", minimum=1, binds=SHAPES)
    tebd_input_mode: Literal["concat", "strip"] = option(
        "concat", "Feed the types to the embedding net, or to a second net that modulates it.", binds=SHAPES
    )
    smooth_type_embedding: bool = option(
        False, "Fade attention and type terms out at the cut-off.", binds=DESCRIPTOR
    )
    concat_output_tebd: bool = option(
        True, "Append the centre's type embedding to the descriptor.", binds=SHAPES
    )
    attn_layer: int = option(2, "Attention blocks.", minimum=0, binds=SHAPES)
    attn: int = option(128, "Width of queries, keys and values.", minimum=1, binds=SHAPES)
    attn_dotr: bool = option(
        True, "Multiply attention by the cosine between the two neighbours.", binds=DESCRIPTOR
    )
    normalize: bool = option(True, "Scale queries, keys and values to unit length.", binds=DESCRIPTOR)
    scaling_factor: float = option(1.0, "Logits are divided by √(attn × this).", above=0, binds=DESCRIPTOR)
    temperature: float | None = option(
        None, "Factor on the logits, in place of that division.", above=0, binds=DESCRIPTOR
    )

    @property
    def types_empty_slots(self) -> bool:
        """Whether the type of an empty slot matters, which in DeePMD-kit is that of atom 0."""
        return not (self.set_davg_zero or (self.tebd_input_mode == "strip" and self.smooth_type_embedding))

    def idle(self) -> dict[str, str]:
        keys = ("attn", "attn_dotr", "normalize", "scaling_factor", "temperature") * (not self.attn_layer)
        fixed = {"scaling_factor": "temperature=null"} if self.temperature else {}
        return super().idle() | fixed | dict.fromkeys(keys, "an attn_layer")

    def check(self) -> None:
        super().check()
        if self.tabulate:
            raise OptionError("tabulate", True, "only model=se_a has an embedding table.")
