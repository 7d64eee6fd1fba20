"""The options that all models of atoms share. A null size is worked out from the data."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, get_args

from runner.base.errors import suggest
from runner.config.options import OptionError, Options, option

Activation = Literal["tanh", "gelu", "silu", "relu", "relu6", "softplus", "sigmoid", "none"]
HeadType = Literal["ener", "dipole", "polar", "dos", "property", "denoise"]

DESCRIPTOR = tuple(
    f"descriptor.{part}.*"
    for part in ("environment", "table", "net", "nets", "strip", "blocks", "edge_embd", "radial", "products")
)
"""The modules that an option binds if it changes the meaning of the descriptor's weights.

The type embedding is not among them, since it depends on no such option.
"""
NETS, INPUTS = "fitting.nets.*", "fitting.inputs.*"

OPTIONS_OF_HEAD = {
    "dos": ("numb_dos",),
    "polar": ("fit_diag", "scale", "shift_diag"),
    "property": ("property_name", "task_dim", "intensive", "distinguish_types"),
}
SILUT = re.compile(r"(?:silut|custom_silu)(?::(\d+\.?\d*))?")


def check_activation(name: str) -> None:
    """Raises an `OptionError` unless `name` is one of DeePMD-kit's activation functions."""
    if name not in get_args(Activation) and not SILUT.fullmatch(name):
        choices = suggest(name, [*get_args(Activation), "silut:3.0"])
        raise OptionError("activation_function", name, f"not a valid choice. {choices}")


class FittingOptions(Options):
    """The section `model.fitting`, which describes the head and its fitting net."""

    type: HeadType | None = option(
        None, "What the model predicts. null chooses it from the loss and the labels.", binds=NETS
    )
    neuron: list[int] = option(
        [120, 120, 120], "The widths of the fitting net's hidden layers.", minimum=1, binds="fitting.nets"
    )
    activation_function: str = option(
        "tanh",
        "The fitting net's activation: tanh, gelu, silu, relu, relu6, softplus, sigmoid, none, or "
        "`silut:T`, which is a SiLU that levels off above T.",
        binds=NETS,
    )
    resnet_dt: bool = option(
        True, "Scales each residual branch of the fitting net by a trainable vector.", binds="fitting.nets"
    )
    numb_fparam: int | None = option(
        None,
        "The number of extra inputs for each frame (fparam), such as a temperature. null takes it from the "
        "data, and 0 ignores the data's fparam.",
        minimum=0,
        binds=(NETS, INPUTS),
    )
    numb_aparam: int | None = option(
        None,
        "The number of extra inputs for each atom (aparam). null takes it from the data, and 0 ignores the "
        "data's aparam.",
        minimum=0,
        binds=(NETS, INPUTS),
    )
    default_fparam: list[float] | None = option(None, "The fparam of frames that have none.")
    dim_case_embd: int = option(
        0,
        "The length of the case embedding, a one-hot input that tells a shared fitting net which task a "
        "frame is from.",
        minimum=0,
        binds=NETS,
    )
    case_index: int = option(
        0,
        "The position of the 1 in the case embedding. A multi-task run sets it for each task.",
        minimum=0,
        adapted=True,
    )
    cases: list[str] = option(
        [],
        "Filled in from the tasks: the name of the task at each position of the case embedding.",
        adapted=True,
    )
    numb_dos: int | None = option(
        None, "For the dos head: the number of energy bins. null takes it from the data.", minimum=1
    )
    fit_diag: bool = option(
        True, "For the polar head: fits a diagonal matrix between the equivariant features, not a full one."
    )
    scale: float | list[float] = option(
        1.0,
        "For the polar head: a factor on the network's output. Give one number, or one for each type.",
        adapted=True,
    )
    shift_diag: bool = option(True, "For the polar head: adds each type's mean isotropic polarisability.")
    property_name: str | None = option(
        None,
        "For the property head: the label's name, without .npy. null works if the data has only one "
        "candidate.",
    )
    task_dim: int | None = option(
        None,
        "For the property head: the number of values for each frame. null takes it from the data.",
        minimum=1,
    )
    intensive: bool = option(
        False, "For the property head: averages the atoms' outputs instead of summing them."
    )
    distinguish_types: bool = option(
        True, "For the property head: fits an output bias for each type, not one for all types."
    )

    def check(self) -> None:
        check_activation(self.activation_function)
        defaults = self.defaults()
        for head, names in OPTIONS_OF_HEAD.items():
            for name in names:
                if self.type not in (None, head) and getattr(self, name) != defaults[name]:
                    raise OptionError(
                        name,
                        getattr(self, name),
                        f"belongs to the {head} head, not to the {self.type} head. Remove it.",
                    )
        if self.case_index >= max(self.dim_case_embd, 1):
            raise OptionError("case_index", self.case_index, "must be below dim_case_embd.")
        if self.default_fparam is not None and self.numb_fparam not in (None, len(self.default_fparam)):
            raise OptionError(
                "default_fparam",
                self.default_fparam,
                f"needs {self.numb_fparam} values, as numb_fparam says.",
            )


