"""Loads state dicts in Aurora's format, of which ESFM's is an extension."""

import json
import logging
import math
import pickle
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.base.errors import import_extra
from runner.contracts import InputError
from runner.domains.weather.model.normaliser import Normaliser
from runner.domains.weather.options import ESFMOptions

log = logging.getLogger(__name__)

FUSED_VARIABLES = {
    "surf": ("2t", "10u", "10v", "msl", "lsm", "z", "slt"),
    "atmos": ("z", "u", "v", "t", "q"),
}
"""The order of the variables in those of Aurora's files that have one tensor for all."""
NUM_FUSED_OUTPUTS = {"surf": 4, "atmos": 5}
TRAINED_OPTIONS = (
    *("variable_aggregation", "stabilise_level_agg", "add_qk_norm_to_swin3d", "float32_patch_areas"),
    *("lora_steps", "anomalies", "residual", "time_encoding", "grid_deg_delta"),
    "add_token_pos_embedding_in_decoder",
)
"""The options that a model takes from its Aurora-format weights."""
_OTHER_AURORAS = {
    "_feature_combiner.": "AuroraAirPollution",
    ".swh_density": "AuroraWave",
    ".insolation": "Aurora 1.5",
}
"""Variants with their own processing of variables, by a part of a tensor's name that only they have."""
_ADAPTER = re.compile(r"(.+)\.lora_(\w+)\.loras\.(\d+)\.lora_A")


class Report(NamedTuple):
    """What `load_aurora` could not match."""

    missing: list[str]
    """Parameters that keep their random values."""
    unused: list[str]
    """Tensors of the file that the model has no place for, or one of another shape."""


def find_file(options: ESFMOptions) -> Path:
    """Returns the file of `aurora_file`, or fetches that of `aurora_hub` unless the local cache has it."""
    if options.aurora_file:
        return Path(options.aurora_file)
    name = str(options.aurora_hub)
    owner, repository, file = name.split("/", 2)
    hub = import_extra("huggingface_hub", "weather")
    try:
        return Path(hub.hf_hub_download(f"{owner}/{repository}", file))
    except (OSError, ValueError) as error:
        raise InputError(
            f"model.aurora_hub={name}: {error} If you have a local copy, name it in model.aurora_file."
        ) from error


def read_state_dict(path: Path, *, names_only: bool = False) -> dict[str, Tensor]:
    """Reads a PyTorch or safetensors state dict, without unpickling anything but tensors.

    With `names_only`, the values are not read from the disk, and must not be used.
    """
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)  # It maps the file, and reads values on demand.
        saved = torch.load(path, map_location="meta" if names_only else "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds more than tensors, and is not unpickled, since that could run code. Save only "
            "its state dict."
        ) from None
    except (OSError, EOFError, RuntimeError, LookupError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} cannot be read as a state dict: {error!r}") from error
    saved = saved.get("state_dict", saved) if isinstance(saved, dict) else saved
    if not isinstance(saved, dict) or not all(isinstance(value, Tensor) for value in saved.values()):
        raise InputError(f"{path} is not a state dict. It must map names to tensors.")
    return saved


def trained_options(names: Collection[str], given: ESFMOptions) -> dict[str, Any]:
    """Infers the `TRAINED_OPTIONS` from the names in a state dict.

    Most of these options change no tensor's shape, so a wrong value would not fail when the weights load.
    """

    def has(part: str) -> bool:
        return any(part in name for name in names)

    if has("normalisers."):
        raise InputError(
            "model.aurora_file: these weights were saved by runner, and are not in Aurora's format. Load "
            "them with init_from."
        )
    for part, variant in _OTHER_AURORAS.items():
        if has(part):
            raise InputError(
                f"These are the weights of {variant}, which ESFM does not implement. To start training from "
                "the tensors that fit, give model.aurora_options=false."
            )
    is_esfm = has("_var_attn.")
    steps = {match[3] for match in map(_ADAPTER.fullmatch, names) if match}
    return {
        "variable_aggregation": is_esfm,
        "stabilise_level_agg": has("level_agg.layers.0.0.ln_q."),
        "add_qk_norm_to_swin3d": has("attn.q_norm."),
        "float32_patch_areas": True,
        "lora_steps": len(steps) if len(steps) > 1 else 0,
        "anomalies": False,
        "residual": False,
        # ESFM has these as options, and its weights do not show them.
        "time_encoding": "minutes" if is_esfm and given.time_encoding == "minutes" else "hours",
        "grid_deg_delta": given.grid_deg_delta if is_esfm else 0.01,
        "add_token_pos_embedding_in_decoder": is_esfm and given.add_token_pos_embedding_in_decoder,
    }


