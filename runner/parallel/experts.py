"""Expert parallelism: assigns the experts of a mixture to ranks, and sends each token to its expert and back.

A model's `expert_plan` names `ModuleList`s of experts that have a method `forward(tokens, choices)`. `tokens`
has the shape (n, ...), `choices` (n,) holds the index of each token's expert, and the result has n rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.config.options import OptionError
from runner.parallel import plans
from runner.parallel.world import World


def find_experts(model: nn.Module, num_ranks: int) -> list[nn.ModuleList]:
    """Returns the lists of experts that the model's plan names. Refuses those that cannot be distributed."""
    key = "training.expert_parallel"
    planned = list(plans.declared_in(model, "expert_plan"))
    layers = [each for each in planned if isinstance(each, nn.ModuleList) and "forward" in vars(type(each))]
    if not planned or layers != planned:
        problem = "the model needs an expert_plan, which names ModuleLists with forward(tokens, choices)."
        raise OptionError(key, num_ranks, problem)
    if (fewest := min(map(len, layers))) < num_ranks:
        raise OptionError(key, num_ranks, f"a layer has only {fewest} experts.")
    experts = [expert for layer in layers for expert in layer]
    has_buffers = any(list(expert.buffers()) for expert in experts)
    if has_buffers or plans.self_contained(model, experts) != experts:
        raise OptionError(key, num_ranks, "an expert must have no buffer, and share no parameter.")
    return layers


def distribute(experts: nn.ModuleList, world: World) -> list[nn.Module]:
    """Assigns consecutive experts to each rank, and makes `experts.forward` exchange tokens with the others.

    Returns the experts of the other ranks, whose parameters this rank no longer needs.
    """
    ends = [len(experts) * rank // world.size for rank in range(world.size + 1)]
    spans = [slice(ends[rank], ends[rank + 1]) for rank in range(world.size)]
    own = list(experts)[spans[world.rank]]
    remote = [expert for expert in experts if expert not in own]
    for expert in remote:
        # It is only ever called on zero tokens, for which a local expert gives the right empty output.
        expert.forward = own[0].__call__
    experts.forward = partial(_dispatch, experts.forward, spans, world)  # type: ignore[method-assign]
    return remote


def _dispatch(
    forward: Callable[[Tensor, Tensor], Tensor],
    spans: list[slice],
    world: World,
    tokens: Tensor,
    choices: Tensor,
) -> Tensor:
    """Runs the experts' own `forward` between two all-to-alls. `spans` selects each rank's experts."""
    expert_ids = torch.arange(spans[-1].stop)
    order = choices.argsort(stable=True)
    own_counts = choices.new_zeros(len(expert_ids)).index_add_(0, choices, torch.ones_like(choices))
    # (ranks, experts): how many tokens each rank has for each expert.
    counts = own_counts.new_empty(world.size, len(expert_ids))
    dist.all_to_all_single(counts, own_counts.repeat(world.size, 1), group=world.device_group)
    counts = counts.cpu()
    own = spans[world.rank]
    sent = [int(counts[world.rank, span].sum()) for span in spans]
    received = counts[:, own].sum(1).tolist()
    # Tokens arrive sorted by their rank of origin, and then by expert.
    arrived_choices = expert_ids[own].repeat(world.size).repeat_interleave(counts[:, own].flatten())
    anchor = tokens.new_empty(0).requires_grad_()
    arrived = _AllToAll.apply(tokens[order], anchor, sent, received, world.device_group)
    outputs = forward(arrived, arrived_choices.to(choices, non_blocking=True))
    return _AllToAll.apply(outputs, arrived, received, sent, world.device_group)[order.argsort()]


class _AllToAll(torch.autograd.Function):
    """A differentiable all-to-all of `rows`. `sent` and `received` give the number of rows for each rank.

    All ranks must join its backward pass, even one whose own rows need no gradient. `anchor` is any tensor
    that does need one, and so keeps the function in that rank's graph.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, anchor: Tensor, sent: list[int], received: list[int], group: Any
    ) -> Tensor:
        ctx.way_back = received, sent, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        # Activation checkpointing recomputes up to the last saved tensor, and every rank must get this far.
        ctx.save_for_backward(rows.new_empty(0))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return _AllToAll.apply(gradient, *ctx.saved_tensors, *ctx.way_back), None, None, None, None
