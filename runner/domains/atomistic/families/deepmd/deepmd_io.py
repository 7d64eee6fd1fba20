"""Reads and writes what DeePMD-kit's models have in common: in its inputs, checkpoints and `.dp` files."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from runner.contracts import InputError, Recipe
from runner.domains.atomistic.config.deepmd_input import Section
from runner.domains.atomistic.config.models import OPTIONS_OF_HEAD, FittingOptions, parse_section
from runner.domains.atomistic.graph import Tensors

OF_MODEL = ("type_map", "atom_exclude_types", "pair_exclude_types", "data_stat_protect")
ONLY_FOR_TRAINING = {
    "seed",
    "precision",
    "trainable",
    "trainable_ln",
    "rcond",
    "info",
    "model_branch_alias",
    "data_stat_nbatch",
    "data_bias_nsample",
    "srtab_add_bias",
    "finetune_head",
    "use_tebd_bias",
    "compress",
    "sw_rmin",
    "sw_rmax",
    "smin_alpha",
}
"""The options that may be dropped. Any other without a counterpart would change the model."""
NOT_OF_DESCRIPTOR = {
    *OF_MODEL,
    "preset_out_bias",
    "vacuum_energies",
    "keep_all_neighbours",
    "tabulate",
    "tabulate_from",
    "fitting",
    "spin",
    "short_range",
    "training_range",
}
"""Our options that are not looked for in DeePMD-kit's section `descriptor`."""
REDUNDANT = re.compile(r"\._networks\.|\.compress_(info|data)\.|type_embd_data|default_(fparam|chg_spin)")
"""Matches the tensors of a checkpoint that only repeat others, or an option."""
TABLE = ".embedding.embedding_net.layers.0"


RENAMES = [
    (r"^fitting_net\.(.param)_avg", r"fitting.inputs.\1.mean"),
    (r"^fitting_net\.case_embd", "fitting.case_code"),
    (r"\.matrix$", ".weight"),
    (r"\.idt$", ".dt"),
]


class DeepmdReader:
    """Converts a model's options and tensors. A subclass adds what is special to its descriptor."""

    block: str
    """The name of the module, within DeePMD-kit's descriptor, that holds the environment statistics."""
    renames: Sequence[tuple[str, str]] = ()
    """Regular expressions and their replacements, which turn its names of tensors into ours."""
    presets: ClassVar[dict[str, Recipe]] = {}
    """For each choice of `model` in `conf/` that differs from the defaults, the options that it sets."""

    def options(self, declared: Any, model: Section, descriptor: Section) -> tuple[Recipe, Recipe]:
        """Returns the model's options, checked against `declared`, and those that belong to `training`."""
        fitting, spin = model.section("fitting_net"), model.section("spin")
        options = model.take_all(OF_MODEL) | self.descriptor_options(declared, descriptor)
        options["fitting"] = _convert_head(fitting)
        if spin.values:
            options["spin"] = spin.take_all(["use_spin", "virtual_scale"])
        options["short_range"] = {"zbl": False}
        if table := model.take("use_srtab"):
            options["short_range"] |= {"table": table} | model.take_all(["sw_rmin", "sw_rmax", "smin_alpha"])
        parse_section(declared, options, "model")
        options |= per_type_options(model, fitting, options)
        training = precision_and_freezing(descriptor, fitting, ("descriptor", "fitting"))
        for section in (descriptor, fitting, spin, model):
            section.close(harmless=ONLY_FOR_TRAINING)
        parse_section(declared, options, "model")
        return options, training

    def descriptor_options(self, declared: Any, descriptor: Section) -> Recipe:
        """Takes the options out of the section `descriptor`."""
        return descriptor.take_all(key for key in declared.declared() if key not in NOT_OF_DESCRIPTOR)

    def weights(self, tensors: Tensors, rules: Any) -> Tensors:
        """Returns a checkpoint's tensors under our names. Unknown ones are kept, to be reported as unused."""
        weights = {
            # DeePMD-kit repeats these for every slot, and the last for three columns.
            "descriptor.environment.mean": tensors.pop(f"descriptor.{self.block}.mean")[:, 0, 0],
            "descriptor.environment.std": tensors.pop(f"descriptor.{self.block}.stddev")[:, 0, :2],
            "fitting.bias": tensors.pop("out_bias")[0] + tensors.pop("fitting_net.bias_atom_e"),
            "fitting.spread": tensors.pop("out_std")[0],
        }
        for name in [name for name in tensors if name.endswith(f"{TABLE}.matrix")]:
            table, bias = tensors.pop(name), tensors.pop(name.replace(".matrix", ".bias"), 0)
            weights[name.replace(f"{TABLE}.matrix", ".weight")] = table + bias + one_hot_skip(table)
        for name, tensor in tensors.items():
            if match := re.fullmatch(r"fitting_net\.(.param)_inv_std", name):
                weights[f"fitting.inputs.{match[1]}.std"] = 1 / tensor
            elif not REDUNDANT.search(name) and (ours := self.our_name(name, rules)):
                weights[ours] = tensor.T if name.endswith(".matrix") and tensor.ndim == 2 else tensor
        return weights

    def our_name(self, name: str, rules: Any) -> str | None:
        """Returns our name of a tensor, or None for the fitting net of a type without an output."""
        if match := re.fullmatch(r"fitting_net\.filter_layers\.networks\.(\d+)\.layers(.*)", name):
            if rules.blocks_by_type and not rules.has_output[int(match[1])]:
                return None
            name = f"fitting.nets.{match[1] if rules.blocks_by_type else 'all'}{match[2]}"
        for pattern, replacement in (*self.renames, *RENAMES):
            name = re.sub(pattern, replacement, name)
        return name