def load_aurora(model: nn.Module, saved: Mapping[str, Tensor], needs_all: bool = False) -> Report:
    """Copies what fits into the parameters of `model`, and logs the rest.

    With `needs_all`, it refuses weights of another size. They may still have other variables than the model.
    """
    parameters = dict(model.named_parameters())
    tensors = _unfuse({name.removeprefix("net."): tensor for name, tensor in saved.items()})
    if not any(map(_ADAPTER.fullmatch, parameters)):
        tensors = _merge_lora(tensors)
    loaded: set[str] = set()
    unused = []
    for name, tensor in tensors.items():
        fitted = {target: extend_history(tensor, parameters[target]) for target in _targets(name, parameters)}
        fitted = {
            target: value for target, value in fitted.items() if value.shape == parameters[target].shape
        }
        with torch.no_grad():
            for target, value in fitted.items():
                parameters[target].copy_(value)
        loaded.update(fitted)
        if not fitted:
            unused.append(name)
    if not loaded:
        raise InputError("No tensor of the Aurora weights fits this model. Choose the preset of their size.")
    report = Report(sorted(set(parameters) - loaded), sorted(unused))
    misfits = [
        n
        for n in report.missing + report.unused
        if n.startswith("backbone.") or n in tensors.keys() & parameters
    ]
    if needs_all and misfits:
        raise InputError(
            f"The Aurora weights are those of another architecture: {len(misfits)} tensors differ, such as "
            f"{misfits[0]}. Choose the preset and the sizes that they were trained with, or load what "
            "fits with model.aurora_options=false."
        )
    log.info("Loaded %d of %d parameters from Aurora-format weights.", len(loaded), len(parameters))
    for what, names in (("Missing from the weights", report.missing), ("Unused weights", report.unused)):
        if names:
            log.warning("%s (%d): %s", what, len(names), ", ".join(names))
    return report


def use_statistics(normaliser: Normaliser, has_file: bool) -> None:
    """Gives the fields Aurora's mean and deviation, unless the user gave others, and names those without."""
    known = json.loads(Path(__file__).with_name("aurora_statistics.json").read_text())
    others = []
    for field in normaliser.form.fields + normaliser.form.static_fields:
        key, statistics = field.removeprefix("static_"), normaliser[field]
        if key not in known["scales"] or field == "z":  # Its `z` is the static one.
            others.append(field)
            continue
        pairs = (statistics.location, known["locations"][key]), (statistics.scale, known["scales"][key])
        if not has_file:
            for buffer, value in pairs:
                buffer.fill_(value)
        elif not all(math.isclose(buffer.item(), value, rel_tol=1e-4) for buffer, value in pairs):
            others.append(field)
    if not has_file:
        log.info(
            "Aurora's normalisation is used, which assumes SI units. If the weights were trained with "
            "another, give data.normalisation_file."
        )
    if others:
        origin = "data.normalisation_file" if has_file else "the training data"
        log.warning("The normalisation of %s is not Aurora's: it comes from %s.", ", ".join(others), origin)


def _merge_lora(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adds each layer's first LoRA adapter to it, as W + B A. Aurora's rank and alpha are equal."""
    matches = list(filter(None, map(_ADAPTER.fullmatch, tensors)))
    for match in matches:
        name, partner = f"{match[1]}.{match[2]}.weight", f"{match[0][:-1]}B"
        if match[3] == "0" and name in tensors and partner in tensors:
            tensors[name] = tensors[name] + tensors.pop(partner) @ tensors.pop(match[0])
    return tensors


def _targets(name: str, parameters: Mapping[str, Tensor]) -> list[str]:
    """Returns the parameters that a saved tensor may be meant for."""
    if name.endswith("_token_embeds.nan_token"):
        name = "encoder.nan_token"
    if name.endswith("_token_embeds.bias") and name not in parameters:
        return [target for target in parameters if target.startswith(f"{name}.")]
    return [name] if name in parameters else []


def extend_history(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Gives the added, older states weight 0: the history is oldest first, so the forecast stays the same."""
    if tensor.ndim == parameter.ndim == 5 and tensor.shape[2] < parameter.shape[2]:
        return functional.pad(tensor, (0, 0, 0, 0, parameter.shape[2] - tensor.shape[2], 0))
    return tensor


def _unfuse(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Splits the tensors that serve all variables into one for each variable."""
    for group, names in FUSED_VARIABLES.items():
        key = f"encoder.{group}_token_embeds.weight"
        if key in tensors and tensors[key].shape[1:2] == (len(names),):
            parts = tensors.pop(key).split(1, 1)
            tensors |= {f"{key}s.{name}": part for name, part in zip(names, parts, strict=True)}
        outputs = names[: NUM_FUSED_OUTPUTS[group]]
        for kind in ("weight", "bias"):
            if (head := tensors.pop(f"decoder.{group}_head.{kind}", None)) is not None:
                for index, name in enumerate(outputs):
                    tensors[f"decoder.{group}_heads.{name}.{kind}"] = head[index :: len(outputs)]
    return tensors
