"""DeePMD-kit's `.dp` file: HDF5, whose attribute `json` describes the model and names its arrays."""

import io
import json
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor, nn

from runner.contracts import InputError
from runner.domains.atomistic.model.deepmd import DeepmdModel, Dpa1, SeA
from runner.domains.atomistic.options import Dpa1Options, Dpa3Options

Node = dict[str, Any]

OF_EMBEDDING = ("rcut", "rcut_smth", "neuron", "axis_neuron", "resnet_dt", "set_davg_zero", "type_one_side")
OF_ATTENTION = ("scaling_factor", "normalize", "temperature")
OF_DPA1 = ("tebd_dim", "tebd_input_mode", "smooth_type_embedding", "concat_output_tebd", "attn", "attn_layer")
OF_DPA3 = ("concat_output_tebd", "add_chg_spin_ebd", "default_chg_spin")
OF_LAYER = (
    *("n_dim", "e_dim", "a_dim", "a_rcut", "a_rcut_smth", "a_sel", "axis_neuron", "n_multi_edge_message"),
    *("a_compress_rate", "a_compress_e_rate", "a_compress_use_split", "sel_reduce_factor", "update_angle"),
    *("update_style", "update_residual", "update_residual_init", "smooth_edge_update", "sequential_update"),
)
OF_REPFLOW = ("nlayers", "fix_stat_std", "edge_init_use_dist", "use_exp_switch")
OF_FITTING = ("neuron", "resnet_dt", "numb_fparam", "numb_aparam", "dim_case_embd", "default_fparam")
PLAIN_TABLE = {"use_econf_tebd": False, "use_tebd_bias": False}
LAYER_NORM = {"trainable_ln": True, "ln_eps": 1e-5}


def export(model: Any, model_file: bytes, path: Path, options: object) -> tuple[bytes, str]:
    _refuse_what_it_lacks(model)
    if path.suffix != ".dp":
        raise InputError(f"output={path}: DeePMD-kit knows the format by the name. End it in .dp.")
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:

        def stored(array: Tensor) -> str:
            file[name := f"/variable_{len(file):04d}"] = array.detach().numpy()
            return name

        file.attrs["json"] = json.dumps(_Writer(model).document(), default=stored)
    advice = f"dp convert-backend {shlex.join([str(path), str(path.with_suffix('.pth'))])}"
    if model.options.keep_all_neighbours:
        advice = (
            f"Warning: DeePMD-kit drops neighbours beyond sel={model.options.sel}, which this model keeps. "
            f"For frames denser than its training data, use format=lammps.\n{advice}"
        )
    return buffer.getvalue(), advice


def _refuse_what_it_lacks(model: Any) -> None:
    if not isinstance(model, DeepmdModel):
        raise InputError(f"DeePMD-kit cannot express {type(model.network).__name__}. Use format=lammps.")
    options: Any = model.options
    if options.fitting.type == "denoise":
        raise InputError("DeePMD-kit cannot express the denoise head. Fine-tune the model on labels first.")
    if options.short_range.enabled:
        raise InputError("model.short_range cannot be written for DeePMD-kit. Use format=lammps.")
    if isinstance(options, Dpa1Options) and options.types_empty_slots:
        problem = "with model.set_davg_zero=false and no smooth, stripped type embedding"
        raise InputError(f"DeePMD-kit cannot express DPA-1 {problem}. Use format=lammps.")


def _of(options: Any, keys: Iterable[str]) -> Node:
    return {key: getattr(options, key) for key in keys}


def _kind(name: str, version: int) -> Node:
    return {"@class": name, "@version": version}


