"""Gives the engine one interface to a model, whatever its ZeRO stage and other kinds of parallelism."""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from runner.base.errors import RunError
from runner.base.heartbeat import beat
from runner.config.training import Training
from runner.contracts import Batch, MicroBatch, named_tensors
from runner.parallel.buffers import RunningBuffers
from runner.parallel.cuda_graphs import CudaGraphs, copied
from runner.parallel.deferred import Deferred
from runner.parallel.devices import is_accelerator
from runner.parallel.encoder_calls import EndOfPreview
from runner.parallel.encoders import Encoders, find_encoders, hiding
from runner.parallel.lazy_tensors import LazyTensors
from runner.parallel.parallelize import AUTOCAST, InitialValues, is_partitioned, parallelize, uninitialised
from runner.parallel.pipeline import Pipeline
from runner.parallel.shards import (
    assign_owners,
    bytes_of,
    full_tensor,
    gather_like,
    local,
    local_index,
    num_shards,
)
from runner.parallel.transfer import move
from runner.parallel.world import World, raised_by_all

T = TypeVar("T")
WeightLoader = Callable[[Mapping[str, Tensor], Mapping[str, Tensor]], None]
"""Writes saved weights into a rank's tensors. It is given those, and meta tensors of the whole model."""


def _names_by_path(module: nn.Module) -> dict[str, str]:
    """Returns the name of the trainable parameter at each path. A tied parameter has several paths."""
    names = {parameter: name for name, parameter in module.named_parameters() if parameter.requires_grad}
    return {path: names[p] for path, p in module.named_parameters(remove_duplicate=False) if p in names}


def _move_to_device(module: nn.Module, world: World) -> None:
    """Moves all tensors but meta tensors to the device, and gives them the values that rank 0 has."""
    module._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(world.device))
    for tensor in named_tensors(module).values():
        if not tensor.is_meta:
            world.broadcast([tensor])