ENERGY_HEAD = FittingOptions(type="ener", numb_fparam=0, numb_aparam=0)
"""The head of a model that gives each atom's energy from the geometry alone."""


class SpinOptions(Options):
    """The section `model.spin`. Each magnetic atom gets a companion, displaced along its spin."""

    use_spin: list[bool] | None = option(
        None,
        "Whether each type is magnetic. null means that none is or, with loss=ener_spin, those that have "
        "spins in the data.",
    )
    virtual_scale: float | list[float] = option(
        0.3,
        "How far a magnetic atom's virtual companion lies along its spin, in Å/μB. Give one number, one "
        "for each magnetic type, or one for each type.",
        minimum=0,
    )


class WallOptions(Options):
    """The section `model.short_range`, which makes atoms repel where the training data ends."""

    zbl: bool | None = option(
        None,
        "Adds the Ziegler-Biersack-Littmark (ZBL) repulsion between atoms that come close. null adds it to "
        "any potential whose types are chemical elements.",
        binds=(),
    )

    @property
    def blends(self) -> bool:
        """Whether a pair energy replaces the network at short range, which only DeePMD-kit's models offer."""
        return False

    @property
    def least_distance(self) -> float:
        """The distance in Å below which the model has no energy. Only a table has one."""
        return 0.0

    @property
    def has_wall(self) -> bool:
        """Whether the model adds the wall. A run's set-up has replaced null by then."""
        return bool(self.zbl) and not self.blends


class LimitOptions(Options):
    """The options for frames outside the training data. A network's options may inherit them too."""

    short_range: WallOptions = option(
        {}, "The repulsive wall, which keeps atoms from collapsing onto each other.", binds=()
    )
    training_range: bool | None = option(
        None,
        "Stores the shortest distances and the neighbour counts of the training data, and flags atoms "
        "outside them. null turns it on for any potential.",
        binds=(),
    )


class ModelOptions(LimitOptions):
    """The base class of every family's options."""

    kinds = ("atoms",)
    family_class: ClassVar[str]
    """The dotted name of the model's `Family`. It is a string, so that options need no torch."""

    type_map: list[str] | None = option(
        None,
        "The names of the atom types. null takes them from the data, in the order in which they appear.",
        adapted=True,
    )
    rcut: float = option(6.0, "The cut-off radius, in Å.", above=0, binds=(*DESCRIPTOR, "short_range"))
    atom_exclude_types: list[int | str] = option(
        [],
        "The types that have no output of their own, by index or name. They still count as neighbours.",
        binds="fitting",
        adapted=True,
    )
    preset_out_bias: dict[str, float | list[float]] = option(
        {},
        "A fixed output bias for chosen types, in the label's unit, such as {H: -13.6}. The bias of the "
        "other types is fitted.",
        binds="fitting",
        adapted=True,
    )
    vacuum_energies: dict[str, float | None] | None = option(
        None,
        "The exact energy of an isolated atom of chosen types, in eV, such as {H: -13.6}. null takes them "
        "from the data's IsolatedAtom frames.",
        binds="fitting.bias",
        adapted=True,
    )
    fitting: FittingOptions = option(
        {}, "The head, which turns each atom's features into its output.", binds="fitting"
    )
    spin: SpinOptions = option({}, "The atoms' magnetic moments as inputs.", binds=DESCRIPTOR, adapted=True)

    @property
    def pinned_bias(self) -> dict[str, Any]:
        """The output bias of the types for which it is given, by name.

        A vacuum energy of null is fitted, and so is not among them.
        """
        given = {name: energy for name, energy in (self.vacuum_energies or {}).items() if energy is not None}
        return self.preset_out_bias | given

    def check(self) -> None:
        if self.type_map is not None and not 0 < len(set(self.type_map)) == len(self.type_map):
            raise OptionError("type_map", self.type_map, "give at least one name, and each only once.")


def revise(options: Any, section: str = "model", **changes: Any) -> Any:
    """Returns a checked copy of `options` with `changes`. An error names its key under `section`."""
    return parse_section(type(options), vars(options) | changes, section)


def revise_section(options: Any, section: str, **changes: Any) -> Any:
    """Returns a checked copy of a model's options, with `changes` in a section such as `fitting`."""
    return revise(options, **{section: revise(getattr(options, section), f"model.{section}", **changes)})


def parse_section(declared: Any, values: Mapping[str, Any], section: str) -> Any:
    """Returns `values` as checked options of the class `declared`. An error names its key under `section`."""
    try:
        return declared.parse(values)
    except OptionError as error:
        raise error.within(section) from None