def one_hot_skip(table: Tensor) -> Tensor | int:
    """Returns what DeePMD-kit adds to a type embedding: it is a layer on one-hot rows, with a skip."""
    rows, width = table.shape
    return torch.eye(rows).repeat(1, width // rows) if width in (rows, 2 * rows) else 0


def _convert_head(fitting: Section) -> Recipe:
    """Returns the section `model.fitting`."""
    head = fitting.choose(
        "type", "ener", {each: each for each in ("ener", "dipole", "polar", "dos", "property")}
    )
    foreign = {name for other, names in OPTIONS_OF_HEAD.items() if other != head for name in names}
    # DeePMD reads fparam and aparam only if asked to, where the default here follows the data.
    defaults = {"type": head, "numb_fparam": 0, "numb_aparam": 0}
    return defaults | fitting.take_all(name for name in FittingOptions.declared() if name not in foreign)


def per_type_options(model: Section, fitting: Section, options: Recipe) -> Recipe:
    """Converts the options that DeePMD-kit gives as lists along the type map."""
    selected = fitting.take("sel_type")
    in_vacuum = fitting.take("atom_ener")
    preset = next(filter(None, [*model.section("preset_out_bias").values.values(), in_vacuum]), None)
    if isinstance(in_vacuum, list) and any(value is not None for value in in_vacuum):
        difference = (
            "it becomes model.preset_out_bias, which pins the bias as DeePMD's TensorFlow backend does. "
            "For an isolated atom to have exactly this energy, use model.vacuum_energies."
        )
        fitting.note("atom_ener", difference if preset is in_vacuum else "dropped for model.preset_out_bias.")
    if selected is None and preset is None:
        return {}
    type_map = options.get("type_map")
    found: Recipe = {}
    if type_map is None or not isinstance(selected or [], list) or not isinstance(preset or [], list):
        raise InputError("sel_type, atom_ener and preset_out_bias must be lists, and need model.type_map.")
    if selected is not None:
        excluded = options.get("atom_exclude_types", [])
        found["atom_exclude_types"] = [t for t in range(len(type_map)) if t not in selected or t in excluded]
    if preset is not None:
        if len(preset) > len(type_map):
            raise InputError("atom_ener or preset_out_bias has more entries than model.type_map.")
        found["preset_out_bias"] = {n: v for n, v in zip(type_map, preset, strict=False) if v is not None}
    return found


def precision_and_freezing(descriptor: Section, fitting: Section, paths: Sequence[str]) -> Recipe:
    """Returns `training.precision` and `training.freeze`, which DeePMD-kit sets for the two `paths`."""
    names = {"default": "fp64", "float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
    precisions = {section.choose("precision", "default", names) for section in (descriptor, fitting)}
    training: Recipe = {"precision": next(name for name in names.values() if name in precisions)}
    if len(precisions) > 1:
        fitting.note("precision", f"the whole model has one precision, here {training['precision']}.")
    for section, path in zip((descriptor, fitting), paths, strict=True):
        if section.values.get("trainable") is False:
            section.take("trainable")
            training.setdefault("freeze", []).append(f"{path}.*")
    return training


Node = dict[str, Any]

OF_EMBEDDING = ("rcut", "rcut_smth", "neuron", "axis_neuron", "resnet_dt", "set_davg_zero", "type_one_side")
OF_FITTING = ("neuron", "resnet_dt", "numb_fparam", "numb_aparam", "dim_case_embd", "default_fparam")
BELOW_ANY_BOND = 0.5  # Å
PLAIN_TABLE = {"use_econf_tebd": False, "use_tebd_bias": False}


def pick(options: Any, keys: Iterable[str]) -> Node:
    """Returns some options, by their keys."""
    return {key: getattr(options, key) for key in keys}


def _without_nulls(settings: Node) -> Node:
    """Drops the options that are null: an input file may leave them out, but must not say so."""
    return {key: value for key, value in settings.items() if value is not None}


def header(name: str, version: int) -> Node:
    """Returns the keys by which DeePMD-kit knows the class of a serialised part."""
    return {"@class": name, "@version": version}


class DeepmdWriter:
    """Serialises a model as DeePMD-kit does. A subclass writes its descriptor.

    Each part has its *settings*, as an input file gives them, and besides them its arrays.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.options, self.rules = model, model.options, model.rules
        self.precision = {"precision": str(model.unit.dtype).removeprefix("torch.")}
        self.num_types = model.rules.num_node_types
        self.names = [*model.type_map, *(f"{name}_spin" for name in model.type_map)][: self.num_types]
        self.without_output = np.flatnonzero(~model.rules.has_output).tolist()

    def descriptor(self) -> tuple[Node, Node]:
        """Returns the descriptor's section of an input file, and its serialised form."""
        raise NotImplementedError

    def document(self) -> Node:
        """Returns the whole description, with tensors in place of the arrays."""
        model, rules = self.model, self.rules
        descriptor_settings, descriptor = self.descriptor()
        fitting_settings, fitting = self._fitting()
        shared = {
            "atom_exclude_types": self.without_output,
            "pair_exclude_types": np.argwhere(rules.emptied).tolist(),
        }
        bias = model.fitting.offsets(model.folded_bias())
        variables = {
            "out_bias": self._by_node(bias, 0)[None],
            "out_std": self._by_node(model.fitting.spread, 1)[None],
        }
        whole = (
            header("Model", 2)
            | shared
            | {"type": "standard", "type_map": self.names, "@variables": variables}
        )
        whole |= {"rcond": None, "preset_out_bias": None, "descriptor": descriptor, "fitting": fitting}
        script = shared | {
            "type_map": model.type_map,
            "descriptor": _without_nulls(descriptor_settings),
            "fitting_net": _without_nulls(fitting_settings),
        }

        if rules.spin_scale is not None:
            spin = {"use_spin": (rules.spin_scale > 0).tolist(), "virtual_scale": rules.spin_scale.tolist()}
            whole = {"type": "spin_ener", "backbone_model": whole, "spin": spin}
            script |= {"spin": spin}
        # A spin's companion lies closer than any atom, so no table for the atoms' distances would cover it.
        ranges = {"min_nbor_dist": self._shortest_distance()} if rules.spin_scale is None else {}
        return {"software": "runner", "model": whole, "model_def_script": script, "@variables": ranges}

    def _shortest_distance(self) -> Tensor:
        """Returns the distance in Å from which `dp compress` tabulates finely: the data's shortest."""
        known = self.model.training_range
        return known.shortest.min() if known and known.is_complete else torch.tensor(BELOW_ANY_BOND)

    def _by_node(self, rows: Tensor, value: float) -> Tensor:
        """Extends rows by type with one for each companion's type."""
        return nn.functional.pad(rows, (0, 0, 0, self.num_types - len(rows)), value=value)

    def layer(self, weight: Tensor, bias: Any = None, dt: Any = None, activation: str | None = None) -> Node:
        """Serialises a layer. With an activation, it has the skip that its widths allow."""
        settings = {
            "bias": bias is not None,
            "use_timestep": dt is not None,
            "resnet": activation is not None,
            "activation_function": activation or "none",
            "trainable": True,
            **self.precision,
        }
        return header("Layer", 2) | settings | {"@variables": {"w": weight.T, "b": bias, "idt": dt}}

    def linear(self, linear: Any) -> Node:
        """Serialises an `nn.Linear`."""
        return self.layer(linear.weight, linear.bias)

    def _network(self, layers: Any, options: Any) -> Node:
        activation = options.activation_function
        listed = [
            self.layer(x.weight, x.bias, x.dt, activation) if hasattr(x, "dt") else self.linear(x)
            for x in layers
        ]
        settings = pick(options, ("neuron", "resnet_dt", "activation_function")) | self.precision
        return settings | {"in_dim": layers[0].in_features, "layers": listed}

    def _collection(self, kind: str, ndim: int, networks: list[Node]) -> Node:
        settings = {"ndim": ndim, "ntypes": self.num_types, "network_type": f"{kind}_network"}
        return header("NetworkCollection", 1) | settings | {"networks": networks}

    def embeddings(self, nets: Iterable[Any], ndim: int = 0) -> Node:
        """Serialises embedding nets, which are indexed by `ndim` types."""
        networks = [
            header("EmbeddingNetwork", 2) | self._network(net, self.options) | {"bias": True} for net in nets
        ]
        return self._collection("embedding", ndim, networks)

    def table(self, embedding: Any, names: list[str] | None) -> Node:
        """Serialises an `nn.Embedding` as a layer on one-hot rows, whose skip must be taken off."""
        rows, width = embedding.weight.shape
        settings = {"neuron": [width], "resnet_dt": False, "activation_function": "Linear", **self.precision}
        layer = self.layer((embedding.weight - one_hot_skip(embedding.weight)).T, activation="Linear")
        network = (
            header("EmbeddingNetwork", 2) | settings | {"in_dim": rows, "bias": False, "layers": [layer]}
        )
        sizes = {"ntypes": rows, "trainable": True, "padding": True, "type_map": names, "embedding": network}
        return header("TypeEmbedNet", 2) | settings | PLAIN_TABLE | sizes

    def environment(self, **switch: bool) -> Node:
        """Serialises the environment matrix, whose statistics are repeated for every slot."""
        environment, slots = self.model.descriptor.environment, int(self.rules.slots.sum())
        mean = nn.functional.pad(environment.mean[:, None], (0, 3))
        rows = {"davg": mean, "dstd": environment.std[:, [0, 1, 1, 1]]}
        return {
            "env_mat": pick(self.options, ("rcut", "rcut_smth"))
            | {"protection": self.rules.protection}
            | switch,
            "@variables": {name: values[:, None].repeat(1, slots, 1) for name, values in rows.items()},
        }

    def common(self, kind: str) -> tuple[Node, Node]:
        """Returns the settings and the other parts that every descriptor has. `kind` is its type."""
        silenced = np.argwhere(self.rules.silenced).tolist()
        settings = {
            "type": kind,
            "exclude_types": silenced,
            "env_protection": self.rules.protection,
            "trainable": True,
            "activation_function": self.options.activation_function,
            **self.precision,
        }
        return settings, header("Descriptor", 2) | {"type_map": self.names}

    def _fitting(self) -> tuple[Node, Node]:
        """Returns the head's section of an input file, and its serialised form."""
        head, options, unit = self.model.fitting, self.options.fitting, self.model.unit
        kind, width = options.type, head.net_width()
        settings = pick(options, (*OF_FITTING, "activation_function")) | self.precision | {"type": kind}
        # A type without an output has no net here, and any may stand in its place.
        nets = dict(head.nets.items())
        ordered = [
            nets.get(str(t), next(iter(nets.values())))
            for t in range(self.num_types if head.net_types else 1)
        ]
        last = {"out_dim": width, "bias_out": True}
        networks = [header("FittingNetwork", 1) | self._network(net, options) | last for net in ordered]
        variables = {
            "bias_atom_e": unit.new_zeros(self.num_types, width),
            "case_embd": head.case_code if options.dim_case_embd else None,
        }
        for name in ("fparam", "aparam"):
            scaler = head.inputs[name] if name in head.inputs else None  # noqa: SIM401  A ModuleDict has no get.
            variables |= {f"{name}_avg": scaler and scaler.mean, f"{name}_inv_std": scaler and 1 / scaler.std}
        parts = header("Fitting", {"polar": 5, "property": 6}.get(kind, 4)) | {
            "var_name": {"ener": "energy", "property": options.property_name}.get(kind, kind),
            "ntypes": self.num_types,
            "type_map": self.names,
            "dim_descrpt": self.model.descriptor.width,
            "mixed_types": not head.net_types,
            "nets": self._collection("fitting", int(bool(head.net_types)), networks),
            "exclude_types": self.without_output,
            "trainable": [True] * (len(options.neuron) + 1),
            "@variables": variables,
            "rcond": None,
            "layer_name": None,
            "spin": None,
            "tot_ener_zero": False,
            "use_aparam_as_mask": False,
        }
        if head.is_scalar:
            parts |= {"dim_out": width, "atom_ener": None}
        else:
            parts["embedding_width"] = head.embedding_width
        if kind == "dipole":
            parts |= {"r_differentiable": True, "c_differentiable": True}
        elif kind == "polar":
            settings |= pick(options, ("fit_diag", "shift_diag"))
            variables |= {"scale": head.scale[:, None], "constant_matrix": unit.new_zeros(self.num_types)}
            if options.shift_diag and head.bias.any() and (head.scale != 1).any():
                raise InputError(
                    "DeePMD-kit would scale the polarisability's shift too. Train with fitting.scale=1."
                )
        elif kind == "property":
            parts |= pick(options, ("task_dim", "intensive", "distinguish_types"))
        # These options of a head are named only in an input file.
        of_input = OPTIONS_OF_HEAD.get(kind, ())
        return settings | pick(options, of_input if kind != "polar" else ()), settings | parts