class _Writer:
    """Each part has its *settings*, as an input file gives them, and besides them its arrays."""

    def __init__(self, model: Any) -> None:
        self.model, self.options, self.rules = model, model.options, model.rules
        self.precision = {"precision": str(model.unit.dtype).removeprefix("torch.")}
        self.num_types = model.rules.num_node_types
        self.names = [*model.type_map, *(f"{name}_spin" for name in model.type_map)][: self.num_types]
        self.idle = np.flatnonzero(~model.rules.has_output).tolist()

    def document(self) -> Node:
        model, rules = self.model, self.rules
        describe = (
            self._se_a if isinstance(model, SeA) else self._dpa1 if isinstance(model, Dpa1) else self._dpa3
        )
        (descriptor_settings, descriptor), (fitting_settings, fitting) = describe(), self._fitting()
        shared = {"atom_exclude_types": self.idle, "pair_exclude_types": np.argwhere(rules.emptied).tolist()}
        bias = model.fitting.offsets(model.folded_bias())
        variables = {
            "out_bias": self._by_node(bias, 0)[None],
            "out_std": self._by_node(model.fitting.spread, 1)[None],
        }
        whole = (
            _kind("Model", 2) | shared | {"type": "standard", "type_map": self.names, "@variables": variables}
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

    def _layer(self, weight: Tensor, bias: Any = None, dt: Any = None, activation: str | None = None) -> Node:
        """A layer with an activation has the skip that its widths allow."""
        settings = {
            "bias": bias is not None,
            "use_timestep": dt is not None,
            "resnet": activation is not None,
        }
        settings |= {"activation_function": activation or "none", "trainable": True, **self.precision}  # type: ignore[dict-item]
        return _kind("Layer", 2) | settings | {"@variables": {"w": weight.T, "b": bias, "idt": dt}}

    def _linear(self, linear: Any) -> Node:
        return self._layer(linear.weight, linear.bias)

    def _network(self, layers: Any, options: Any) -> Node:
        activation = options.activation_function
        listed = [
            self._layer(x.weight, x.bias, x.dt, activation) if hasattr(x, "dt") else self._linear(x)
            for x in layers
        ]
        settings = _of(options, ("neuron", "resnet_dt", "activation_function")) | self.precision
        return settings | {"in_dim": layers[0].in_features, "layers": listed}

    def _collection(self, kind: str, ndim: int, networks: list[Node]) -> Node:
        settings = {"ndim": ndim, "ntypes": self.num_types, "network_type": f"{kind}_network"}
        return _kind("NetworkCollection", 1) | settings | {"networks": networks}

    def _embeddings(self, nets: Iterable[Any], ndim: int = 0) -> Node:
        networks = [
            _kind("EmbeddingNetwork", 2) | self._network(net, self.options) | {"bias": True} for net in nets
        ]
        return self._collection("embedding", ndim, networks)

    def _table(self, embedding: Any, names: list[str] | None) -> Node:
        """DeePMD-kit's is a layer on one-hot rows, whose skip must be taken off."""
        rows, width = embedding.weight.shape
        skip = torch.eye(rows).repeat(1, width // rows) if width in (rows, 2 * rows) else 0
        settings = {"neuron": [width], "resnet_dt": False, "activation_function": "Linear", **self.precision}
        layer = self._layer((embedding.weight - skip).T, activation="Linear")
        network = _kind("EmbeddingNetwork", 2) | settings | {"in_dim": rows, "bias": False, "layers": [layer]}
        own = {"ntypes": rows, "trainable": True, "padding": True, "type_map": names, "embedding": network}
        return _kind("TypeEmbedNet", 2) | settings | PLAIN_TABLE | own

    def _environment(self, **switch: bool) -> Node:
        environment, slots = self.model.descriptor.environment, int(self.rules.slots.sum())
        mean = nn.functional.pad(environment.mean[:, None], (0, 3))
        rows = {"davg": mean, "dstd": environment.std[:, [0, 1, 1, 1]]}
        return {
            "env_mat": _of(self.options, ("rcut", "rcut_smth"))
            | {"protection": self.rules.protection}
            | switch,
            "@variables": {name: values[:, None].repeat(1, slots, 1) for name, values in rows.items()},
        }

    def _common(self, kind: str) -> tuple[Node, Node]:
        silenced = np.argwhere(self.rules.silenced).tolist()
        settings = {
            "type": kind,
            "exclude_types": silenced,
            "env_protection": self.rules.protection,
            "trainable": True,
        }
        settings |= {"activation_function": self.options.activation_function, **self.precision}
        return settings, _kind("Descriptor", 2) | {"type_map": self.names}

    def _se_a(self) -> tuple[Node, Node]:
        (settings, parts), nets = self._common("se_e2_a"), self.model.descriptor.nets
        settings |= _of(self.options, OF_EMBEDDING) | {"sel": self.rules.slots.tolist()}
        # A companion is never a centre, so any net may stand in its place.
        centres = [0] if self.options.type_one_side else np.arange(self.num_types) % len(nets)
        ordered = [nets[centre][neighbour] for neighbour in range(self.num_types) for centre in centres]
        parts |= {"embeddings": self._embeddings(ordered, 2 - self.options.type_one_side), "spin": None}
        return settings | {
            "sel": settings["sel"][: len(self.model.type_map)]
        }, settings | parts | self._environment()

    def _dpa1(self) -> tuple[Node, Node]:
        (settings, parts), options, own = self._common("dpa1"), self.options, self.model.descriptor
        settings |= (
            _of(options, (*OF_EMBEDDING, *OF_ATTENTION, *OF_DPA1, "attn_dotr")) | PLAIN_TABLE | LAYER_NORM
        )
        settings |= {"sel": self.rules.slots.tolist(), "attn_mask": False}
        sizes = {"nnei": own.num_slots, "embed_dim": options.neuron[-1], "hidden_dim": options.attn}
        sizes |= {"dotr": options.attn_dotr, "do_mask": False, **_of(options, OF_ATTENTION), **self.precision}

        def attention(block: Any) -> Node:
            maps = {"in_proj": self._linear(block.qkv), "out_proj": self._linear(block.out)}
            inner = sizes | maps | {"num_heads": 1, "bias": True, "smooth": options.smooth_type_embedding}
            norm = _kind("LayerNorm", 1) | {"eps": block.norm.eps, "trainable": True, **self.precision}
            norm |= {"@variables": {"w": block.norm.weight, "b": block.norm.bias}}
            return sizes | LAYER_NORM | {"attention_layer": inner, "attn_layer_norm": norm}

        blocks = {"layer_num": options.attn_layer, "attention_layers": list(map(attention, own.blocks))}
        parts |= {"attention_layers": _kind("NeighborGatedAttention", 1) | sizes | LAYER_NORM | blocks}
        parts |= {"ntypes": self.num_types, "spin": None, "embeddings": self._embeddings([own.net])}
        parts |= {"embeddings_strip": self._embeddings([own.strip])} if own.strip else {}
        parts |= {"type_embedding": self._table(own.type_embedding, self.names)}
        return settings | {"sel": own.num_slots}, settings | parts | self._environment()

    def _dpa3(self) -> tuple[Node, Node]:
        (settings, parts), own = self._common("dpa3"), self.model.descriptor
        options: Dpa3Options = self.options
        settings |= _of(options, OF_DPA3) | PLAIN_TABLE | {"use_loc_mapping": True}
        is_dynamic = options.sel_reduce_factor != 1
        if is_dynamic and not options.smooth_edge_update:
            raise InputError("DeePMD-kit cannot express model.sel_reduce_factor without smooth_edge_update.")
        sizes = _of(options, OF_LAYER) | {"optim_update": True, "use_dynamic_sel": is_dynamic}
        sizes |= {"e_rcut": options.rcut, "e_rcut_smth": options.rcut_smth, "e_sel": options.sel}
        repflow = sizes | _of(options, OF_REPFLOW)

        def layer(block: Any) -> Node:
            children = dict(block.named_children())
            gates = {name: list(children.pop(name)) for name in ("n_residual", "e_residual", "a_residual")}
            own = {
                "e_sel": [options.sel],
                "ntypes": self.num_types,
                "activation_function": options.activation_function,
            }
            maps = {name: self._linear(linear) for name, linear in children.items()}
            return _kind("RepFlowLayer", 2) | sizes | own | self.precision | maps | {"@variables": gates}

        unused = self.model.unit.new_zeros(options.a_dim, 1)
        angle = self._linear(own.angle_embd) if options.update_angle else self._layer(unused)
        flow = {
            "edge_embd": self._linear(own.edge_embd),
            "angle_embd": angle,
            "repflow_layers": list(map(layer, own.blocks)),
        }
        parts |= {"repflow_variable": flow | self._environment(use_exp_switch=options.use_exp_switch)}
        parts |= {"ntypes": self.num_types, "repflow_args": repflow}
        parts |= {"type_embedding": self._table(own.type_embedding, self.names)}
        if options.add_chg_spin_ebd:
            parts |= {
                name: self._table(getattr(own, name), None) for name in ("chg_embedding", "spin_embedding")
            }
            parts |= {"mix_cs_mlp": self._linear(own.mix_cs_mlp)}
        return settings | {"repflow": repflow}, settings | parts

    def _fitting(self) -> tuple[Node, Node]:
        head, options, unit = self.model.fitting, self.options.fitting, self.model.unit
        kind, width = options.type, head.net_width()
        settings = _of(options, (*OF_FITTING, "activation_function")) | self.precision | {"type": kind}
        # A type without an output has no net here, and any may stand in its place.
        nets = dict(head.nets.items())
        ordered = [
            nets.get(str(t), next(iter(nets.values())))
            for t in range(self.num_types if head.net_types else 1)
        ]
        last = {"out_dim": width, "bias_out": True}
        networks = [_kind("FittingNetwork", 1) | self._network(net, options) | last for net in ordered]
        variables = {"bias_atom_e": unit.new_zeros(self.num_types, width)}
        variables |= {"case_embd": head.case_code if options.dim_case_embd else None}
        for name in ("fparam", "aparam"):
            own = head.inputs[name] if name in head.inputs else None  # noqa: SIM401  A ModuleDict has no get.
            variables |= {f"{name}_avg": own and own.mean, f"{name}_inv_std": own and 1 / own.std}
        parts = _kind("Fitting", {"polar": 5, "property": 6}.get(kind, 4)) | {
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
            settings |= _of(options, ("fit_diag", "shift_diag"))
            variables |= {"scale": head.scale[:, None], "constant_matrix": unit.new_zeros(self.num_types)}
            if options.shift_diag and head.bias.any() and (head.scale != 1).any():
                raise InputError(
                    "DeePMD-kit would scale the polarisability's shift too. Train with fitting.scale=1."
                )
        elif kind == "property":
            parts |= _of(options, ("task_dim", "intensive", "distinguish_types"))
        of_script = {
            "dos": ("numb_dos",),
            "property": ("property_name", "task_dim", "intensive", "distinguish_types"),
        }
        return settings | _of(options, of_script.get(kind, ())), settings | parts
