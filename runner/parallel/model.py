"""A model laid out over the ranks, behind one interface for every ZeRO stage."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.base.errors import RunError
from runner.base.settings import Training
from runner.contracts import Batch, Piece, named_tensors
from runner.multitask import MultiTask
from runner.parallel import devices, plans
from runner.parallel.shards import assign_owners, local, num_shards, whole
from runner.parallel.world import World

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_SMALLEST_UNIT_BYTES = 1 << 19
"""A smaller block saves no memory worth its own collectives, so it is sharded with the module around it."""


def _branches(module: nn.Module) -> list[nn.Module]:
    return list(module.tasks.values()) if isinstance(module, MultiTask) else [module]


def _is_built_in(module: nn.Module) -> bool:
    return type(module).__module__.startswith("runner.")


class _Pass(nn.Module):
    """What DDP wraps. It looks for unused parameters from the loss, however often the model was called."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        return loss()


def _replicated(module: nn.Module, world: World) -> DistributedDataParallel:
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    own_buffers: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
    # Searching for unused parameters also keeps the buckets in one order, which exact resume needs.
    return DistributedDataParallel(
        _Pass(module),
        process_group=world.device_group,
        find_unused_parameters=True,
        init_sync=False,
        **own_buffers,
    )


class ShardedModel:
    """Calling it runs the module under autocast."""

    def __init__(self, module: nn.Module, world: World, training: Training) -> None:
        # Pretrained parts often arrive in evaluation mode.
        self.module, self.world = module.to(world.device).train(), world
        self._autocast_dtype = AUTOCAST.get(training.precision)
        self._fsdp: Any = None
        self._pass: Any = _Pass(module)
        tensors = named_tensors(module)
        for tensor in tensors.values():
            world.broadcast([tensor])
        self._buffer_names = [name for name, _ in module.named_buffers() if name in tensors]
        # The built-in modules' buffers, which can be large, are the same on all ranks and rest in a pass.
        owners = {name: module.get_submodule(name.rpartition(".")[0]) for name in self._buffer_names}
        self._running_names = [name for name, owner in owners.items() if not _is_built_in(owner)]
        del tensors  # Or sharding would free nothing.
        self._lay_out(training)
        # Taken once, since FSDP2 puts gathered copies in their place during a pass.
        self.parameters: dict[str, Tensor] = dict(module.named_parameters())
        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        self._norm_shares = {name: num_shards(p) / world.size for name, p in self.parameters.items()}

    def _lay_out(self, training: Training) -> None:
        module, world = self.module, self.world
        blocks = plans.find_blocks(module, training.blocks)
        units = plans.find_blocks(module, training.blocks, _SMALLEST_UNIT_BYTES)
        if training.activation_checkpointing:
            plans.recompute(blocks)
        if world.axes["context"] > 1:
            plans.split_context(module, world)
        if world.axes["tensor"] > 1:
            plans.split_layers(module, world)
        if training.compile:
            for part in blocks or _branches(module):
                part.compile()
        if world.mesh is None:
            return
        if training.zero_stage >= 2 or world.axes["tensor"] > 1:
            from runner.parallel.fsdp import FullySharded

            units = plans.self_contained(module, units)
            may_skip = not all(
                _is_built_in(m) or type(m).__module__.startswith("torch.") for m in module.modules()
            )
            self._fsdp = FullySharded(module, units, world, training.zero_stage, may_skip)
        else:
            self._pass = _replicated(module, world)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self._autocast_dtype is None:
            return self.module(*arguments, **keywords)
        with torch.autocast(self.world.device.type, self._autocast_dtype):
            return self.module(*arguments, **keywords)

    def to_device(self, batch: Batch) -> Batch:
        return devices.move(batch, self.world.device)

    def forward_backward(
        self,
        pieces: Sequence[Piece],
        loss: Callable[[int, Batch], Tensor],
        timing: Callable[[str], AbstractContextManager[Any]],
    ) -> None:
        """Leaves the gradient of `loss(number, batch)`, summed over all ranks' micro-batches. Collective."""
        # The wrappers average the ranks' gradients, where their sum is wanted.
        num_ranks = self.world.axes["data"]
        for number, piece in enumerate(pieces):
            delays = isinstance(self._pass, DistributedDataParallel) and number < len(pieces) - 1
            with self._pass.no_sync() if delays else nullcontext():
                with timing("forward"):
                    total = self._pass(partial(loss, number, self.to_device(piece.batch)))
                if not total.requires_grad:
                    raise RunError(
                        "The loss depends on no trainable parameter. Check it, and training.freeze."
                    )
                with timing("backward"):
                    if self._fsdp:
                        self._fsdp.before_backward()
                    total.backward(torch.full_like(total, num_ranks))
        if self._fsdp:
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
        with torch.no_grad():
            yield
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

    def weights(self, num_keepers: int = 1) -> dict[str, Tensor]:
        """Whole parameters, spread over the hosts of the first ranks, and buffers on rank 0. Collective."""
        owners, kept = assign_owners(self.parameters, num_keepers), {}
        for name, parameter in self.parameters.items():
            values = whole(parameter)
            if owners[name] == self.world.rank:
                kept[name] = values.cpu()
        return kept | (self.buffers() if self.world.is_main else {})
