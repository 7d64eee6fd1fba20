"""Supports the mixtures of experts of transformers."""

from typing import Any

import torch


def choose_kernel(model: Any) -> None:
    """Makes fused experts run one by one, if `torch.nn.functional.grouped_mm` cannot take their weights.

    It takes no float64, and only rows and columns of a multiple of 16 bytes.
    """
    stacks = [weight for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name]
    is_aligned = all(size * weight.itemsize % 16 == 0 for weight in stacks for size in weight.shape[1:])
    if stacks and (torch.get_default_dtype() == torch.float64 or not is_aligned):
        model.set_experts_implementation("eager")
