"""The options of `model=dpa3`."""

from typing import Literal

from runner.config.options import OptionError, option
from runner.domains.atomistic.config.models import DESCRIPTOR, check_activation
from runner.domains.atomistic.families.deepmd.options import AUTO_SEL, SHAPES, DeepmdOptions


class Dpa3Options(DeepmdOptions):
    """The options of DPA-3. The defaults are the sizes and switches of DeePMD-kit's stock example."""

    family_class = "runner.domains.atomistic.families.dpa3.family.Dpa3Family"
    set_davg_zero = True
    """DPA-3 never centres its environment matrix."""

    rcut_smth: float = option(
        5.3, "The distance at which the edges' switching function falls, in Å.", minimum=0, binds=DESCRIPTOR
    )
    sel: int | str = option(
        "auto",
        "The number by which sums over an atom's edges are divided. auto:F is F times the most neighbours "
        "in the data, and auto is auto:1.1.",
        minimum=1,
        binds=DESCRIPTOR,
        adapted=True,
    )
    keep_all_neighbours: bool | None = option(
        None,
        "What to do with edges beyond sel and a_sel. true uses them, and false drops the farthest, as "
        "DeePMD-kit does. null follows the model in init_from, or else means true.",
        binds=DESCRIPTOR,
        adapted=True,
    )
    a_rcut: float = option(
        4.0,
        "The cut-off radius of the angles, in Å. Only shorter edges form angles.",
        above=0,
        binds=DESCRIPTOR,
    )
    a_rcut_smth: float = option(
        3.5, "The distance at which the angles' switching function falls, in Å.", minimum=0, binds=DESCRIPTOR
    )
    a_sel: int | str = option(
        "auto", "Like sel, but for the edges that form angles.", minimum=1, binds=DESCRIPTOR
    )
    sel_reduce_factor: float = option(
        1.0,
        "Divides sel and a_sel where they normalise sums, as with DeePMD-kit's use_dynamic_sel.",
        above=0,
        binds=DESCRIPTOR,
    )
    nlayers: int = option(6, "The number of message-passing layers.", minimum=1, binds=SHAPES)
    n_dim: int = option(128, "The width of an atom's features.", minimum=1, binds=(SHAPES, "descriptor.*"))
    e_dim: int = option(64, "The width of an edge's features.", minimum=1, binds=SHAPES)
    a_dim: int = option(32, "The width of an angle's features.", minimum=1, binds=SHAPES)
    a_compress_rate: int = option(
        1,
        "Compresses the inputs of an angle, which reads a_dim / a_compress_rate of its atom's features. 0 "
        "turns the compression off.",
        minimum=0,
        binds=SHAPES,
    )
    a_compress_e_rate: int = option(
        2,
        "An angle reads a_compress_e_rate × a_dim / (2 × a_compress_rate) features of each of its edges.",
        minimum=1,
        binds=SHAPES,
    )
    a_compress_use_split: bool = option(
        True,
        "Compresses by taking the first features. false takes a linear map of all features.",
        binds=SHAPES,
    )
    n_multi_edge_message: int = option(1, "The number of messages along each edge.", minimum=1, binds=SHAPES)
    update_angle: bool = option(
        True, "Gives the model angle features. false leaves the angles out entirely.", binds=SHAPES
    )
    update_style: Literal["res_residual", "res_avg", "res_incr"] = option(
        "res_residual",
        "How a layer adds its updates to the features. res_residual multiplies each by a trainable gate, "
        "res_avg averages them with the features, and res_incr adds their scaled sum.",
        binds=DESCRIPTOR,
    )
    update_residual: float = option(
        0.1,
        "The initial value of the gates of res_residual, or the standard deviation of that value.",
        minimum=0,
        binds=(),
    )
    update_residual_init: Literal["const", "norm"] = option(
        "const",
        "How the gates start. const sets them to update_residual, and norm draws them with that standard "
        "deviation.",
        binds=(),
    )
    sequential_update: bool = option(
        False,
        "Updates the edges, angles and atoms in turn, so that each update reads the results of the earlier "
        "ones.",
        binds=DESCRIPTOR,
    )
    smooth_edge_update: bool = option(True, "Keeps the energy continuous at a_rcut.", binds=DESCRIPTOR)
    edge_init_use_dist: bool = option(
        True, "Computes an edge's first features from its length r, not from 1/r.", binds=DESCRIPTOR
    )
    use_exp_switch: bool = option(
        True,
        "Uses the switching function exp(−exp(20 (r / rcut_smth − 1))) in place of a polynomial.",
        binds=DESCRIPTOR,
    )
    fix_stat_std: float = option(
        0.3,
        "The standard deviation by which the environment matrix is divided. 0 measures it on the data.",
        minimum=0,
        binds="descriptor.environment",
    )
    activation_function: str = option(
        "silut:10.0",
        "The descriptor's activation, with the choices of fitting.activation_function.",
        binds=DESCRIPTOR,
    )
    concat_output_tebd: bool = option(False, "Appends the type embedding to the descriptor.", binds=SHAPES)
    add_chg_spin_ebd: bool = option(
        False, "Gives the model each frame's total charge and spin multiplicity as inputs.", binds=SHAPES
    )
    default_chg_spin: list[float] | None = option(
        None, "The [charge, multiplicity] of frames that state none.", binds=()
    )

    @property
    def embedding_width(self) -> int:
        return self.e_dim

    @property
    def compressed_widths(self) -> tuple[int, int]:
        """The numbers of features that an angle sees of its atom, and of each edge."""
        if not (rate := self.a_compress_rate):
            return self.n_dim, self.e_dim
        return self.a_dim // rate, self.a_dim // (2 * rate) * self.a_compress_e_rate

    def idle(self) -> dict[str, str]:
        idle = super().idle()
        if not self.update_angle:
            idle |= {key: "update_angle=true" for key in self.declared() if key.startswith("a_")}
        if not self.a_compress_rate:
            idle["a_compress_e_rate"] = idle["a_compress_use_split"] = "a_compress_rate above 0"
        if not self.add_chg_spin_ebd:
            idle["default_chg_spin"] = "add_chg_spin_ebd=true"
        if self.update_style != "res_residual":
            idle["update_residual"] = idle["update_residual_init"] = "update_style=res_residual"
        return idle

    def check(self) -> None:
        super().check()
        check_activation(self.activation_function)
        if isinstance(self.a_sel, str) and not AUTO_SEL.fullmatch(self.a_sel):
            raise OptionError("a_sel", self.a_sel, "expected a count, auto, or auto:FACTOR.")
        if not self.a_rcut_smth < self.a_rcut <= self.rcut:
            problem = f"must lie above a_rcut_smth={self.a_rcut_smth}, and not above rcut={self.rcut}."
            raise OptionError("a_rcut", self.a_rcut, problem)
        for key, end in (("rcut_smth", self.rcut), ("a_rcut_smth", self.a_rcut)):
            if self.use_exp_switch and getattr(self, key) < end / 2:
                problem = (
                    "the exponential switching function hides all atoms beyond this distance, which is "
                    "less than half the cut-off. Raise it, or set use_exp_switch=false."
                )
                raise OptionError(key, getattr(self, key), problem)
        if self.axis_neuron > min(self.n_dim, self.e_dim):
            raise OptionError("axis_neuron", self.axis_neuron, "must be at most n_dim and e_dim.")
        node, edge = self.compressed_widths
        if not edge or (self.a_compress_use_split and (node > self.n_dim or edge > self.e_dim)):
            problem = (
                f"an angle would read {node} features of its atom and {edge} of each edge. Choose it so "
                "that these lie from 1 to n_dim and from 1 to e_dim."
            )
            raise OptionError("a_compress_rate", self.a_compress_rate, problem)
        if self.sequential_update and (self.update_style != "res_residual" or not self.update_angle):
            raise OptionError(
                "sequential_update", "true", "needs update_style=res_residual and update_angle=true."
            )
        if self.default_chg_spin is not None and len(self.default_chg_spin) != 2:
            raise OptionError("default_chg_spin", self.default_chg_spin, "expected [charge, multiplicity].")
