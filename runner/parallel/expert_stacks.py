"""Runs a stack of experts on some of its experts, and tests that this changes no result.

A *stack* is a module with the attribute `num_experts`, each of whose parameters has one entry for each expert
along its first axis. Its `forward(tokens, choices, weights)` takes the shapes (n, width), (n, k) and (n, k).
It returns, for each token, the weighted sum of the outputs of the k chosen experts.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Route = Callable[[Tensor, Tensor], Tensor]
"""Takes tokens (n, width) and the expert of each (n,), and returns those experts' outputs (n, width)."""

_TRIAL_TOKENS = 6
_TRIAL_OFFSET = 16
"""In a trial, each expert's weights begin this many entries after the last one's. Kernels need alignment."""


def weighted_sum(route: Route, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """Computes what a stack's `forward` does, with one row of `route` for each choice of each token."""
    rows = route(tokens.repeat_interleave(choices.shape[1], 0), choices.flatten())
    return (rows.unflatten(0, choices.shape) * weights[..., None]).sum(1).to(rows.dtype)


def route_among(
    stack: nn.Module, parameters: Mapping[str, Tensor], tokens: Tensor, choices: Tensor
) -> Tensor:
    """Implements `Route` for the experts in `parameters`, which `choices` counts from 0."""
    count = len(tokens)
    if not count:  # Not every kernel takes no rows. One whose output is dropped gives gradients of zero.
        tokens, choices = nn.functional.pad(tokens, (0, 0, 0, 1)), choices.new_zeros(1)
    return _forward_with(stack, parameters)(tokens, choices[:, None], tokens.new_ones(len(tokens), 1))[:count]


def _forward_with(stack: nn.Module, parameters: Mapping[str, Tensor]) -> Callable[..., Tensor]:
    """Returns the `forward` of a shallow copy of `stack` that has other `parameters`, and their number."""
    twin: Any = object.__new__(type(stack))  # FSDP2 makes `copy.copy` call the constructor.
    num_experts = len(next(iter(parameters.values())))
    vars(twin).update(vars(stack), _parameters={**stack._parameters, **parameters}, num_experts=num_experts)
    return partial(type(stack).forward, twin)


def problem_with_form(stack: nn.Module, num_ranks: int) -> str | None:
    """Says why `num_ranks` ranks cannot divide a stack, judging by its attributes. None means they can."""
    count, own = getattr(stack, "num_experts", 0), dict(stack.named_parameters(recurse=False))
    if inner := [name for name, _ in stack.named_parameters() if name not in own]:
        return (
            f"has the weight {inner[-1]} in a submodule. If that is an adapter, adapt only other layers: "
            "list the attention's layers, as in model.lora.layers=[o_proj]"
        )
    if not own or any(parameter.shape[:1] != (count,) for parameter in own.values()):
        return "needs the attribute num_experts, which must be the length of each parameter's first axis"
    if len(inspect.signature(stack.forward).parameters) != 3:
        return "needs the method forward(tokens, choices, weights)"
    return (
        f"has {count} experts. Choose a number of ranks that divides {count}" if count % num_ranks else None
    )


@torch.no_grad()
def problem_in_trial(stack: nn.Module, num_ranks: int, device: torch.device) -> str | None:
    """Runs a stack whole and divided, on random weights. Says what went wrong, or returns None."""
    generator = torch.Generator().manual_seed(0)
    dtype = torch.promote_types(next(stack.parameters()).dtype, torch.float32)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype).to(device)

    whole = {}
    for name, like in stack.named_parameters():
        # The experts' random weights overlap, so that together they need the memory of about one.
        values = draw(like[0].numel() + _TRIAL_OFFSET * len(like)).mul_(max(like[0].shape, default=1) ** -0.5)
        whole[name] = values.as_strided(like.shape, (_TRIAL_OFFSET, *like[0].stride()))
    count: Any = stack.num_experts
    share = count // num_ranks

    def each_alone(tokens: Tensor, choices: Tensor) -> Tensor:
        rows = []
        for token, choice in zip(tokens.split(1), choices.split(1), strict=True):
            part = {name: each.split(share)[int(choice) // share] for name, each in whole.items()}
            rows.append(route_among(stack, part, token, choice % share))
        return torch.cat(rows)

    # All tokens choose the last expert, which reveals a limit to an expert's load.
    pairs = [[count - 1, row * (count - 1) // _TRIAL_TOKENS] for row in range(_TRIAL_TOKENS)]
    choices, weights = torch.tensor(pairs, device=device), draw(_TRIAL_TOKENS, 2).sigmoid()
    failures = []
    # The width of a token is the length of some axis of the weights.
    for width in dict.fromkeys(length for each in whole.values() for length in each.shape[1:]):
        tokens = draw(_TRIAL_TOKENS, width)
        try:
            expected = _forward_with(stack, whole)(tokens.clone(), choices, weights)
            gap = (weighted_sum(each_alone, tokens, choices, weights) - expected).norm()
        except Exception as error:
            failures.append(repr(error)[:200])
            continue
        if gap <= 1e-2 * expected.norm():
            return None
        return (
            "gives other results when its tokens and experts are divided. It must treat each token by itself "
            "and without random draws, and keep all that differs between its experts in its parameters"
        )
    return (
        "needs a forward(tokens, choices, weights) that works on any subset of its experts, but it fails "
        f"with {failures}"
    )
