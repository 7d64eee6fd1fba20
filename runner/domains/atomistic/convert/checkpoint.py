"""Converts a checkpoint of DeePMD-kit's PyTorch backend into a recipe and weights."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from runner.base.errors import InputError
from runner.contracts import Recipe
from runner.domains.atomistic.config.deepmd_input import Section
from runner.domains.atomistic.convert.parts import convert_model
from runner.domains.atomistic.graph import Tensors

log = logging.getLogger(__name__)


def read_checkpoint(content: Any) -> tuple[Recipe, Tensors] | None:
    """Returns the recipe and weights in what `torch.load` gave, or None if it is not DeePMD-kit's."""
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
        raise InputError(
            f"init_from: this DeePMD-kit checkpoint lacks {error}. Only checkpoints of DeePMD-kit 3 can be "
            "read."
        ) from None
    except InputError as error:
        raise InputError(f"init_from: this DeePMD-kit checkpoint cannot be imported: {error}") from None


def _branch(state: Mapping[str, Any], name: str, parameters: Any) -> tuple[Recipe, Tensors]:
    """Converts the model of one task, whose input section is `parameters`."""
    model = Section(parameters, "model")
    for key in ("spin", "use_srtab"):
        if model.values.get(key):
            raise InputError(f"model.{key} is not supported. Convert its input and train anew.")
    fitting = Section(model.values.get("fitting_net", {}), "model.fitting_net")
    if not str(head := fitting.take("type", "ener")).endswith("ener"):
        raise InputError(f"model.fitting_net.type={head} is not supported, as it gives no energy.")
    if any(value is not None for value in fitting.take("atom_ener", [])):
        raise InputError("model.fitting_net.atom_ener is not supported. Convert its input and train anew.")
    prefix = f"model.{name}.atomic_model."
    tensors = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
    imported = convert_model(model, tensors)
    type_map = imported.recipe["type_map"]
    observed = (parameters.get("info") or {}).get("observed_type") or type_map
    flags = torch.tensor([int(each in observed) for each in type_map])
    return imported.recipe, imported.weights | {"fitting.observed": flags}


def _branches(state: Mapping[str, Any], sections: Mapping[str, Any]) -> tuple[Recipe, Tensors]:
    """Converts a model of several tasks.

    Each branch is whole, and is listed under each of its aliases too.
    """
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
    name_of_code = {code: name for name, code in codes.items()}
    cases = [name_of_code.get(code, f"case_{code}") for code in range(max(name_of_code, default=-1) + 1)]
    for name, code in codes.items():
        found[name][0]["fitting"] |= {"case_index": code, "cases": cases}
    for name in list(found):
        for alias in sections[name].get("model_branch_alias") or ():
            found.setdefault(alias, found[name])
    recipe = {
        "_target_": "runner.MultiTask",
        "tasks": {n: each[0] for n, each in found.items()},
        "shared": [],
    }
    return recipe, {
        f"tasks.{name}.{key}": t for name, (_, weights) in found.items() for key, t in weights.items()
    }
