"""Reads and writes DPA-3 in DeePMD-kit's formats."""

from typing import Any

from runner.contracts import InputError, Recipe
from runner.domains.atomistic.config.deepmd_input import Section
from runner.domains.atomistic.families.deepmd.reader import ONLY_FOR_TRAINING, DeepmdReader
from runner.domains.atomistic.families.deepmd.writer import PLAIN_TABLE, DeepmdWriter, Node, header, pick

OF_DPA3 = ("concat_output_tebd", "add_chg_spin_ebd", "default_chg_spin")
OF_LAYER = (
    "n_dim",
    "e_dim",
    "a_dim",
    "a_rcut",
    "a_rcut_smth",
    "a_sel",
    "axis_neuron",
    "n_multi_edge_message",
    "a_compress_rate",
    "a_compress_e_rate",
    "a_compress_use_split",
    "sel_reduce_factor",
    "update_angle",
    "update_style",
    "update_residual",
    "update_residual_init",
    "smooth_edge_update",
    "sequential_update",
)
OF_REPFLOW = ("nlayers", "fix_stat_std", "edge_init_use_dist", "use_exp_switch")


DEEPMD_DEFAULTS = {
    "a_dim": 64,
    "a_compress_rate": 0,
    "a_compress_e_rate": 1,
    "activation_function": "silu",
    "a_compress_use_split": False,
    "smooth_edge_update": False,
    "edge_init_use_dist": False,
    "use_exp_switch": False,
    "keep_all_neighbours": False,
}
"""DeePMD-kit's defaults, where they differ from ours, which are those of its stock example."""


class Dpa3Reader(DeepmdReader):
    """Reads the descriptor dpa3, whose options lie mostly in its section `repflow`."""

    block = "repflows"
    renames = (
        (r"^descriptor\.repflows\.layers", "descriptor.blocks"),
        (r"^descriptor\.repflows", "descriptor"),
    )

    def descriptor_options(self, declared: Any, descriptor: Section) -> Recipe:
        repflow = descriptor.section("repflow")
        for key in ("e_rcut", "e_rcut_smth", "e_sel", "a_rcut", "a_rcut_smth", "a_sel"):
            if key not in repflow.values:
                raise InputError(f"{repflow.key(key)} is missing.")
        factor = repflow.take("sel_reduce_factor", 10)
        options = DEEPMD_DEFAULTS | {key: repflow.take(f"e_{key}") for key in ("rcut", "rcut_smth", "sel")}
        options |= repflow.take_all(declared.declared())
        if repflow.take("use_dynamic_sel"):
            options["sel_reduce_factor"] = factor
        if repflow.take("skip_stat"):
            options["fix_stat_std"] = 0.3
        # These two choose between ways to compute the same result.
        repflow.take("optim_update")
        descriptor.take("use_loc_mapping")
        repflow.close(harmless=ONLY_FOR_TRAINING)
        return options | super().descriptor_options(declared, descriptor)


class Dpa3Writer(DeepmdWriter):
    """Writes the descriptor dpa3."""

    def descriptor(self) -> tuple[Node, Node]:
        options, descriptor = self.options, self.model.descriptor
        settings, parts = self.common("dpa3")
        settings |= pick(options, OF_DPA3) | PLAIN_TABLE | {"use_loc_mapping": True}
        is_dynamic = options.sel_reduce_factor != 1
        if is_dynamic and not options.smooth_edge_update:
            raise InputError(
                "DeePMD-kit cannot express model.sel_reduce_factor without smooth_edge_update. Use "
                "format=lammps."
            )
        sizes = pick(options, OF_LAYER) | {"optim_update": True, "use_dynamic_sel": is_dynamic}
        sizes |= {"e_rcut": options.rcut, "e_rcut_smth": options.rcut_smth, "e_sel": options.sel}
        repflow = sizes | pick(options, OF_REPFLOW)

        def layer(block: Any) -> Node:
            children = dict(block.named_children())
            gates = {name: list(children.pop(name)) for name in ("n_residual", "e_residual", "a_residual")}
            extra = {
                "e_sel": [options.sel],
                "ntypes": self.num_types,
                "activation_function": options.activation_function,
            }
            maps = {name: self.linear(linear) for name, linear in children.items()}
            return header("RepFlowLayer", 2) | sizes | extra | self.precision | maps | {"@variables": gates}

        unused = self.model.unit.new_zeros(options.a_dim, 1)
        angle = self.linear(descriptor.angle_embd) if options.update_angle else self.layer(unused)
        flow = {
            "edge_embd": self.linear(descriptor.edge_embd),
            "angle_embd": angle,
            "repflow_layers": list(map(layer, descriptor.blocks)),
        }
        parts["repflow_variable"] = flow | self.environment(use_exp_switch=options.use_exp_switch)
        parts |= {"ntypes": self.num_types, "repflow_args": repflow}
        parts["type_embedding"] = self.table(descriptor.type_embedding, self.names)
        if options.add_chg_spin_ebd:
            for name in ("chg_embedding", "spin_embedding"):
                parts[name] = self.table(getattr(descriptor, name), None)
            parts["mix_cs_mlp"] = self.linear(descriptor.mix_cs_mlp)
        return settings | {"repflow": repflow}, settings | parts
