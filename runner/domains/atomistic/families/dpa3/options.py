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

    rcut_smth: float = option(5.3, "Where the edges' switch falls, in Å.", minimum=0, binds=DESCRIPTOR)
    sel: int | str = option(
        "auto",
        "Divides sums over edges; auto:1.1 is the data's largest count × 1.1.",
        minimum=1,
        binds=DESCRIPTOR,
        adapted=True,
    )
    keep_all_neighbours: bool | None = option(
        None,
        "false drops edges beyond sel and a_sel, as DeePMD does; null: as init_from did, or else true.",
        binds=DESCRIPTOR,
        adapted=True,
    )
    a_rcut: float = option(4.0, "Edges below this length form angles, in Å.", above=0, binds=DESCRIPTOR)
    a_rcut_smth: float = option(
        3.5, "Where the switch of those edges falls, in Å.", minimum=0, binds=DESCRIPTOR
    )
    a_sel: int | str = option(
        "auto", "Like sel, for the edges that form angles.", minimum=1, binds=DESCRIPTOR
    )
    sel_reduce_factor: float = option(
        1.0,
        "sel and a_sel are divided by this, as under DeePMD's use_dynamic_sel.",
        above=0,
        binds=DESCRIPTOR,
    )
    nlayers: int = option(6, "The number of layers.", minimum=1, binds=SHAPES)
    n_dim: int = option(128, "Width of an atom's features.", minimum=1, binds=(SHAPES, "descriptor.*"))
    e_dim: int = option(64, "Width of an edge's features.", minimum=1, binds=SHAPES)
    a_dim: int = option(32, "Width of an angle's features.", minimum=1, binds=SHAPES)
    a_compress_rate: int = option(
        1, "An angle sees a_dim / this of its atom's features; 0 is all.", minimum=0, binds=SHAPES
    )
    a_compress_e_rate: int = option(
        2,
        "An angle sees this many times half as many features of each edge as of its atom.",
        minimum=1,
        binds=SHAPES,
    )
    a_compress_use_split: bool = option(
        True, "An angle sees the leading features, and not a linear map of all.", binds=SHAPES
    )
    n_multi_edge_message: int = option(1, "Messages along each edge.", minimum=1, binds=SHAPES)
    update_angle: bool = option(True, "Use angles; false leaves them out entirely.", binds=SHAPES)
    update_style: Literal["res_residual", "res_avg", "res_incr"] = option(
        "res_residual", "Updates are gated, averaged with the features, or added.", binds=DESCRIPTOR
    )
    update_residual: float = option(0.1, "The gates' first value, or its deviation.", minimum=0, binds=())
    update_residual_init: Literal["const", "norm"] = option(
        "const",
        "Whether the gates start at update_residual (const), or are drawn with it as deviation (norm).",
        binds=(),
    )
    sequential_update: bool = option(False, "Each update sees those before it.", binds=DESCRIPTOR)
    smooth_edge_update: bool = option(True, "Keeps the energy continuous at a_rcut.", binds=DESCRIPTOR)
    edge_init_use_dist: bool = option(True, "An edge starts from r, not from 1/r.", binds=DESCRIPTOR)
    use_exp_switch: bool = option(
        True, "Switches are exp(−exp(20 (r / rcut_smth − 1))), not polynomials.", binds=DESCRIPTOR
    )
    fix_stat_std: float = option(
        0.3, "The environment matrix's deviation; 0 measures it.", minimum=0, binds="descriptor.environment"
    )
    activation_function: str = option(
        "silut:10.0", "Activation of the descriptor: one of se_a's, or `silut:T`.", binds=DESCRIPTOR
    )
    concat_output_tebd: bool = option(False, "Append the type embedding to the descriptor.", binds=SHAPES)
    add_chg_spin_ebd: bool = option(False, "Reads each frame's charge and multiplicity.", binds=SHAPES)
    default_chg_spin: list[float] | None = option(None, "The charge_spin of frames that have none.", binds=())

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
            idle |= {key: "update_angle" for key in self.declared() if key.startswith("a_")}
        if not self.a_compress_rate:
            idle["a_compress_e_rate"] = idle["a_compress_use_split"] = "a_compress_rate"
        if not self.add_chg_spin_ebd:
            idle["default_chg_spin"] = "add_chg_spin_ebd"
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
                problem = "no atom farther than this is seen. Raise it, or set use_exp_switch=false."
                raise OptionError(key, getattr(self, key), problem)
        if self.axis_neuron > min(self.n_dim, self.e_dim):
            raise OptionError("axis_neuron", self.axis_neuron, "at most n_dim and e_dim.")
        node, edge = self.compressed_widths
        if not edge or (self.a_compress_use_split and (node > self.n_dim or edge > self.e_dim)):
            problem = f"gives an angle {node} of an atom's features and {edge} of an edge's, which they lack."
            raise OptionError("a_compress_rate", self.a_compress_rate, problem)
        if self.sequential_update and (self.update_style != "res_residual" or not self.update_angle):
            raise OptionError("sequential_update", "true", "needs update_style=res_residual, and angles.")
        if self.default_chg_spin is not None and len(self.default_chg_spin) != 2:
            raise OptionError("default_chg_spin", self.default_chg_spin, "expected [charge, multiplicity].")
