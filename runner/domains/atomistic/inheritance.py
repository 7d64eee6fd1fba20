"""The options and weights of a model that starts from another one, its *origin*. Types go by name."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.config.binding import differences
from runner.contracts import InputError, OptionError
from runner.domains.atomistic.model.deepmd import DeepmdModel
from runner.domains.atomistic.model.heads import output_fields
from runner.domains.atomistic.options import Dpa3Options
from runner.domains.atomistic.options.models import DESCRIPTOR, DeepmdOptions
from runner.domains.atomistic.sizing import revise
from runner.domains.atomistic.slots import SlotRules

log = logging.getLogger(__name__)

FROM_THE_DATA = ("numb_fparam", "numb_aparam", "numb_dos", "task_dim", "property_name", "type")
BY_TYPE = re.compile(r"fitting\.(bias|spread|observed)")
BY_NODE_TYPE = re.compile(r"descriptor\.(environment\.(mean|std)|type_embedding\.weight)")


def inherit(
    given: DeepmdOptions, origin: DeepmdOptions, type_map: list[str], heads: Sequence[str], architecture: bool
) -> DeepmdOptions:
    """Options under which the origin's weights predict what they did. `heads` are those of the loss."""
    saved = _with_types(origin, type_map)
    keeps_head = (
        origin.fitting.type in heads
        and given.fitting.type in (None, origin.fitting.type)
        and given.fitting.property_name in (None, origin.fitting.property_name)
    )
    own = revise(given, "model", type_map=type_map)
    if architecture:
        own = _with_architecture(own, saved, given, keeps_head)
    elif type(own) is not type(saved):
        raise InputError("init_from has another descriptor than `model`. Use init.architecture=true.")
    elif keeps_head:
        own = _with_head_sizes(own, saved)

    has_new_types = not set(type_map) <= set(origin.type_map or ())
    if has_new_types and origin.spin.use_spin and given.spin.use_spin is None:
        raise OptionError("model.spin.use_spin", None, f"say which of {type_map} are magnetic.")
    if has_new_types and own.short_range.grid and own.short_range.table is None:
        raise OptionError("model.short_range.table", None, f"give one for all pairs of {type_map}.")
    own = revise(
        own,
        "model",
        sel=saved.sel if isinstance(own.sel, str) else own.sel,
        spin=saved.spin if own.spin.use_spin is None else own.spin,
        keep_all_neighbours=given.keep_all_neighbours is not False,
    )
    if isinstance(own, Dpa3Options) and isinstance(saved, Dpa3Options):
        # Its usual a_sel does drop edges, and the weights have learnt with that.
        keeps_all = (
            saved.keep_all_neighbours if given.keep_all_neighbours is None else own.keep_all_neighbours
        )
        own = revise(
            own,
            "model",
            a_sel=saved.a_sel if isinstance(own.a_sel, str) else own.a_sel,
            keep_all_neighbours=keeps_all,
            default_chg_spin=own.default_chg_spin or saved.default_chg_spin,
        )
    _compare(own, saved, keeps_head, [type_map.index(n) for n in origin.type_map or () if n in type_map])
    return own


def _with_architecture(
    own: DeepmdOptions, saved: DeepmdOptions, given: DeepmdOptions, keeps_head: bool
) -> DeepmdOptions:
    """The saved options, but for those that bind no weight which is kept, and what `given` adds to them."""
    binds = {key: rules.binds for key, (_, rules) in saved.declared().items() if key in own.declared()}
    names = [key for key, paths in binds.items() if not paths or ("fitting" in paths and not keeps_head)]
    names += ["short_range"] * (given.short_range.zbl or given.short_range.table is not None)
    names += ["data_stat_protect"] * (given.data_stat_protect != given.defaults()["data_stat_protect"])
    # se_a has a fitting net for each type with an output.
    names += ["atom_exclude_types"] * (bool(given.atom_exclude_types) and not SlotRules(saved).blocks_by_type)
    names += ["preset_out_bias"] * bool(given.preset_out_bias)
    names += ["spin"] * (given.spin.use_spin is not None)
    own = revise(saved, "model", **{name: getattr(own, name) for name in names})
    if (default := given.fitting.default_fparam) is not None:
        own = revise(own, "model", fitting=revise(own.fitting, "model.fitting", default_fparam=default))
    return own


def _with_head_sizes(own: DeepmdOptions, saved: DeepmdOptions) -> DeepmdOptions:
    """Takes from the saved head what `own` would leave to the data."""
    sizes = {key: getattr(saved.fitting, key) for key in FROM_THE_DATA if getattr(own.fitting, key) is None}
    if own.fitting.default_fparam:
        sizes.pop("numb_fparam", None)
    if own.fitting.dim_case_embd == saved.fitting.dim_case_embd:
        sizes |= {"cases": saved.fitting.cases, "case_index": saved.fitting.case_index}
    return revise(own, "model", fitting=revise(own.fitting, "model.fitting", **sizes))


