"""A model laid out over the ranks, behind one interface for every ZeRO stage."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, lru_cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from runner.base.errors import RunError
from runner.base.heartbeat import beat
from runner.config.training import Training
from runner.contracts import Batch, MicroBatch, named_tensors
from runner.parallel.deferred import Deferred
from runner.parallel.devices import is_accelerator
from runner.parallel.lazy_tensors import LazyTensors
from runner.parallel.parallelize import AUTOCAST, InitialValues, hollow, is_partitioned, parallelize
from runner.parallel.pipeline import Pipeline
from runner.parallel.shards import assign_owners, full_tensor, is_sharded, join_like, local, num_shards
from runner.parallel.transfer import move
from runner.parallel.world import World

WeightLoader = Callable[[Mapping[str, Tensor], Mapping[str, Tensor]], None]
"""Writes saved weights into a rank's tensors. It is given those, and meta tensors of the whole model."""


def _aliases(module: nn.Module) -> dict[str, str]:
    names = {parameter: name for name, parameter in module.named_parameters() if parameter.requires_grad}
    return {path: names[p] for path, p in module.named_parameters(remove_duplicate=False) if p in names}


def _is_built_in(module: nn.Module) -> bool:
    return type(module).__module__.startswith("runner.")


class ShardedModel:
    """Calling it runs the module under autocast."""

    def __init__(
        self,
        module: nn.Module,
        world: World,
        training: Training,
        deferred: Deferred | None = None,
        load_weights: WeightLoader | None = None,
        branches: Mapping[str, nn.Module] | None = None,
    ) -> None:
        """`deferred` is what `module` was built under. With `load_weights`, its own values do not matter."""
        # Pretrained parts often arrive in evaluation mode.
        self.module, self.world = module.train(), world
        self._autocast_dtype = AUTOCAST.get(training.precision)
        self._is_captured, self._is_partitioned = training.captures_graphs, is_partitioned(world, training)
        self.is_short_of_host_memory = self._is_partitioned and not is_accelerator(world.device)
        self._constant = lru_cache(maxsize=64)(self._upload)
        self.meta_tensors = {name: hollow(tensor) for name, tensor in named_tensors(module).items()}
        """All parameters and persistent buffers of the whole model, on the meta device."""
        self.aliases = _aliases(module)
        """For each path of a trainable parameter in the whole model, its name."""
        self._trainable_names = list(dict.fromkeys(self.aliases.values()))
        self._buffer_names = [name for name, _ in module.named_buffers() if name in self.meta_tensors]
        # The built-in modules' buffers, which can be large, are the same on all ranks and rest in a pass.
        owners = {name: module.get_submodule(name.rpartition(".")[0]) for name in self._buffer_names}
        foreign = {name: owner for name, owner in owners.items() if not _is_built_in(owner)}
        initial = InitialValues(module, world, deferred or Deferred()) if self._is_partitioned else None
        module._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(world.device))
        for tensor in named_tensors(module).values():
            if not tensor.is_meta:
                world.broadcast([tensor])
        self._placement, self._wrapper = placement, _ = parallelize(module, world, training, branches or {})
        # Taken once, since FSDP2 puts gathered copies in their place during a pass.
        self._held = placement.held()
        if load_weights is not None:
            load_weights(self._held | self.buffers(), self.meta_tensors)
        elif initial:
            initial.write_to(self._held)
        self._pipeline = Pipeline(module, placement.stages, world) if placement.stages else None
        self.parameters = {name: p for name, p in self._held.items() if placement.is_home(name)}
        """Those that this rank has a part in updating and saving."""
        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        self.holders = {placement.names[path]: holders for path, holders in placement.holders.items()}
        """For each of them, the ranks that have it."""
        self._norm_shares = {n: num_shards(p) / self.holders[n].size for n, p in self.parameters.items()}
        self._running_names = [name for name, owner in foreign.items() if owner not in placement.away]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        call = partial(self.module, *arguments, **keywords)
        call = partial(self._pipeline.call, call) if self._pipeline else call
        if self._autocast_dtype is None:
            return call()
        with torch.autocast(self.world.device.type, self._autocast_dtype):
            return call()

    def to_device(self, batch: Batch) -> Batch:
        return move(batch, self.world.device)

    def _upload(self, values: tuple[float, ...]) -> Tensor:
        return self.to_device(torch.tensor(values, dtype=torch.float64))

    def forward_backward(
        self,
        micro_batches: Sequence[MicroBatch],
        loss: Callable[[int, Batch], Tensor],
        timing: Callable[[str], AbstractContextManager[Any]],
    ) -> None:
        """Leaves the gradient of `loss(number, batch)`, summed over all ranks' micro-batches.

        Collective, and to be followed by `finish_gradients`.
        """
        last = len(micro_batches) - 1

        def forward(number: int) -> Tensor:
            if self._is_captured:
                torch.compiler.cudagraph_mark_step_begin()
            with timing("forward"):
                batch = self.to_device(micro_batches[number].batch)
                total = self._wrapper.forward(partial(loss, number, batch), number == last)
            if not total.requires_grad:
                raise RunError("The loss depends on no trainable parameter. Check it, and training.freeze.")
            return total

        def backward(number: int, tensors: list[Tensor], gradients: list[Tensor]) -> None:
            self._wrapper.before_backward(number == last)
            with timing("backward"):
                torch.autograd.backward(tensors, gradients)
            if self._is_captured and number != last:
                self._keep_gradients()

        # The wrappers average the ranks' gradients, where their sum is wanted.
        num_ranks = self.world.axes["data"]
        self._placement.refresh_copies(self._held)
        if self._pipeline:
            self._pipeline.run(len(micro_batches), forward, backward, num_ranks)
        else:
            for number in range(len(micro_batches)):
                backward(number, [total := forward(number)], [torch.full_like(total, num_ranks)])
        self._wrapper.end_update()
        self._placement.gather_gradients(self._held)

    def _keep_gradients(self) -> None:
        """A graph's next replay overwrites its outputs, which autograd may have taken as they are."""
        parameters = [p for p in self.module.parameters() if p.grad is not None and not is_sharded(p)]
        if gradients := [cast(Tensor, parameter.grad) for parameter in parameters]:
            for parameter, copy in zip(parameters, torch._foreach_mul(gradients, 1), strict=True):
                parameter.grad = copy

    def finish_gradients(self, figures: Sequence[Tensor]) -> list[float]:
        """Drops those that no rank produced, and adds float64 scalars over the ranks: one wait for both."""
        values, paths = torch.stack(list(figures)), self._wrapper.take_used()
        if paths is not None:
            used = {self._placement.names[path] for path in paths}
            values = torch.cat(
                [values, self._constant(tuple(name in used for name in self._trainable_names))]
            )
        sums = self.world.sum(values).tolist()
        for name, num_users in zip(self._trainable_names, sums[len(figures) :], strict=False):
            if not num_users and name in self.trainable:
                self.trainable[name].grad = None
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
        return torch.stack([self._constant((0.0,))[0], *parts]).sum()

    def squared_norms(self, shards: Mapping[str, Tensor]) -> Tensor:
        """(tensors,) float64: this rank's part of each squared norm, so that the sum over ranks is whole."""
        if not shards:
            return self._constant(())
        squares = torch.stack(torch._foreach_norm(list(shards.values()))).double().square()
        if self.world.size == 1:
            return squares
        return squares * self._constant(tuple(self._norm_shares[name] for name in shards))

    def norms(self, shards: Mapping[str, Tensor]) -> dict[str, float]:
        """Of the whole tensors, also those that only other ranks have. Collective."""
        own = dict(zip(shards, self.squared_norms(shards).tolist(), strict=True))
        sums = self.world.host.sum([x for name in self.meta_tensors for x in (name in own, own.get(name, 0))])
        return {
            n: square**0.5
            for n, count, square in zip(self.meta_tensors, sums[::2], sums[1::2], strict=True)
            if count
        }

    def union_over_ranks(self, names: Collection[str]) -> list[str]:
        """The tensors that any rank names. Collective."""
        flags = self.world.host.max([name in names for name in self.meta_tensors])
        return [name for name, flag in zip(self.meta_tensors, flags, strict=True) if flag]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode without autograd. Every rank must call the model equally often."""
        modes = {module: module.training for module in self.module.modules()}
        self.module.eval()
        self._placement.refresh_copies(self._held)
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

    def share_running_buffers(self) -> None:
        self._placement.stage.broadcast(list(self.running_buffers().values()))

    def by_holders(self, names: Collection[str]) -> dict[World, dict[str, Tensor]]:
        groups: dict[World, dict[str, Tensor]] = {}
        for name in names:
            groups.setdefault(self.holders[name], {})[name] = self.parameters[name]
        return groups

    def gather_for_saving(self, shards: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From shards like those of the parameters, the whole tensors that this rank saves. Collective."""
        kept = {}
        for holders, parameters in self.by_holders(shards).items():
            owners = assign_owners(parameters, holders.size)
            for name, parameter in parameters.items():
                values = join_like(shards[name].detach(), parameter)
                if owners[name] == holders.rank:
                    kept[name] = values.cpu()
                beat()
        return kept

    def buffers_to_save(self) -> dict[str, Tensor]:
        """Those that this rank saves."""
        own = self._placement.own_buffers if self._placement.stage.is_main else ()
        return {name: buffer for name, buffer in self.buffers().items() if name in own}

    @cached_property
    def _sources(self) -> dict[str, int]:
        """For each tensor, the first rank that has it at home."""
        own = {*self.parameters, *self.buffers_to_save()}
        firsts = self.world.host.max(
            [-self.world.rank if name in own else -self.world.size for name in self.meta_tensors]
        )
        return {name: -int(rank) for name, rank in zip(self.meta_tensors, firsts, strict=True)}

    def call_with_full_weights(self, use: Callable[[Mapping[str, Tensor]], None]) -> None:
        """Calls `use` on rank 0 with all weights and buffers, each gathered when it is read. Collective."""
        channel, tensors = self.world.no_timeout, self.parameters | self.buffers()
        if not self._is_partitioned:
            return channel.on_main(partial(use, tensors))
        sources = self._sources

        def fetch(name: str) -> Tensor:
            values = full_tensor(tensors[name]) if name in tensors else None
            if sources[name]:
                values = (
                    values
                    if self.world.rank == sources[name]
                    else hollow(self.meta_tensors[name], self.world.device)
                )
                self.world.broadcast([cast(Tensor, values)], sources[name])
            return cast(Tensor, values)

        with channel.failing_together():
            if self.world.is_main:
                try:
                    use(LazyTensors(self.meta_tensors, lambda name: fetch(channel.broadcast(name))))
                finally:
                    channel.broadcast("")
            while not self.world.is_main and (name := channel.broadcast("")):
                fetch(name)
        return None
