"""DeePMD-kit's `.dp` file: HDF5, whose attribute `json` describes the model and names its arrays."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn

from runner.contracts import InputError
from runner.domains.atomistic.families.deepmd.reader import one_hot_skip

Node = dict[str, Any]

OF_EMBEDDING = ("rcut", "rcut_smth", "neuron", "axis_neuron", "resnet_dt", "set_davg_zero", "type_one_side")
OF_FITTING = ("neuron", "resnet_dt", "numb_fparam", "numb_aparam", "dim_case_embd", "default_fparam")
PLAIN_TABLE = {"use_econf_tebd": False, "use_tebd_bias": False}


def pick(options: Any, keys: Iterable[str]) -> Node:
    return {key: getattr(options, key) for key in keys}


def header(name: str, version: int) -> Node:
    return {"@class": name, "@version": version}


class DeepmdWriter:
    """Each part has its *settings*, as an input file gives them, and besides them its arrays."""

    def __init__(self, model: Any) -> None:
        self.model, self.options, self.rules = model, model.options, model.rules
        self.precision = {"precision": str(model.unit.dtype).removeprefix("torch.")}
        self.num_types = model.rules.num_node_types
        self.names = [*model.type_map, *(f"{name}_spin" for name in model.type_map)][: self.num_types]
        self.idle = np.flatnonzero(~model.rules.has_output).tolist()

    def descriptor(self) -> tuple[Node, Node]:
        """Returns the descriptor's section of an input file, and its serialised form."""
        raise NotImplementedError

    def document(self) -> Node:
        model, rules = self.model, self.rules
        descriptor_settings, descriptor = self.descriptor()
        fitting_settings, fitting = self._fitting()
        shared = {"atom_exclude_types": self.idle, "pair_exclude_types": np.argwhere(rules.emptied).tolist()}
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
            "descriptor": descriptor_settings,
            "fitting_net": fitting_settings,
        }
        # An input file may leave these out, but not null.
        for part in (descriptor_settings, fitting_settings):
            for key in [key for key, value in part.items() if value is None]:
                del part[key]
        if rules.spin_scale is not None:
            spin = {"use_spin": (rules.spin_scale > 0).tolist(), "virtual_scale": rules.spin_scale.tolist()}
            whole = {"type": "spin_ener", "backbone_model": whole, "spin": spin}
            script |= {"spin": spin}
        return {"software": "runner", "model": whole, "model_def_script": script, "@variables": {}}

    def _by_node(self, rows: Tensor, filler: float) -> Tensor:
        return nn.functional.pad(rows, (0, 0, 0, self.num_types - len(rows)), value=filler)

    def layer(self, weight: Tensor, bias: Any = None, dt: Any = None, activation: str | None = None) -> Node:
        """A layer with an activation has the skip that its widths allow."""
        settings = {
            "bias": bias is not None,
            "use_timestep": dt is not None,
            "resnet": activation is not None,
        }
        settings |= {"activation_function": activation or "none", "trainable": True, **self.precision}  # type: ignore[dict-item]
        return header("Layer", 2) | settings | {"@variables": {"w": weight.T, "b": bias, "idt": dt}}

    def linear(self, linear: Any) -> Node:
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
        networks = [
            header("EmbeddingNetwork", 2) | self._network(net, self.options) | {"bias": True} for net in nets
        ]
        return self._collection("embedding", ndim, networks)

    def table(self, embedding: Any, names: list[str] | None) -> Node:
        """DeePMD-kit's is a layer on one-hot rows, whose skip must be taken off."""
        rows, width = embedding.weight.shape
        settings = {"neuron": [width], "resnet_dt": False, "activation_function": "Linear", **self.precision}
        layer = self.layer((embedding.weight - one_hot_skip(embedding.weight)).T, activation="Linear")
        network = (
            header("EmbeddingNetwork", 2) | settings | {"in_dim": rows, "bias": False, "layers": [layer]}
        )
        own = {"ntypes": rows, "trainable": True, "padding": True, "type_map": names, "embedding": network}
        return header("TypeEmbedNet", 2) | settings | PLAIN_TABLE | own

    def environment(self, **switch: bool) -> Node:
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
        silenced = np.argwhere(self.rules.silenced).tolist()
        settings = {
            "type": kind,
            "exclude_types": silenced,
            "env_protection": self.rules.protection,
            "trainable": True,
        }
        settings |= {"activation_function": self.options.activation_function, **self.precision}
        return settings, header("Descriptor", 2) | {"type_map": self.names}

    def _fitting(self) -> tuple[Node, Node]:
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
        variables = {"bias_atom_e": unit.new_zeros(self.num_types, width)}
        variables |= {"case_embd": head.case_code if options.dim_case_embd else None}
        for name in ("fparam", "aparam"):
            own = head.inputs[name] if name in head.inputs else None  # noqa: SIM401  A ModuleDict has no get.
            variables |= {f"{name}_avg": own and own.mean, f"{name}_inv_std": own and 1 / own.std}
        parts = header("Fitting", {"polar": 5, "property": 6}.get(kind, 4)) | {
            "var_name": {"ener": "energy", "property": options.property_name}.get(kind, kind),
            "ntypes": self.num_types,
            "type_map": self.names,
            "dim_descrpt": self.model.descriptor.width,
            "mixed_types": not head.net_types,
            "nets": self._collection("fitting", int(bool(head.net_types)), networks),
            "exclude_types": self.idle,
            "trainable": [True] * (len(options.neuron) + 1),
            "@variables": variables,
            **dict.fromkeys(("rcond", "layer_name", "spin")),
            **dict.fromkeys(("tot_ener_zero", "use_aparam_as_mask"), False),
        }
        parts |= (
            {"dim_out": width, "atom_ener": None}
            if head.is_scalar
            else {"embedding_width": head.embedding_width}
        )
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
        of_script = {
            "dos": ("numb_dos",),
            "property": ("property_name", "task_dim", "intensive", "distinguish_types"),
        }
        return settings | pick(options, of_script.get(kind, ())), settings | parts