def _with_types(origin: DeepmdOptions, type_map: list[str]) -> DeepmdOptions:
    """The origin's options, with all that they say by type carried over to another type map."""
    rules = SlotRules(origin)
    old = rules.type_map

    def moved(values: Any, new_value: Any) -> list[Any]:
        return [np.asarray(values)[old.index(name)].item() if name in old else new_value for name in type_map]

    def named(types: Sequence[int | str]) -> list[str]:
        return [old[rules.type_index("type_map", each)] for each in types]

    changes: dict[str, Any] = {
        key: [named(pair) for pair in getattr(origin, key) if set(named(pair)) <= set(type_map)]
        for key in ("exclude_types", "pair_exclude_types")
    }
    changes["atom_exclude_types"] = [name for name in named(origin.atom_exclude_types) if name in type_map]
    changes["preset_out_bias"] = {n: value for n, value in origin.preset_out_bias.items() if n in type_map}
    changes["vacuum_energies"] = None  # The set-up decides them.
    if rules.blocks_by_type:
        if dropped := [name for name in old if name not in type_map]:
            problem = f"the saved se_a has slots for {dropped}, which count even when empty. Leave it null."
            raise OptionError("model.type_map", type_map, problem)
        # A new type gets no slots of its own, which leaves the divisor as it was.
        changes["sel"] = moved(rules.slots, 0)
    if isinstance(origin.fitting.scale, list):
        changes["fitting"] = revise(origin.fitting, "model.fitting", scale=moved(origin.fitting.scale, 1.0))
    if rules.spin_scale is not None:
        magnetic, scale = moved(rules.spin_scale > 0, False), moved(rules.spin_scale, 0.0)
        changes["spin"] = revise(origin.spin, "model.spin", use_spin=magnetic, virtual_scale=scale)
    return revise(origin, "model", type_map=type_map, **changes)


def _compare(own: DeepmdOptions, saved: DeepmdOptions, keeps_head: bool, old: list[int]) -> None:
    """Refuses another descriptor. Options by type are compared by what they do to the `old` types."""
    ours, theirs, pairs = SlotRules(own), SlotRules(saved), np.ix_(old, old)
    same = {
        each.key: False
        for each in differences(own.as_recipe(), saved.as_recipe())
        if each.rules and not each.rules.adapted and set(DESCRIPTOR) <= set(each.rules.binds)
    } | {
        "sel": np.array_equal(ours.slots, theirs.slots),
        "exclude_types": np.array_equal(ours.silenced[pairs], theirs.silenced[pairs]),
        "pair_exclude_types": np.array_equal(ours.emptied[pairs], theirs.emptied[pairs]),
    }
    if ours.spin_scale is not None and theirs.spin_scale is not None:
        same["spin"] = np.array_equal(ours.spin_scale[old], theirs.spin_scale[old])
    for key, is_same in same.items():
        if not is_same:
            problem = (
                f"the saved weights were trained with {saved.as_dict()[key]}, and would predict something "
                "else. Use that value, or init.architecture=true."
            )
            raise OptionError(f"model.{key}", own.as_dict()[key], problem)
    of_head = {
        "fitting.scale": own.fitting.scale == saved.fitting.scale,
        "atom_exclude_types": np.array_equal(ours.has_output[old], theirs.has_output[old]),
    }
    for key, is_same in of_head.items():
        if keeps_head and not is_same:
            log.warning(
                "model.%s differs from that of init_from, so its head predicts something else here.", key
            )


def reindex(weights: dict[str, Tensor], origin: DeepmdOptions, model: DeepmdModel) -> dict[str, Tensor]:
    """The origin's weights in the model's order of types. A new type's keep their values in `model`."""
    before, own = SlotRules(origin), model.state_dict()
    types = {i: model.type_map.index(n) for i, n in enumerate(before.type_map) if n in model.type_map}
    nodes = dict(types)
    if before.spin_scale is not None and model.rules.spin_scale is not None:
        nodes |= {i + len(before.type_map): j + len(model.type_map) for i, j in types.items()}
    if output_fields(origin.fitting) != output_fields(model.options.fitting):
        # Equal shapes would be a coincidence. Left out, they are reported as missing.
        weights = {name: tensor for name, tensor in weights.items() if not name.startswith("fitting.")}

    result = {}
    for name, tensor in weights.items():
        index = nodes if BY_NODE_TYPE.fullmatch(name) else types if BY_TYPE.fullmatch(name) else None
        if index is not None and name in own and own[name].shape[1:] == tensor.shape[1:]:
            result[name] = own[name].clone()
            result[name][list(index.values())] = tensor[list(index)].to(own[name])
        elif name == "fitting.scale":
            result[name] = own[name].clone()  # It holds an option, and nothing that was learnt.
        elif name == "short_range.coefficients":
            order = torch.tensor(sorted(types, key=types.__getitem__), dtype=torch.int64)
            result[name] = tensor[order][:, order]
        else:
            result[_renamed(name, before, nodes)] = tensor
    if before.blocks_by_type:
        inherited = set(nodes.values())
        for name, tensor in own.items():
            if not set(_types_of_net(name, model.rules)) <= inherited:
                result[name] = tensor.clone()
    return result


def _net_pattern(name: str, rules: SlotRules) -> re.Match[str] | None:
    """Matches the name of a weight in one of se_a's nets. The groups are the types that the net serves."""
    centre = "0" if getattr(rules.options, "type_one_side", False) else r"(\d+)"
    return re.match(rf"descriptor\.nets\.{centre}\.(\d+)\.", name) or re.match(
        r"fitting\.nets\.(\d+)\.", name
    )


def _types_of_net(name: str, rules: SlotRules) -> list[int]:
    match = _net_pattern(name, rules)
    return [int(group) for group in match.groups()] if match else []


def _renamed(name: str, rules: SlotRules, nodes: dict[int, int]) -> str:
    if match := _net_pattern(name, rules):
        for group in range(len(match.groups()), 0, -1):
            old = int(match[group])
            name = f"{name[: match.start(group)]}{nodes.get(old, old)}{name[match.end(group) :]}"
    return name
