"""Writes a trained language model as a folder that transformers opens, or its adapters as one for peft."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file

from runner.base.errors import import_extra
from runner.contracts import InputError, OptionError
from runner.domains.language import adapters, published
from runner.domains.language.options import AdapterOptions, CausalLMOptions
from runner.domains.language.published import transformers

_NOT_IN_LOGITS = {
    *("architectures", "dtype", "transformers_version", "use_cache", "initializer_range", "_name_or_path"),
    *("output_router_logits", "router_aux_loss_coef", "aux_loss_coef", "router_jitter_noise"),
}
"""The entries of a config, besides dropout rates, that change no logit in evaluation mode."""
_MERGE = "Use format=transformers, which writes the whole model."


def write_merged(model: Any, options: CausalLMOptions, folder: Path) -> None:
    """Writes transformers' `model` with its adapters merged into their layers, and leaves it unchanged."""
    twin = copy.copy(model)  # It has the same layers. Saving edits the config.
    twin.config = copy.deepcopy(model.config)
    if (settings := published.generation_config_of(options.name, options.revision)) is not None:
        twin.generation_config = settings
    transformers.logging.disable_progress_bar()
    folder.mkdir(parents=True, exist_ok=True)
    # The system's temporary folder may be small, or lie in memory.
    with TemporaryDirectory(dir=folder) as scratch:
        twin.save_pretrained(folder, state_dict=adapters.merged_weights(model, Path(scratch)))


def write_adapter(module: Any, folder: Path, keys: AdapterOptions) -> str:
    """Writes the adapters and the tokenizer of the `CausalLM` `module`. Returns how to open them."""
    model, options = module.model, module.options
    if not options.lora.rank:
        raise OptionError("format", "adapter", f"this model was trained without model.lora.rank. {_MERGE}")
    name, revision = (keys.base, keys.revision) if keys.base else (options.name, options.revision)
    _refuse_other_base(model, options, name, revision)
    # peft has no task type for vision-language models. Without one, its AutoPeftModel takes the class's name.
    is_text = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None) is type(model)
    config = replace(
        model.peft_config["default"],
        base_model_name_or_path=name,
        revision=published.recorded_commit(name, revision),
        task_type="CAUSAL_LM" if is_text else None,
        inference_mode=True,
    )
    base_class = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    config.save_pretrained(folder, auto_mapping_dict=None if is_text else base_class)
    weights = import_extra("peft", "language").get_peft_model_state_dict(model, save_embedding_layers=False)
    named = {f"base_model.model.{key}": weight.contiguous() for key, weight in weights.items()}
    save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})
    module.chat().processor.save_pretrained(folder)
    opener = "AutoPeftModelForCausalLM" if is_text else "AutoPeftModel"
    return f"Open it with peft.{opener}.from_pretrained. Its base model is {name}."


def _refuse_other_base(model: Any, options: CausalLMOptions, name: str, revision: str | None) -> None:
    """Refuses a published model that differs from the frozen part of `model`."""
    problem = f"the adapter would not give the trained model when it is added to {name}"
    try:
        theirs = published.whole_config(name, revision, {})
        changed = ", ".join(_changed_keys(published.whole_config(name, revision, options.config), theirs))
        config = published.config_from(theirs)
        weights = {} if changed else published.weights_of(name, revision, config, options.vision)
    except InputError as error:
        problem = f"the base model is needed, to compare it with the run's. {error}"
        raise OptionError("format", "adapter", f"{problem} If it has moved, give base=FOLDER.") from error
    if changed:
        raise OptionError("format", "adapter", f"{problem}, since model.config changes {changed}. {_MERGE}")
    for key, tensor in adapters.base_tensors(model).items():
        if key not in weights or not torch.equal(tensor, weights[key].to(tensor)):
            cause = f"which has other values in {key}, as after model.pretrained=false or init_from"
            cure = f"{_MERGE} Or give base=FOLDER, if that holds the weights that the run began with."
            raise OptionError("format", "adapter", f"{problem}, {cause}. {cure}")


def _changed_keys(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[str]:
    """Yields the dotted keys in which two configs differ, of those that may change the model's output."""
    for key in sorted((ours.keys() | theirs.keys()) - _NOT_IN_LOGITS):
        one, other = ours.get(key), theirs.get(key)
        if isinstance(one, Mapping) and isinstance(other, Mapping):
            yield from (f"{key}.{inner}" for inner in _changed_keys(one, other))
        elif one != other and not ("drop" in key and type(one) in (int, float)):
            yield key
