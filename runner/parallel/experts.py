"""Expert parallelism: assigns the experts of a mixture to ranks, and sends each token to its expert and back.

A model's `expert_plan` names modules of two kinds:

- A `ModuleList` of experts that has a method `forward(tokens, choices)`. `tokens` has the shape (n, ...),
  `choices` (n,) holds the index of each token's expert, and the result has n rows. A rank keeps its experts,
  and drops the others.
- A stack, whose parameters hold all experts, as in transformers. See `expert_stacks`. Each parameter becomes
  a `DTensor` that is cut along its first axis, over the `expert` axis of a device mesh.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.config.options import OptionError
from runner.parallel import expert_stacks, plans
from runner.parallel.exchange import AllToAll
from runner.parallel.shards import is_split_along, local
from runner.parallel.world import World


def find_experts(model: nn.Module, num_ranks: int, device: torch.device) -> list[nn.Module]:
    """Returns the lists and stacks that the model's plan names. Refuses those that cannot be distributed."""
    key = "training.expert_parallel"
    if not (planned := list(plans.declared_in(model, "expert_plan"))):
        raise OptionError(
            key, num_ranks, "the model needs an expert_plan, which names its layers of experts."
        )
    paths = {module: path for path, module in model.named_modules()}
    tried = set()
    for layer in planned:
        problem = _problem_with(layer, model, num_ranks)
        # A trial draws as many numbers as an expert has, so one stack stands for all that are like it.
        form = type(layer), *(parameter.shape for parameter in layer.parameters())
        if not (problem or isinstance(layer, nn.ModuleList) or form in tried):
            problem = expert_stacks.problem_in_trial(layer, num_ranks, device)
            tried.add(form)
        if problem:
            raise OptionError(key, num_ranks, f"{paths[layer]} of the expert_plan {problem}.")
    return planned


def _problem_with(layer: nn.Module, model: nn.Module, num_ranks: int) -> str | None:
    parts = list(layer) if isinstance(layer, nn.ModuleList) else [layer]
    if any(list(part.buffers()) for part in parts) or plans.self_contained(model, parts) != parts:
        return "has experts with a buffer or a shared parameter. Move that out of the experts"
    if not isinstance(layer, nn.ModuleList):
        return expert_stacks.problem_with_form(layer, num_ranks)
    if "forward" not in vars(type(layer)):
        return "needs the method forward(tokens, choices)"
    return f"has only {len(layer)} experts. Use at most that many ranks" if len(layer) < num_ranks else None


def with_expert_axis(stage: World, copies: World, group: World, ranks: Any) -> World:
    """Returns the ranks of a `stage` with a device mesh of the axes `shard` and `expert`.

    This rank has the same experts as its `copies`, and exchanges tokens with its `group`. `ranks` has the
    stage's rank numbers in the shape of the mesh.
    """
    groups, axes = [copies.device_group, group.device_group], ("shard", "expert")
    mesh = dist.DeviceMesh.from_group(groups, stage.device.type, torch.tensor(ranks), mesh_dim_names=axes)
    return replace(stage, device_mesh=mesh)


def distribute(experts: Any, world: World, device_mesh: Any) -> list[nn.Module]:
    """Assigns consecutive experts to each rank, and makes `experts.forward` exchange tokens with the others.

    `device_mesh` has the ranks of `world` as its `expert` axis. Returns the modules that only other ranks
    run, whose parameters this rank no longer needs.
    """
    count = len(experts) if isinstance(experts, nn.ModuleList) else experts.num_experts
    ends = [count * rank // world.size for rank in range(world.size + 1)]
    spans = [slice(ends[rank], ends[rank + 1]) for rank in range(world.size)]
    if not isinstance(experts, nn.ModuleList):
        _distribute_stack(experts, spans, world, device_mesh["expert"])
        return []
    own = list(experts)[spans[world.rank]]
    remote = [expert for expert in experts if expert not in own]
    for expert in remote:
        # It is only ever called on zero tokens, for which a local expert gives the right empty output.
        expert.forward = own[0].__call__
    experts.forward = partial(_dispatch, experts.forward, spans, world)  # type: ignore[method-assign]
    return remote


def _distribute_stack(stack: nn.Module, spans: list[slice], world: World, device_mesh: Any) -> None:
    from torch.distributed.tensor import Shard, distribute_tensor

    for name, whole in list(stack.named_parameters()):
        part = distribute_tensor(whole.detach(), device_mesh, [Shard(0)], src_data_rank=None)
        setattr(stack, name, nn.Parameter(part, whole.requires_grad))
    signature = inspect.signature(stack.forward)

    def route_among_own(tokens: Tensor, choices: Tensor) -> Tensor:
        parameters: Any = stack.named_parameters()  # Under FSDP2, these are now the gathered ones.
        own = {name: parameter.to_local() for name, parameter in parameters}
        return expert_stacks.route_among(stack, own, tokens, choices - spans[world.rank].start)

    def forward(*arguments: Any, **keywords: Any) -> Tensor:
        route = partial(_dispatch, route_among_own, spans, world)
        return expert_stacks.weighted_sum(route, *signature.bind(*arguments, **keywords).args)

    stack.forward = forward


def sharded_axis(parameter: Tensor, num_ranks: int) -> Any:
    """Returns the placement with which FSDP2 shards a parameter over `num_ranks`, or None for the usual one.

    FSDP2 pads the first axis to a multiple of the ranks. With one expert and eight ranks, each rank would
    hold as much as a whole expert. So where a stack's own experts do not divide, their rows are cut.
    """
    from torch.distributed.tensor import Shard

    if not is_split_along(parameter, "expert") or len(local(parameter)) % num_ranks == 0:
        return None
    return Shard(1) if parameter.ndim > 1 and parameter.shape[1] % num_ranks == 0 else None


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
    arrived = AllToAll.apply(tokens[order], anchor, sent, received, world.device_group)
    outputs = forward(arrived, arrived_choices.to(choices, non_blocking=True))
    return AllToAll.apply(outputs, arrived, received, sent, world.device_group)[order.argsort()]
