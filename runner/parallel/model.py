"""A model laid out over the ranks, behind one interface for every ZeRO stage."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from runner.base.errors import RunError
from runner.base.settings import Training
from runner.contracts import Batch, Piece, named_tensors
from runner.multitask import MultiTask
from runner.parallel import plans
from runner.parallel.ddp import Replicated
from runner.parallel.shards import assign_owners, is_sharded, local, num_shards, whole
from runner.parallel.transfer import move
from runner.parallel.world import World
from runner.parallel.wrapper import Wrapper

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_SMALLEST_UNIT_BYTES = 1 << 19
"""A smaller block saves no memory worth its own collectives, so it is sharded with the module around it."""


def _branches(module: nn.Module) -> list[nn.Module]:
    return list(module.tasks.values()) if isinstance(module, MultiTask) else [module]


def _is_built_in(module: nn.Module) -> bool:
    return type(module).__module__.startswith("runner.")


class ShardedModel:
    """Calling it runs the module under autocast."""

    def __init__(self, module: nn.Module, world: World, training: Training) -> None:
        # Pretrained parts often arrive in evaluation mode.
        self.module, self.world = module.to(world.device).train(), world
        self._autocast_dtype = AUTOCAST.get(training.precision)
        self._is_captured = training.captures_graphs
        self._constant = lru_cache(maxsize=64)(self._upload)
        tensors = named_tensors(module)
        for tensor in tensors.values():
            world.broadcast([tensor])
        self._buffer_names = [name for name, _ in module.named_buffers() if name in tensors]
        # The built-in modules' buffers, which can be large, are the same on all ranks and rest in a pass.
        owners = {name: module.get_submodule(name.rpartition(".")[0]) for name in self._buffer_names}
        self._running_names = [name for name, owner in owners.items() if not _is_built_in(owner)]
        del tensors  # Or sharding would free nothing.
        self._wrapper = self._lay_out(training)
        # Taken once, since FSDP2 puts gathered copies in their place during a pass.
        self.parameters: dict[str, Tensor] = dict(module.named_parameters())
        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        self._norm_shares = {name: num_shards(p) / world.size for name, p in self.parameters.items()}

    def _lay_out(self, training: Training) -> Wrapper:
        module, world = self.module, self.world
        blocks = plans.find_blocks(module, training.blocks)
        units = plans.find_blocks(module, training.blocks, _SMALLEST_UNIT_BYTES)
        if training.activation_checkpointing:
            plans.recompute(module, blocks)
        if world.axes["context"] > 1:
            plans.split_context(module, world)
        if world.axes["tensor"] > 1:
            plans.split_layers(module, world)
        uses_fsdp = world.mesh is not None and (training.zero_stage >= 2 or world.axes["tensor"] > 1)
        if training.compile:
            # Equal blocks compile once, but a graph should capture as much of the pass as it can.
            is_whole = self._is_captured and not uses_fsdp and world.axes["context"] == 1
            for part in _branches(module) if is_whole or not blocks else blocks:
                part.compile(mode=training.compile_mode)
        if not uses_fsdp:
            return Wrapper() if world.mesh is None else Replicated(module, world)
        from runner.parallel.fsdp import FullySharded

        units = plans.self_contained(module, units)
        rounded, dtype = plans.autocast_weights(module), self._autocast_dtype
        may_skip = not all(type(m).__module__.startswith(("runner.", "torch.")) for m in module.modules())
        return FullySharded(module, units, world, training.zero_stage, may_skip, rounded, dtype)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self._autocast_dtype is None:
            return self.module(*arguments, **keywords)
        with torch.autocast(self.world.device.type, self._autocast_dtype):
            return self.module(*arguments, **keywords)

    def to_device(self, batch: Batch) -> Batch:
        return move(batch, self.world.device)

    def _upload(self, values: tuple[float, ...]) -> Tensor:
        return self.to_device(torch.tensor(values, dtype=torch.float64))

    def forward_backward(
        self,
        pieces: Sequence[Piece],
        loss: Callable[[int, Batch], Tensor],
        timing: Callable[[str], AbstractContextManager[Any]],
    ) -> None:
        """Leaves the gradient of `loss(number, batch)`, summed over all ranks' micro-batches.

        Collective, and to be followed by `finish_gradients`.
        """
        # The wrappers average the ranks' gradients, where their sum is wanted.
        num_ranks = self.world.axes["data"]
        for number, piece in enumerate(pieces):
            is_last = number == len(pieces) - 1
            if self._is_captured:
                torch.compiler.cudagraph_mark_step_begin()
            with timing("forward"):
                total = self._wrapper.forward(partial(loss, number, self.to_device(piece.batch)), is_last)
            if not total.requires_grad:
                raise RunError("The loss depends on no trainable parameter. Check it, and training.freeze.")
            with timing("backward"):
                total.backward(torch.full_like(total, num_ranks))
            if self._is_captured and not is_last:
                self._keep_gradients()
        self._wrapper.end_update()

    def _keep_gradients(self) -> None:
        """A graph's next replay overwrites its outputs, which autograd may have taken as they are."""
        parameters = [p for p in self.module.parameters() if p.grad is not None and not is_sharded(p)]
        if gradients := [cast(Tensor, parameter.grad) for parameter in parameters]:
            for parameter, copy in zip(parameters, torch._foreach_mul(gradients, 1), strict=True):
                parameter.grad = copy

    def finish_gradients(self, figures: Sequence[Tensor]) -> list[float]:
        """Drops those that no rank produced, and adds float64 scalars over the ranks: one wait for both."""
        values, filled = torch.stack(list(figures)), self._wrapper.take_filled(self.trainable)
        if filled:
            values = torch.cat([values, self._constant(tuple(filled))])
        sums = self.world.sum(values).tolist()
        for parameter, num_filled in zip(self.trainable.values(), sums[len(figures) :], strict=False):
            if num_filled == self.world.size:
                parameter.grad = None
        return sums[: len(figures)]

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
        return squares * self._constant(tuple(self._norm_shares[name] for name in shards))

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
        self._wrapper.reshard()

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
