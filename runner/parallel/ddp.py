"""ZeRO stages 0 and 1."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.parallel.shards import total
from runner.parallel.world import World
from runner.parallel.wrapper import Wrapper


class _Pass(nn.Module):
    """What DDP wraps. It looks for unused parameters from the loss, however often the model was called."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        return loss()


class _WithZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        parameters = ctx.parameters
        zeros = parameters[0].new_zeros(total(parameters)).split([p.numel() for p in parameters])
        return gradient, *(z.to(p.dtype).view(p.shape) for z, p in zip(zeros, parameters, strict=True))


class Replicated(Wrapper):
    def __init__(self, module: nn.Module, world: World, branches: Mapping[str, nn.Module]) -> None:
        known = inspect.signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {
            "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers": False
        }
        if "batched_grad_copy" in known:
            options["batched_grad_copy"] = True
        # Searching for unused parameters also keeps the buckets in one order, which exact resume needs.
        self._ddp = DistributedDataParallel(
            _Pass(module),
            process_group=world.device_group,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
            init_sync=False,
            **options,
        )
        self._idle: list[nn.Parameter] = []
        if branches:
            trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
            own = {name: set(branch.parameters()) for name, branch in branches.items()}
            self._others = {name: [p for p in trainable if p not in own[name]] for name in own}
            module.register_forward_pre_hook(self._note_task)

    def _note_task(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        self._idle = self._others[arguments[0]]

    def forward(self, loss: Callable[[], Tensor], is_last: bool) -> Tensor:
        def with_other_tasks() -> Tensor:
            """All ranks leave those idle. DDP would wait for the device to learn that."""
            value = loss()
            is_needed = is_last and self._idle and value.requires_grad
            return _WithZeroGradients.apply(value, *self._idle) if is_needed else value

        with nullcontext() if is_last else self._ddp.no_sync():
            return self._ddp(with_other_tasks)

    def end_update(self) -> None:
        for parameter in self._idle:
            parameter.grad = None


class Averaged(Wrapper):
    """For pipelines and experts. DDP needs each backward pass to follow its forward pass, on one group."""

    def __init__(self, holders: Mapping[str, World], module: nn.Module) -> None:
        self._trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._holders, self._used = holders, set[str]()

    def end_update(self) -> None:
        self._used = {name for name, parameter in self._trainable.items() if parameter.grad is not None}
        gradients = defaultdict(list)
        for name, parameter in self._trainable.items():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients[self._holders[name]].append(parameter.grad)
        for world, members in gradients.items():
            world.add(members)
            torch._foreach_div_(members, world.size)

    def take_used(self) -> set[str]:
        return self._used
