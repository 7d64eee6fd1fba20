"""Deals a model's experts to ranks, and takes each token to its expert and back."""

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
    key, found = "training.expert_parallel", list(dict(plans.declared_in(model, "expert_plan")))
    lists = [each for each in found if isinstance(each, nn.ModuleList) and "forward" in vars(type(each))]
    if not found or lists != found:
        problem = "the model needs an expert_plan, which names ModuleLists with forward(tokens, choices)."
        raise OptionError(key, num_ranks, problem)
    if (fewest := min(map(len, lists))) < num_ranks:
        raise OptionError(key, num_ranks, f"a layer has only {fewest} experts.")
    experts = [expert for each in lists for expert in each]
    if plans.self_contained(model, experts) != experts or any(
        next(e.buffers(), None) is not None for e in experts
    ):
        raise OptionError(key, num_ranks, "an expert must have no buffer, and share no parameter.")
    return lists


def deal(experts: nn.ModuleList, world: World) -> list[nn.Module]:
    """Makes `experts` work with only this rank's share of them. Returns the others."""
    ends = [len(experts) * rank // world.size for rank in range(world.size + 1)]
    spans = [slice(ends[rank], ends[rank + 1]) for rank in range(world.size)]
    own = list(experts)[spans[world.rank]]
    others = [expert for expert in experts if expert not in own]
    for expert in others:
        expert.forward = own[0].__call__  # It is given no row, if it is called at all.
    experts.forward = partial(_dispatch, experts.forward, spans, world)  # type: ignore[method-assign]
    return others


def _dispatch(
    forward: Callable[[Tensor, Tensor], Tensor],
    spans: list[slice],
    world: World,
    tokens: Tensor,
    choices: Tensor,
) -> Tensor:
    numbers, order = torch.arange(spans[-1].stop), choices.argsort(stable=True)
    own_counts = choices.new_zeros(len(numbers)).index_add_(0, choices, torch.ones_like(choices))
    counts = own_counts.new_empty(world.size, len(numbers))
    dist.all_to_all_single(counts, own_counts.repeat(world.size, 1), group=world.device_group)
    counts, own = counts.cpu(), spans[world.rank]
    sent, received = [int(counts[world.rank, span].sum()) for span in spans], counts[:, own].sum(1).tolist()
    arrived_choices = numbers[own].repeat(world.size).repeat_interleave(counts[:, own].flatten())
    anchor = tokens.new_empty(0).requires_grad_()
    arrived = _AllToAll.apply(tokens[order], anchor, sent, received, world.device_group)
    outputs = forward(arrived, arrived_choices.to(choices, non_blocking=True))
    return _AllToAll.apply(outputs, arrived, received, sent, world.device_group)[order.argsort()]


class _AllToAll(torch.autograd.Function):
    """`anchor` keeps it in the graph of a rank whose rows need no gradient, since the others' may."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, anchor: Tensor, sent: list[int], received: list[int], group: Any
    ) -> Tensor:
        ctx.way_back = received, sent, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        # Recomputation stops at the last saved tensor, and must come this far on every rank.
        ctx.save_for_backward(rows.new_empty(0))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return _AllToAll.apply(gradient, *ctx.saved_tensors, *ctx.way_back), None, None, None, None
