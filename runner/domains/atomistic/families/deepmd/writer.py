"""Writes what DeePMD-kit's models have in common into the description that a `.dp` file holds."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.contracts import InputError
from runner.domains.atomistic.config.models import OPTIONS_OF_HEAD
from runner.domains.atomistic.families.deepmd.reader import one_hot_skip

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
        head, options = self.model.fitting, self.options.fitting
        kind = options.type
        settings = pick(options, (*OF_FITTING, "activation_function")) | self.precision | {"type": kind}
        parts = header("Fitting", {"polar": 5, "property": 6}.get(kind, 4)) | {
            "var_name": {"ener": "energy", "property": options.property_name}.get(kind, kind),
            "ntypes": self.num_types,
            "type_map": self.names,
            "dim_descrpt": self.model.descriptor.width,
            "mixed_types": not head.net_types,
            "nets": self._fitting_nets(),
            "exclude_types": self.without_output,
            "trainable": [True] * (len(options.neuron) + 1),
            "@variables": self._fitting_arrays(),
            "rcond": None,
            "layer_name": None,
            "spin": None,
            "tot_ener_zero": False,
            "use_aparam_as_mask": False,
        }
        if head.is_scalar:
            parts |= {"dim_out": head.net_width(), "atom_ener": None}
        else:
            parts["embedding_width"] = head.embedding_width
        if kind == "dipole":
            parts |= {"r_differentiable": True, "c_differentiable": True}
        elif kind == "polar":
            settings |= pick(options, ("fit_diag", "shift_diag"))
        elif kind == "property":
            parts |= pick(options, ("task_dim", "intensive", "distinguish_types"))
        # These options of a head are named only in an input file.
        of_input = OPTIONS_OF_HEAD.get(kind, ())
        return settings | pick(options, of_input if kind != "polar" else ()), settings | parts

    def _fitting_nets(self) -> Node:
        """Serialises the fitting nets: one for all types, or one for each."""
        head, options = self.model.fitting, self.options.fitting
        # A type without an output has no net here, and any may stand in its place.
        nets = dict(head.nets.items())
        count = self.num_types if head.net_types else 1
        ordered = [nets.get(str(index), next(iter(nets.values()))) for index in range(count)]
        last = {"out_dim": head.net_width(), "bias_out": True}
        networks = [header("FittingNetwork", 1) | self._network(net, options) | last for net in ordered]
        return self._collection("fitting", int(bool(head.net_types)), networks)

    def _fitting_arrays(self) -> Node:
        """Returns the head's arrays that belong to no net. The output bias goes with the whole model."""
        head, options, unit = self.model.fitting, self.options.fitting, self.model.unit
        arrays = {
            "bias_atom_e": unit.new_zeros(self.num_types, head.net_width()),
            "case_embd": head.case_code if options.dim_case_embd else None,
        }
        for name in ("fparam", "aparam"):
            scaler = dict(head.inputs.items()).get(name)
            arrays |= {f"{name}_avg": scaler and scaler.mean, f"{name}_inv_std": scaler and 1 / scaler.std}
        if options.type == "polar":
            if options.shift_diag and head.bias.any() and (head.scale != 1).any():
                raise InputError(
                    "DeePMD-kit multiplies the polarisability's isotropic shift by model.fitting.scale, and "
                    "this model does not. To export it, train with model.fitting.scale=1."
                )
            arrays |= {"scale": head.scale[:, None], "constant_matrix": unit.new_zeros(self.num_types)}
        return arrays
