"""A checkpoint of DeePMD-kit's PyTorch backend as a recipe and weights."""

import logging
import re
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from runner.base.errors import InputError
from runner.contracts import Recipe
from runner.domains.atomistic.convert.document import Section
from runner.domains.atomistic.convert.parts import convert_model, model_recipe
from runner.domains.atomistic.deepmd_setup import deepmd_options
from runner.domains.atomistic.model.table import KNOT_COUNTS
from runner.domains.atomistic.options import Dpa1Options, Dpa3Options, SeAOptions
from runner.domains.atomistic.options.models import DeepmdOptions
from runner.domains.atomistic.slots import SlotRules

log = logging.getLogger(__name__)

REDUNDANT = re.compile(r"\._networks\.|\.compress_(info|data)\.|type_embd_data|default_(fparam|chg_spin)")
TABLE = ".embedding.embedding_net.layers.0"
RENAMES = [
    (r"^descriptor\.se_atten\.filter_layers\.networks\.0\.layers", "descriptor.net"),
    (r"^descriptor\.se_atten\.filter_layers_strip\.networks\.0\.layers", "descriptor.strip"),
    (r"^descriptor\.se_atten\.dpa1_attention\.attention_layers", "descriptor.blocks"),
    (r"\.attention_layer\.in_proj", ".qkv"),
    (r"\.attention_layer\.out_proj", ".out"),
    (r"\.attn_layer_norm", ".norm"),
    (r"^descriptor\.repflows\.layers", "descriptor.blocks"),
    (r"^descriptor\.repflows", "descriptor"),
    (r"^fitting_net\.(.param)_avg", r"fitting.inputs.\1.mean"),
    (r"^fitting_net\.case_embd", "fitting.case_code"),
    (r"\.matrix$", ".weight"),
    (r"\.idt$", ".dt"),
]


def read_checkpoint(content: Any) -> tuple[Recipe, dict[str, Tensor]] | None:
    """None if `content` is not DeePMD-kit's."""
    state = content.get("model", content) if isinstance(content, Mapping) else None
    extra = state.get("_extra_state") if isinstance(state, Mapping) else None
    if state is None or not isinstance(extra, Mapping) or "model_params" not in extra:
        return None
    try:
        parameters = extra["model_params"]
        if parameters.get("model_dict"):
            return _branches(state, parameters["model_dict"])
        return _branch(state, "Default", parameters)
    except KeyError as error:
        raise InputError(f"init_from: this DeePMD-kit checkpoint lacks {error}. Version 3 is read.") from None
    except InputError as error:
        raise InputError(f"init_from: this DeePMD-kit checkpoint cannot be imported: {error}") from None


def _branch(state: Mapping[str, Any], name: str, parameters: Any) -> tuple[Recipe, dict[str, Tensor]]:
    recipe, prefix = _recipe(parameters), f"model.{name}.atomic_model."
    tensors = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
    rules = SlotRules(cast(DeepmdOptions, deepmd_options(recipe)))
    observed = (parameters.get("info") or {}).get("observed_type") or rules.type_map
    flags = torch.tensor([int(each in observed) for each in rules.type_map])
    return recipe, _weights(tensors, rules) | {"fitting.observed": flags}


def _branches(state: Mapping[str, Any], sections: Mapping[str, Any]) -> tuple[Recipe, dict[str, Tensor]]:
    """Each branch is whole, and is there under each of its aliases too."""
    found, refusals = {}, {}
    for name, parameters in sections.items():
        try:
            found[name] = _branch(state, name, parameters)
        except InputError as error:
            refusals[name] = error
    if not found:
        raise next(iter(refusals.values()))
    for name, refusal in refusals.items():
        log.warning("init_from: the branch %s cannot be imported: %s", name, refusal)
    codes = {
        n: int(w["fitting.case_code"].argmax()) for n, (_, w) in found.items() if "fitting.case_code" in w
    }
    owners = {code: name for name, code in codes.items()}
    cases = [owners.get(code, f"case_{code}") for code in range(max(owners, default=-1) + 1)]
    for name, code in codes.items():
        found[name][0]["fitting"] |= {"case_index": code, "cases": cases}
    for name in list(found):
        found |= {
            alias: found[name]
            for alias in sections[name].get("model_branch_alias") or ()
            if alias not in found
        }
    recipe = {
        "_target_": "runner.MultiTask",
        "tasks": {n: each[0] for n, each in found.items()},
        "shared": [],
    }
    return recipe, {
        f"tasks.{name}.{key}": t for name, (_, weights) in found.items() for key, t in weights.items()
    }


