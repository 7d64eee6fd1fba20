"""Adds low-rank adapters (LoRA) to a model of transformers, and merges them. peft makes and applies them."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.base.errors import import_extra, suggest
from runner.contracts import OptionError, named_tensors
from runner.domains.language.options import Lora
from runner.domains.language.published import transformers


def add_adapters(model: Any, lora: Lora, excluded: str | None) -> None:
    """Adds the adapters in place, except in the module `excluded`, and freezes all other weights."""
    peft = import_extra("peft", "language")
    modules, weights = _targets(model, lora.layers)
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * (lora.rank or 0),
        lora_dropout=lora.dropout,
        target_modules=modules if lora.layers else "all-linear",
        target_parameters=weights or None,
        exclude_modules=excluded and rf"{re.escape(excluded)}\..*",
        fan_in_fan_out=any(isinstance(layer, transformers.Conv1D) for layer in model.modules()),
    )
    try:
        peft.inject_adapter_in_model(config, model)
    except ValueError as error:
        if lora.dropout and config.target_parameters:
            problem = (
                "adapters on experts and routers cannot have dropout. Set it to 0, or list only linear "
                "layers in model.lora.layers."
            )
            raise OptionError("model.lora.dropout", lora.dropout, problem) from error
        raise OptionError("model.lora.layers", lora.layers, f"peft refuses them: {error}") from error


def _targets(model: Any, ends: list[str]) -> tuple[list[str], list[str]]:
    """Divides `model.lora.layers` into the names of linear layers, and the names of bare weights.

    Bare weights are matrices that belong to no layer of torch's, such as those of fused experts and routers.
    """
    layers, bare = [], {}
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Linear | transformers.Conv1D):
            layers += [] if layer is model.get_output_embeddings() else [path]
        elif not isinstance(layer, nn.Embedding | nn.modules.conv._ConvNd):
            for name, weight in layer.named_parameters(recurse=False):
                if weight.ndim in (2, 3) and not name.endswith("bias"):
                    bare[f"{path}.{name}".removesuffix(".weight")] = ".weight" if name == "weight" else ""
    modules, weights = [], []
    for end in ends:
        if any(f".{path}".endswith(f".{end}") for path in layers):
            modules.append(end)
        elif found := {end + suffix for path, suffix in bare.items() if f".{path}".endswith(f".{end}")}:
            weights += sorted(found)
        else:
            names = dict.fromkeys(path.rpartition(".")[2] for path in (*layers, *bare))
            raise OptionError("model.lora.layers", end, f"the model has no such layer. {suggest(end, names)}")
    return modules, weights


def base_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns the `named_tensors` that belong to no adapter, under the names that they have without LoRA."""
    return _without_adapters(named_tensors(model))


def _without_adapters(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    # peft wraps a module once for each of its bare weights, so `base_layer` may repeat.
    return {name.replace(".base_layer", ""): each for name, each in tensors.items() if ".lora_" not in name}


@torch.no_grad()
def merged_weights(model: nn.Module, scratch: Path) -> dict[str, Tensor]:
    """Returns the `state_dict` of the model without adapters that computes what `model` does.

    `model` stays as it is. The merged weights are mapped from files in the folder `scratch`, so that a second
    copy of the model need not fit into memory.
    """
    weights = _without_adapters(model.state_dict())
    layers: dict[str, Any] = {
        f"{path.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}": layer
        for path, layer in model.named_modules()
        if hasattr(layer, "get_delta_weight")
    }
    dtypes = {}
    for name, layer in layers.items():
        merged = (weights[name] + layer.get_delta_weight("default")).cpu()
        # A plain write reports a full disk. A write through a mapping would kill the process.
        (scratch / name).write_bytes(merged.flatten().view(torch.uint8).numpy().data)
        dtypes[name] = merged.dtype
        del merged
    # Mapping them within that loop would fragment the heap, which then keeps each sum's memory.
    for name, dtype in dtypes.items():
        size, shape = weights[name].numel(), weights[name].shape
        weights[name] = torch.from_file(str(scratch / name), size=size, dtype=dtype).view(shape)
    return weights