class ShardedModel:
    """A model that is distributed over the ranks. In a single process, it is just the model on its device.

    Parameters and buffers are always known by their names in the whole model. Where a method takes `shards`,
    these are plain tensors that are cut like the parameters of the same names, such as their gradients.
    """

    def __init__(
        self,
        module: nn.Module,
        world: World,
        training: Training,
        deferred: Deferred | None = None,
        load_weights: WeightLoader | None = None,
        branches: Mapping[str, nn.Module] | None = None,
    ) -> None:
        """Distributes `module` in place. All ranks must call it.

        `deferred` is the context in which the module was built, if any. If `load_weights` is given, it
        supplies the weights and buffers in place of the module's own. For a multi-task model, `branches` has
        each task's model, by the name that the module takes as its first argument.
        """
        self.module = module.train()  # Pretrained parts often arrive in evaluation mode.
        self.world = world
        self._autocast_dtype = AUTOCAST.get(training.precision)
        self.is_partitioned = is_partitioned(world, training)
        """Whether this rank holds only a part of the model."""
        self.is_short_of_host_memory = self.is_partitioned and not is_accelerator(world.device)
        """Whether the model is partitioned over CPU ranks, whose memory a checkpoint's copy also needs."""
        self._constant = lru_cache(maxsize=64)(self._upload)
        self.meta_tensors = {name: uninitialised(tensor) for name, tensor in named_tensors(module).items()}
        """A meta tensor for each parameter and persistent buffer of the whole model."""
        self.aliases = _names_by_path(module)
        """The name of the trainable parameter at each path of the whole model. A tied one has many paths."""
        self._trainable_names = list(dict.fromkeys(self.aliases.values()))
        self._buffer_names = [name for name, _ in module.named_buffers() if name in self.meta_tensors]
        self._running = RunningBuffers(module, world)

        initial = InitialValues(module, world, deferred or Deferred()) if self.is_partitioned else None
        _move_to_device(module, world)
        encoders = find_encoders(module, training)
        size = training.encoder_micro_batch_size
        self._encoders = Encoders(module, encoders, world, size) if encoders else None
        placement, self._wrapper = parallelize(module, world, training, branches or {}, encoders)
        self._placement = placement
        self._graphs = CudaGraphs(module) if training.captures_graphs else None
        # These are looked up only once, since FSDP2 puts gathered copies in their place during a pass.
        with hiding(encoders):
            self._local_parameters = placement.local_parameters()
        self._in_encoders = self._encoders.attach(placement.remote) if self._encoders else {}
        held = self._local_parameters | self._in_encoders
        if load_weights:
            load_weights(held | self.buffers(), self.meta_tensors)
        elif initial:
            initial.write_to(held)
        self._pipeline = Pipeline(module, placement, self._running, world) if placement.stages else None

        owned = {n: p for n, p in self._local_parameters.items() if placement.is_owning_stage(n)}
        self.parameters = owned | self._in_encoders
        """The parameters that this rank has a part in updating and saving. They may be `DTensor`s."""
        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        """Those of `parameters` that are not frozen."""
        self._holders = {placement.names[path]: holders for path, holders in placement.holders.items()}
        self._holders |= dict.fromkeys(self._in_encoders, world)
        self._count_weights = {n: num_shards(p) / self._holders[n].size for n, p in self.parameters.items()}
        """For each parameter, 1 over the number of ranks with this shard. A sum then counts it once."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Calls the module, under autocast if the run uses half precision."""
        is_preview = self._encoders and self._encoders.is_previewing
        call = partial(self._pipeline.call, self.module) if self._pipeline and not is_preview else self.module
        dtype = self._autocast_dtype
        with torch.autocast(self.world.device.type, dtype) if dtype else nullcontext():
            output = call(*arguments, **keywords)
        if is_preview:
            raise EndOfPreview
        return copied(output) if self._graphs and self._graphs.is_active else output

    def with_images_encoded(
        self, run: Callable[[int, Batch], T], micro_batches: Sequence[MicroBatch], seed: int
    ) -> Callable[[int, Batch], T]:
        """Returns `run(index, batch)`, which calls this model, for the passes over `micro_batches`.

        With `training.encoder_parallel`, the ranks first encode the images of all micro-batches together,
        with dropout from `seed`, and the result uses those features. All ranks must call it.
        """
        return self._encoders.encode(run, micro_batches, seed) if self._encoders else run

    def calls_encoder(self, run: Callable[[Batch], Any], micro_batch: MicroBatch) -> bool:
        """Returns whether `run` would have images encoded, on any rank. All ranks must call it."""
        return self._encoders is not None and self._encoders.is_called(run, micro_batch)

    def training_pass(self) -> AbstractContextManager[None]:
        """Returns the context for one micro-batch of training. CUDA graphs run only within it."""
        return self._graphs.training_pass() if self._graphs else nullcontext()

    def to_device(self, batch: Batch) -> Batch:
        """Returns `batch` on this rank's device, without waiting for the copy."""
        return move(batch, self.world.device)

    def _upload(self, values: tuple[float, ...]) -> Tensor:
        """Returns `values` as float64 on the device. `_constant` caches this, to save an upload per step."""
        return self.to_device(torch.tensor(values, dtype=torch.float64))

    def forward_backward(
        self,
        micro_batches: Sequence[MicroBatch],
        loss: Callable[[int, Batch], Tensor],
        timing: Callable[[str], AbstractContextManager[Any]],
    ) -> None:
        """Computes the gradient of `loss(index, batch)`, summed over the micro-batches of all ranks.

        The gradient is left in the parameters. Each pass runs within `timing("forward")` or
        `timing("backward")`. All ranks must call this, and then `finish_gradients`.
        """
        last = len(micro_batches) - 1

        def forward(index: int) -> Tensor:
            with timing("forward"):
                batch = self.to_device(micro_batches[index].batch)
                batch = self._pipeline.own_copy(batch) if self._pipeline else batch
                total = self._wrapper.forward(partial(loss, index, batch), index == last)
            if not total.requires_grad:
                raise RunError(
                    "The loss depends on no trainable parameter. Check that it uses the model's output "
                    "without detaching it, and that training.freeze leaves something to train."
                )
            return total

        def backward(is_last: bool, tensors: list[Tensor], gradients: list[Tensor]) -> None:
            self._wrapper.before_backward(is_last)
            with timing("backward"):
                torch.autograd.backward(tensors, gradients)

        # The wrappers average the ranks' gradients. Scaling the loss by their number turns that into the sum.
        num_ranks = self.world.mesh.data
        self.refresh_copies()
        self._running.before_passes()
        if self._pipeline:
            self._pipeline.run(len(micro_batches), forward, backward, num_ranks)
        else:
            for index in range(len(micro_batches)):
                with self.training_pass():
                    total = forward(index)
                    backward(index == last, [total], [torch.full_like(total, num_ranks)])
        self._wrapper.end_update()
        self._placement.reduce_gradients(self._local_parameters)
        if self._encoders:
            with timing("backward"):
                self._encoders.backward()

    def refresh_copies(self) -> None:
        """Updates the later pipeline stages' copies of shared weights. All ranks must call it."""
        self._placement.refresh_copies(self._local_parameters)

    def finish_gradients(self, scalars: Sequence[Tensor]) -> list[float]:
        """Drops the gradients that no rank produced, and returns the sums of `scalars` over the ranks.

        The two jobs share one all-reduce, so that a step waits for the device only once. `scalars` are
        float64 tensors on the device. All ranks must call it.
        """
        values = torch.stack(list(scalars))
        if (paths := self._wrapper.take_used()) is not None:
            used = {self._placement.names[path] for path in paths} | self._in_encoders.keys()
            is_used = self._constant(tuple(name in used for name in self._trainable_names))
            values = torch.cat([values, is_used])
        sums = self.world.sum(values).tolist()
        for name, num_users in zip(self._trainable_names, sums[len(scalars) :], strict=False):
            if not num_users and name in self.trainable:
                self.trainable[name].grad = None
        return sums[: len(scalars)]

    def clear_gradients(self) -> None:
        """Sets all gradients to None."""
        for parameter in self.trainable.values():
            parameter.grad = None

    def gradients(self) -> dict[str, Tensor]:
        """Returns this rank's shard of each gradient. Parameters without a gradient are left out."""
        return {name: local(p.grad) for name, p in self.trainable.items() if p.grad is not None}

    def count_zeros(self, shards: Mapping[str, Tensor]) -> Tensor:
        """Returns a float64 scalar whose sum over the ranks is the number of zeros in the full tensors."""
        parts = [(shard == 0).sum().double() * self._count_weights[name] for name, shard in shards.items()]
        return torch.stack([self._constant((0.0,))[0], *parts]).sum()

    def squared_norms(self, shards: Mapping[str, Tensor]) -> Tensor:
        """Returns (tensors,) float64 values whose sums over the ranks are the full tensors' squared norms."""
        if not shards:
            return self._constant(())
        squares = torch.stack(torch._foreach_norm(list(shards.values()))).double().square()
        if self.world.size == 1:
            return squares
        return squares * self._constant(tuple(self._count_weights[name] for name in shards))

    def norms(self, shards: Mapping[str, Tensor]) -> dict[str, float]:
        """Returns the norm of each full tensor of which any rank passes a shard. All ranks must call it."""
        own = dict(zip(shards, self.squared_norms(shards).tolist(), strict=True))
        # For each tensor: whether this rank has a shard, and its part of the squared norm.
        sums = self.world.host.sum([x for name in self.meta_tensors for x in (name in own, own.get(name, 0))])
        return {
            name: square**0.5
            for name, count, square in zip(self.meta_tensors, sums[::2], sums[1::2], strict=True)
            if count
        }

    def union_over_ranks(self, names: Collection[str]) -> list[str]:
        """Returns the tensor names that any rank passes, in the model's order. All ranks must call it."""
        flags = self.world.host.max([name in names for name in self.meta_tensors])
        return [name for name, flag in zip(self.meta_tensors, flags, strict=True) if flag]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switches to evaluation mode without autograd.

        All ranks must enter it, and call the model equally often.
        """
        modes = {module: module.training for module in self.module.modules()}
        self.module.eval()
        self.refresh_copies()
        self._running.before_passes()
        with torch.no_grad():
            yield
        self._running.share()  # A few modules, such as quantisation's observers, learn in evaluation too.
        self.module.train()
        for module, mode in modes.items():
            module.training = mode
        self.reshard()

    def reshard(self) -> None:
        """Frees the whole weights that a forward pass without a backward pass has left gathered."""
        self._wrapper.reshard()

    def buffers(self) -> dict[str, Tensor]:
        """Returns all persistent buffers. Buffers are never sharded."""
        return {name: self.module.get_buffer(name) for name in self._buffer_names}

    def running_buffers(self) -> dict[str, Tensor]:
        """Returns the buffers that a pass may change, such as batch statistics."""
        return self._running.current()

    def share_running_buffers(self) -> None:
        """Makes the running buffers equal on all ranks after `forward_backward`. All ranks must call it."""
        self._running.share()

    def refuse_unequal_copies(self) -> None:
        """Raises a `RunError` if ranks hold different values of one weight, shard or buffer.

        Only one of the copies is saved, so the saved model would not be the validated one. The copy of a
        weight in a later pipeline stage is not compared, since it is overwritten before each use. All ranks
        must call it.
        """
        if self.world.size == 1:
            return
        shared = {name: p for name, p in self.parameters.items() if self._count_weights[name] < 1}
        checksums = {}
        for name, tensor in (shared | self.buffers()).items():
            values = bytes_of(local(tensor)).cpu().numpy()
            checksums[name, str(local_index(tensor))] = zlib.crc32(values.data)
            beat()
        first: dict[tuple[str, str], int] = {}
        unequal = {
            shard[0]
            for of_rank in self.world.host.collect(checksums)
            for shard, checksum in of_rank.items()
            if first.setdefault(shard, checksum) != checksum
        }
        if names := self.union_over_ranks(unequal):
            listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
            message = (
                f"The ranks' copies of {listed} differ, so this step is not saved. Earlier checkpoints are "
                "intact. A forward pass, callback or optimizer that changes weights must do so alike on all "
                "ranks. If none of yours changes weights, a device may be faulty: resume on other devices."
            )
            raise raised_by_all(RunError(message))

    def by_holders(self, names: Collection[str]) -> dict[World, dict[str, Tensor]]:
        """Groups the named parameters by the ranks that hold them, which differ for experts and encoders."""
        groups: dict[World, dict[str, Tensor]] = {}
        for name in names:
            groups.setdefault(self._holders[name], {})[name] = self.parameters[name]
        return groups

    def gather_for_saving(self, shards: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Gathers each tensor in full, and returns on the CPU those that this rank is to save.

        Exactly one rank saves each tensor. All ranks must call it.
        """
        kept = {}
        for holders, parameters in self.by_holders(shards).items():
            owners = assign_owners(parameters, holders.size)
            for name, parameter in parameters.items():
                values = gather_like(shards[name].detach(), parameter)
                if owners[name] == holders.rank:
                    kept[name] = values.cpu()
                beat()
        return kept

    def buffers_to_save(self) -> dict[str, Tensor]:
        """Returns the buffers that this rank saves. They are equal on all ranks, so rank 0 saves them."""
        return self.buffers() if self.world.is_main else {}

    @cached_property
    def _source_ranks(self) -> dict[str, int]:
        """The lowest rank that has each tensor in its owning stage. All ranks must first read it together."""
        own = {*self.parameters, *self.buffers_to_save()}
        # The maximum of the negated ranks gives their minimum.
        negated = [-self.world.rank if name in own else -self.world.size for name in self.meta_tensors]
        lowest = self.world.host.max(negated)
        return {name: -int(rank) for name, rank in zip(self.meta_tensors, lowest, strict=True)}

    def call_with_full_weights(self, use: Callable[[Mapping[str, Tensor]], None]) -> None:
        """Calls `use` on rank 0 with all parameters and buffers in full. All ranks must call it.

        If the model is partitioned, each tensor is gathered only when `use` looks it up, so that rank 0 need
        not hold them all. Rank 0 broadcasts each name that it wants, and an empty name when it is done.
        """
        self.refuse_unequal_copies()
        channel = self.world.no_timeout
        tensors = self.parameters | self.buffers()
        if not self.is_partitioned:
            channel.on_main(partial(use, tensors))
            return
        fetch = partial(self._bring_to_main, tensors, self._source_ranks)
        with channel.failing_together():
            if self.world.is_main:
                try:
                    use(LazyTensors(self.meta_tensors, lambda name: fetch(channel.broadcast(name))))
                finally:
                    channel.broadcast("")
            else:
                while name := channel.broadcast(""):
                    fetch(name)

    def _bring_to_main(self, tensors: Mapping[str, Tensor], sources: Mapping[str, int], name: str) -> Tensor:
        """Returns the full tensor `name` on rank 0. All ranks must call it, each with its own `tensors`."""
        values: Any = full_tensor(tensors[name]) if name in tensors else None
        if sources[name] != 0:  # Rank 0 is in another stage, or has other experts.
            if self.world.rank != sources[name]:
                values = uninitialised(self.meta_tensors[name], self.world.device)
            self.world.broadcast([values], sources[name])
        return values