def _recipe(parameters: Any) -> Recipe:
    model = Section(parameters, "model")
    for key in ("spin", "use_srtab"):
        if model.values.get(key):
            raise InputError(f"model.{key} is not supported. Convert its input and train anew.")
    fitting = Section(model.values.get("fitting_net", {}), "model.fitting_net")
    fitting.choose("type", "ener", {"ener": None})
    if any(value is not None for value in fitting.take("atom_ener", [])):
        raise InputError("model.fitting_net.atom_ener is not supported.")
    group, options, _ = convert_model(model)
    recipe = model_recipe(group, options)
    if isinstance(parsed := deepmd_options(recipe), Dpa1Options) and parsed.types_empty_slots:
        raise InputError(
            "with model.descriptor.set_davg_zero=false and no smooth, stripped type embedding, its energy "
            "depends on the order of the atoms."
        )
    return recipe


def _weights(tensors: dict[str, Tensor], rules: SlotRules) -> dict[str, Tensor]:
    """Tensors that are not understood keep their names, and so are reported as unused."""
    kinds = {SeAOptions: "sea", Dpa1Options: "se_atten", Dpa3Options: "repflows"}
    block = f"descriptor.{kinds[type(rules.options)]}"
    weights = {
        # DeePMD repeats these for every slot, and the last for three columns.
        "descriptor.environment.mean": tensors.pop(f"{block}.mean")[:, 0, 0],
        "descriptor.environment.std": tensors.pop(f"{block}.stddev")[:, 0, :2],
        "fitting.bias": tensors.pop("out_bias")[0] + tensors.pop("fitting_net.bias_atom_e"),
        "fitting.spread": tensors.pop("out_std")[0],
    }
    if rules.blocks_by_type:
        weights["descriptor.table.knots"] = torch.tensor(KNOT_COUNTS[:1])
    for name in [name for name in tensors if name.endswith(f"{TABLE}.matrix")]:
        table, bias = tensors.pop(name), tensors.pop(name.replace(".matrix", ".bias"), 0)
        # It is a layer on one-hot rows, with the skip that its widths allow.
        skips = table.shape[1] // len(table) if table.shape[1] in (len(table), 2 * len(table)) else 0
        skip = torch.eye(len(table)).repeat(1, skips) if skips else 0
        weights[name.replace(f"{TABLE}.matrix", ".weight")] = table + bias + skip
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"fitting_net\.(.param)_inv_std", name):
            weights[f"fitting.inputs.{match[1]}.std"] = 1 / tensor
        elif not REDUNDANT.search(name) and (ours := _our_name(name, rules)):
            weights[ours] = tensor.T if name.endswith(".matrix") and tensor.ndim == 2 else tensor
    return weights


def _our_name(name: str, rules: SlotRules) -> str | None:
    """None for the fitting net of a type without an output."""
    if match := re.fullmatch(r"descriptor\.sea\.filter_layers\.networks\.(\d+)\.layers(.*)", name):
        centres = 1 if cast(SeAOptions, rules.options).type_one_side else len(rules.type_map)
        neighbour, centre = divmod(int(match[1]), centres)
        name = f"descriptor.nets.{centre}.{neighbour}{match[2]}"
    elif match := re.fullmatch(r"fitting_net\.filter_layers\.networks\.(\d+)\.layers(.*)", name):
        if rules.blocks_by_type and not rules.has_output[int(match[1])]:
            return None
        name = f"fitting.nets.{match[1] if rules.blocks_by_type else 'all'}{match[2]}"
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return name
