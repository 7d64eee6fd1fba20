"""Tests how an architecture treats the other tokens of a row, before any sample is padded or packed.

The test runs on a miniature: a model with the same layers, but narrow, in single precision and with random
weights. So it does not depend on the run's precision, layout or weights, any of which could hide a fault.
"""

import logging
import re
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from runner.domains.language import experts, published

log = logging.getLogger(__name__)

Verdict = Literal["packs", "pads", "sees_ahead", "unknown"]

_HEADS, _VOCABULARY, _LENGTH = 2, 64, 7
_MAX_PARAMETERS = 200_000_000
_SMALL = {
    r"intermediate|ffn_(hidden_size|dim)$|n_inner|d_inner|d_?ff$|mlp_dim|lora_rank|state_size|d_state": 16,
    r"vocab_size": _VOCABULARY,
    # A sample must reach across these, or a layer that counts from the row's start would go unnoticed.
    r"^(sliding_window|window_size|floor_scale)$|chunk_size$": 4,
}
"""The largest value that the miniature has for each key that matches."""


def verdict(entries: Mapping[str, Any], vision: bool) -> Verdict:
    """Returns what the model with this config allows.

    It `packs` if a sample's logits are the same behind another sample as alone, and else it `pads`. A model
    that `sees_ahead` would read its labels. The verdict is `unknown` if no miniature of it runs.
    """
    first, second = torch.arange(5, 5 + 2 * _LENGTH).view(2, 1, _LENGTH)
    with torch.random.fork_rng([]), torch.no_grad(), published.quiet():
        torch.default_generator.manual_seed(0)
        try:
            model = miniature(entries, vision)
            alone = model(input_ids=second, use_cache=False).logits
            one, other = (
                model(input_ids=torch.cat([second, later], 1), use_cache=False).logits[:, :_LENGTH]
                for later in (first, second)
            )
            if not alone.isfinite().all():
                return "unknown"
        except Exception as error:  # Any code of transformers may object to the small sizes.
            log.debug("No miniature of the model runs: %r", error)
            return "unknown"
        if not agree(one, other):
            return "sees_ahead"
        row = {"input_ids": torch.cat([first, second], 1), "position_ids": torch.arange(_LENGTH).repeat(1, 2)}
        try:
            return "packs" if agree(model(**row, use_cache=False).logits[:, _LENGTH:], alone) else "pads"
        except (TypeError, ValueError, RuntimeError, IndexError):
            return "pads"


def agree(logits: Tensor, expected: Tensor) -> bool:
    """Returns whether two results of a miniature differ by no more than rounding."""
    return bool((logits - expected).abs().max() <= 1e-3 * expected.std())


def miniature(entries: Mapping[str, Any], vision: bool) -> Any:
    """Builds the miniature of the model with this config. Autograd must be off."""
    config = published.config_from(_narrowed(published.config_from(entries)))
    with torch.device("meta"):
        size = published.model_from(config, torch.float32, vision).num_parameters()
    if size > _MAX_PARAMETERS:
        raise MemoryError(f"it would have {size} parameters")
    model = published.model_from(config, torch.float32, vision)
    experts.choose_kernel(model)
    # A weight that starts at zero, such as a gate, could hide what passes through it.
    for parameter in model.parameters():
        scale = 0.5 * max(parameter.shape[-2:]) ** -0.5 if parameter.ndim > 1 else 0.1
        parameter.add_(torch.randn_like(parameter), alpha=scale)
    return model.eval()


def _narrowed(config: Any) -> dict[str, Any]:
    """Returns the entries of a config, and of those inside it, with fewer heads and narrow layers."""
    entries = config.to_dict()
    heads, width, shared = (
        config.attribute_map.get(key, key)
        for key in ("num_attention_heads", "hidden_size", "num_key_value_heads")
    )
    if isinstance(entries.get(heads), int) and entries[heads] > _HEADS and entries.get(width):
        entries[width] = entries[width] // entries[heads] * _HEADS
        if entries.get(shared):
            entries[shared] = _HEADS if entries[shared] == entries[heads] else 1
        entries[heads] = _HEADS
    for key, value in entries.items():
        if key in config.sub_configs and value:
            entries[key] = _narrowed(getattr(config, key))
        elif key == "pad_token_id" and isinstance(value, int):
            entries[key] = min(value, 1)
        for pattern, largest in _SMALL.items():
            if re.search(pattern, key) and type(value) is int:
                entries[key] = min(value, largest)
    return entries
