"""Which ranks hold each parameter: all of them, one stage of a pipeline, or those that have its expert."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from runner.config.training import Training
from runner.parallel import experts
from runner.parallel.pipeline import assign_stages
from runner.parallel.shards import local
from runner.parallel.world import World


def replace_parameters(model: nn.Module, new: Callable[[Tensor], Tensor | None]) -> None:
    """One that is tied stays tied."""
    made = {id(old): new(old) for old in list(model.parameters())}
    wrapped = {
        key: values is not None and nn.Parameter(values, values.requires_grad) for key, values in made.items()
    }
    for module, name, old in list(_slots(model)):
        setattr(module, name, None if made[id(old)] is None else wrapped[id(old)])


def _slots(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            yield module, name, parameter


def _only(tensor: Tensor, recurse: bool = True) -> Iterator[Any]:
    yield from [tensor] if recurse else []


class Placement:
    """Takes from the model what this rank does not hold. Parameters keep the names of the whole model.

    One that several stages use, being tied or outside the plan, is at home in the first. That alone updates
    and saves it; the others hold copies.
    """

    def __init__(self, model: nn.Module, world: World, training: Training) -> None:
        """Collective."""
        self._model, self._stage = model, world.rank_along("pipeline")
        count, tensor = world.axes["pipeline"], world.axes["tensor"]
        ranks = np.arange(world.size).reshape(count, -1)
        # DDP cannot hold split layers, so beside them FSDP2 stands in for it, with shards of one.
        replicas = ranks.shape[1] // tensor if tensor > 1 and training.zero_stage == 0 else training.replicas
        self.stage = world.divide(ranks.reshape(count, replicas, -1, tensor)) or world
        self.stages = assign_stages(model, training) if count > 1 else {}
        stage_of = {inner: stage for module, stage in self.stages.items() for inner in module.modules()}
        self.away = {module for module, stage in stage_of.items() if stage != self._stage}
        self.own_buffers = {
            name
            for name, _ in model.named_buffers()
            if stage_of.get(model.get_submodule(name.rpartition(".")[0]), 0) == self._stage
        }
        names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        users = defaultdict[str, set[int]](set)
        for module, _, parameter in _slots(model):
            users[names[parameter]] |= {stage_of[module]} if module in stage_of else set(range(count))
        self._users = {name: tuple(sorted(stages)) for name, stages in users.items()}
        self._sharers = {
            stages: world.across(stages) for stages in sorted(set(self._users.values())) if stages[1:]
        }
        self.experts: list[nn.Module] = []
        self.expert_copies = self.stage
        if training.expert_parallel > 1:
            self._deal_experts(world, training.expert_parallel)
        self._take_away(world.device)
        self.names = {path: names[parameter] for path, parameter in model.named_parameters()}
        """From the paths in what is left of the model."""
        in_experts = {parameter for each in self.experts for parameter in each.parameters()}
        self.holders = {
            path: self.expert_copies if parameter in in_experts else self.stage
            for path, parameter in model.named_parameters()
        }

    def _take_away(self, device: torch.device) -> None:
        for module in self.away:
            # Modules are asked for their first parameter, to learn their type and device.
            if (first := next(module.parameters(), None)) is not None:
                stand_in = torch.empty(0, dtype=first.dtype, device=device)
                module.parameters = partial(_only, stand_in)  # type: ignore[method-assign]
        for module, name, _ in list(_slots(self._model)):
            if module in self.away:
                setattr(module, name, None)

    def _deal_experts(self, world: World, count: int) -> None:
        ranks = np.arange(world.size).reshape(world.axes["pipeline"], -1, count)
        exchange = cast(World, world.divide(ranks.reshape(-1, 1, count, 1)))
        self.expert_copies = cast(World, world.divide(ranks.swapaxes(1, 2).reshape(-1, 1, ranks.shape[1], 1)))
        for each in experts.find_experts(self._model, count):
            if each not in self.away:
                self.experts.append(each)
                for expert in experts.deal(each, exchange):
                    self.away.update(expert.modules())

    def held(self) -> dict[str, Tensor]:
        return {self.names[path]: parameter for path, parameter in self._model.named_parameters()}

    def is_home(self, name: str) -> bool:
        return self._users[name][0] == self._stage

    def _shared(self, held: Mapping[str, Tensor]) -> Iterator[tuple[World, list[Tensor]]]:
        """In the whole model's order: in a stage's own, a tied weight may come first or last."""
        for stages, world in self._sharers.items():
            if world:
                yield world, [held[n] for n, users in self._users.items() if users == stages and n in held]

    def refresh_copies(self, held: Mapping[str, Tensor]) -> None:
        for world, parameters in self._shared(held):
            world.broadcast(list(map(local, parameters)))

    def gather_gradients(self, held: Mapping[str, Tensor]) -> None:
        """From the wrapper's means, makes each gradient its share of the stage's mean, and brings it home."""
        parameters = (parameter for each in self.experts for parameter in each.parameters())
        if gradients := [local(parameter.grad) for parameter in parameters if parameter.grad is not None]:
            torch._foreach_mul_(gradients, self.expert_copies.size / self.stage.size)
        for world, shared in self._shared({name: p for name, p in held.items() if p.requires_grad}):
            for parameter in shared:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            world.add([local(parameter.grad) for parameter in shared])
            for parameter in shared if world.rank else ():
                parameter.grad = None
