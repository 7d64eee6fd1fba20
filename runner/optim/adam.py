"""Wraps torch's fused Adam and AdamW, under the option names that all optimizers here share."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from runner.optim.options import AdamOptions, AdamWOptions


def _torch_arguments(options: AdamOptions) -> dict[str, Any]:
    betas = (options.adam_beta1, options.adam_beta2)
    return {"betas": betas, "eps": options.eps, "weight_decay": options.weight_decay}


def _fuse(optimizer: torch.optim.Optimizer) -> None:
    """Selects torch's fused kernel, except for a group with complex parameters, which it cannot update."""
    for group in optimizer.param_groups:
        group["fused"] = not any(parameter.is_complex() for parameter in group["params"])


class Adam(torch.optim.Adam):
    """Runs `torch.optim.Adam` with its fused kernel. It is `optimizer=adam` in a config."""

    elementwise = True
    """Each entry is updated from its own history alone, so the optimizer can run on shards."""

    def __init__(self, params: ParamsT, lr: float = 1e-3, **options: Any) -> None:
        super().__init__(params, lr, **_torch_arguments(AdamOptions.parse(options)))
        _fuse(self)


class AdamW(torch.optim.AdamW):
    """Runs `torch.optim.AdamW` with its fused kernel. It is `optimizer=adamw` in a config."""

    elementwise = True

    def __init__(self, params: ParamsT, lr: float = 1e-3, **options: Any) -> None:
        super().__init__(params, lr, **_torch_arguments(AdamWOptions.parse(options)))
        _fuse(self)
