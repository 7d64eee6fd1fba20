"""A model laid out over the ranks, behind one interface for every ZeRO stage."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.base.settings import Training
from runner.contracts import Batch, named_tensors
from runner.multitask import MultiTask
from runner.parallel import devices, plans
from runner.parallel.shards import assign_owners, local, num_shards, whole
from runner.parallel.world import World

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_SMALLEST_UNIT_BYTES = 1 << 19
"""A smaller block saves no memory worth its own collectives, so it is sharded with the module around it."""


def _branches(module: nn.Module) -> list[nn.Module]:
    return list(module.tasks.values()) if isinstance(module, MultiTask) else [module]


def _may_follow_batches(model: nn.Module, buffer_name: str) -> bool:
    """The built-in modules' buffers, which can be large, are the same on all ranks and rest in a pass."""
    owner = model.get_submodule(buffer_name.rpartition(".")[0])
    return not type(owner).__module__.startswith("runner.")


def _replicated(module: nn.Module, world: World) -> DistributedDataParallel:
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    own_buffers: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
    # Searching for unused parameters also keeps the buckets in one order, which exact resume needs.
    return DistributedDataParallel(
        module, process_group=world.device_group, find_unused_parameters=True, init_sync=False, **own_buffers
    )


class ShardedModel:
    """Calling it runs the module under autocast. Backward passes average the gradients over the ranks."""

    def __init__(self, module: nn.Module, world: World, training: Training) -> None:
        # Pretrained parts often arrive in evaluation mode.
        self.module, self.world = module.to(world.device).train(), world
        self._autocast_dtype = _AUTOCAST.get(training.precision)
        self._fsdp: Any = None
        self._is_evaluating = False
        self._forward: nn.Module = module
        saved_names = list(named_tensors(module))
        world.broadcast(list(named_tensors(module).values()))
        self._lay_out(training)
        # Taken once, since FSDP2 puts gathered copies in their place during a pass.
        self.parameters: dict[str, Tensor] = dict(module.named_parameters())
        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        self._buffer_names = [name for name in saved_names if name not in self.parameters]
        self._running_names = [name for name in self._buffer_names if _may_follow_batches(module, name)]
        self._norm_shares = {name: num_shards(p) / world.size for name, p in self.parameters.items()}

    def _lay_out(self, training: Training) -> None:
        module, world = self.module, self.world
        blocks = plans.find_blocks(module, training.blocks)
        units = plans.find_blocks(module, training.blocks, _SMALLEST_UNIT_BYTES)
        if training.activation_checkpointing:
            plans.recompute(blocks)
        if world.context_size > 1:
            plans.split_context(module, world)
        if world.tensor_size > 1:
            plans.split_layers(module, world)
        if training.compile:
            for part in blocks or _branches(module):
                part.compile()
        if world.mesh is None:
            return
        if training.zero_stage >= 2 or world.tensor_size > 1:
            from runner.parallel.fsdp import FullySharded

            self._fsdp = FullySharded(module, plans.self_contained(module, units), world, training.zero_stage)
        else:
            self._forward = _replicated(module, world)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        forward = self.module if self._is_evaluating else self._forward
        if self._autocast_dtype is None:
            return forward(*arguments, **keywords)
        with torch.autocast(self.world.device.type, self._autocast_dtype):
            return forward(*arguments, **keywords)

    def to_device(self, batch: Batch) -> Batch:
        return devices.move(batch, self.world.device)

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        """Encloses the forward and backward pass of one micro-batch."""
        delays = isinstance(self._forward, DistributedDataParallel) and not is_last
        return self._forward.no_sync() if delays else nullcontext()  # type: ignore[operator]

    def backward(self, loss: Tensor, is_last: bool) -> None:
        if self._fsdp:
            self._fsdp.before_backward()
        loss.backward()
        if self._fsdp and is_last:
            self._fsdp.drop_idle_gradients(self.trainable)

    def clear_gradients(self) -> None:
        for parameter in self.trainable.values():
            parameter.grad = None

    def gradients(self) -> dict[str, Tensor]:
        """This rank's shard of each gradient that there is."""
        return {name: local(p.grad) for name, p in self.trainable.items() if p.grad is not None}

    def count_zeros(self, shards: Mapping[str, Tensor]) -> Tensor:
        """This rank's part of the number of entries that are zero."""
        parts = [(shard == 0).sum().double() * self._norm_shares[name] for name, shard in shards.items()]
        return torch.stack(parts).sum()

    def squared_norms(self, shards: Mapping[str, Tensor]) -> Tensor:
        """(tensors,) float64: this rank's part of each squared norm, so that the sum over ranks is whole."""
        squares = torch.stack(torch._foreach_norm(list(shards.values()))).double().square()
        if self.world.size == 1:
            return squares
        return squares * self.to_device(
            torch.tensor([self._norm_shares[n] for n in shards], dtype=torch.float64)
        )

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode without autograd. Every rank must call the model equally often."""
        modes = {module: module.training for module in self.module.modules()}
        self.module.eval()
        self._is_evaluating = True
        with torch.no_grad():
            yield
        self._is_evaluating = False
        self.module.train()
        for module, mode in modes.items():
            module.training = mode
        if self._fsdp:
            self._fsdp.reshard()

    def buffers(self) -> dict[str, Tensor]:
        return {name: self.module.get_buffer(name) for name in self._buffer_names}

    def running_buffers(self) -> dict[str, Tensor]:
        """Those that a training pass may change, such as batch statistics."""
        return {name: self.module.get_buffer(name) for name in self._running_names}

    def whole_share(self, parameters: Mapping[str, Tensor], num_keepers: int) -> dict[str, Tensor]:
        """Gathers each tensor in turn, and keeps on the host those dealt to this rank. Collective."""
        owners, kept = assign_owners(parameters, num_keepers), {}
        for name, parameter in parameters.items():
            values = whole(parameter)
            if owners[name] == self.world.rank:
                kept[name] = values.cpu()
        return kept

    def weights(self, num_keepers: int = 1) -> dict[str, Tensor]:
        """Whole parameters and buffers, dealt out over the first ranks. Collective."""
        return self.whole_share(self.parameters, num_keepers) | (self.buffers() if self.world.is_main else {})

    def load_buffers(self, saved: Mapping[str, Tensor]) -> None:
        for name, buffer in self.buffers().items():
            buffer.copy_(saved[name])
