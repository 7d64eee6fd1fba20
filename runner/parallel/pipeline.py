"""Runs a model in stages, without code of the model's own.

Each stage makes the whole call. A planned module of an earlier stage returns what it returned there, and the
first one of a later stage ends the call. So whatever lies between the modules is computed as in one process.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten, treespec_dumps, treespec_loads

from runner.base.errors import InputError
from runner.config.options import OptionError
from runner.config.training import Training
from runner.parallel import plans
from runner.parallel.world import World

_KEY = "training.pipeline_parallel"


def assign_stages(model: nn.Module, training: Training) -> dict[nn.Module, int]:
    """The stage of each planned module."""
    count, lengths = training.pipeline_parallel, training.pipeline_split
    modules = list(dict(plans.declared_in(model, "pipeline_plan")))
    if len(modules) < count:
        problem = f"its pipeline_plan has {len(modules)} modules" if modules else "it has no pipeline_plan"
        raise OptionError(_KEY, count, f"the model cannot be cut so often: {problem}.")
    if any(inner in modules for module in modules for inner in list(module.modules())[1:]):
        raise OptionError(_KEY, count, "one module of the model's pipeline_plan lies inside another.")
    if lengths and sum(lengths) != len(modules):
        raise OptionError(
            "training.pipeline_split", lengths, f"must add up to the plan's {len(modules)} modules."
        )
    if not lengths:
        weights, ends = np.cumsum([sum(p.numel() for p in module.parameters()) for module in modules]), [0]
        for stage in range(1, count):
            nearest = int(np.abs(weights - weights[-1] * stage / count).argmin()) + 1
            ends.append(min(max(nearest, ends[-1] + 1), len(modules) - count + stage))
        lengths = np.diff([*ends, len(modules)]).tolist()
    return dict(zip(modules, np.repeat(range(count), lengths).tolist(), strict=True))


@dataclass
class _Output:
    """What a planned module returned."""

    name: str
    spec: str
    leaves: list[Any]
    is_chained: bool = False
    """Whether the module's first input was the first output of the one before."""
    is_spent: bool = False
    """Whether its first tensor only fed a chain of modules. It is not sent, and NaN stands in for it."""

    @classmethod
    def of(cls, name: str, output: Any) -> "_Output":
        leaves, spec = tree_flatten(output)
        if odd := [leaf for leaf in leaves if not isinstance(leaf, Tensor | int | float | str | None)]:
            raise InputError(f"{_KEY}: {name} returns a {type(odd[0]).__name__}, which cannot be sent.")
        return cls(name, treespec_dumps(spec), leaves)

    def value(self) -> Any:
        return tree_unflatten(self.leaves, treespec_loads(self.spec))

    def sent(self) -> list[Tensor]:
        return _tensors(self.leaves)[self.is_spent :]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _copies(leaves: list[Any]) -> list[Any]:
    """The model may go on to change an output in place."""
    return [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def _send(
    world: World, source: int, outputs: Sequence[_Output] = (), tensors: Sequence[Tensor] = ()
) -> list[_Output]:
    """A broadcast, which every backend has. Shapes go between the hosts, so each micro-batch has its own."""

    def described(leaf: Any) -> Any:
        return (tuple(leaf.shape), leaf.dtype, leaf.requires_grad) if isinstance(leaf, Tensor) else leaf

    def blank(leaf: Any) -> Any:
        is_tensor = isinstance(leaf, tuple)
        return (
            torch.empty(leaf[0], dtype=leaf[1], device=world.device, requires_grad=leaf[2])
            if is_tensor
            else leaf
        )

    header: list[Any] = [vars(output) | {"leaves": list(map(described, output.leaves))} for output in outputs]
    header = world.host.broadcast(header, source)
    if world.rank != source:
        outputs = [_Output(**entry | {"leaves": list(map(blank, entry["leaves"]))}) for entry in header]
        tensors = [tensor for output in outputs for tensor in output.sent()]
        for output in outputs:
            if output.is_spent:
                _spend(output)
    world.broadcast(tensors, source)
    return list(outputs)


def _spend(output: _Output) -> None:
    place, tensor = next((at, leaf) for at, leaf in enumerate(output.leaves) if isinstance(leaf, Tensor))
    if tensor.is_floating_point():
        output.leaves[place], output.is_spent = tensor.new_full((), torch.nan).expand(tensor.shape), True


class _Cut(BaseException):
    """Ends a call where this stage's part ends. A model's `except Exception` must not catch it."""


@dataclass
class _Pass:
    """One micro-batch on this stage, between its forward and backward passes."""

    inputs: list[Tensor]
    """Those from the stage before that need a gradient."""
    outputs: list[Tensor] = field(default_factory=list)
    """The same for the next stage."""
    loss: Tensor | None = None
    """Before the last stage, a zero that takes a stage with weights to train through its backward pass."""


class Pipeline:
    def __init__(self, model: nn.Module, stages: Mapping[nn.Module, int], world: World) -> None:
        """`model` is laid out already. Collective."""
        self._world, self._stage, count = world, world.rank_along("pipeline"), world.axes["pipeline"]
        links = [None, *(world.across((stage, stage + 1)) for stage in range(count - 1)), None]
        self._before, self._after, self._all = (
            *links[self._stage : self._stage + 2],
            world.across(range(count)),
        )
        self._trains = any(parameter.requires_grad for parameter in model.parameters())
        self._waiting, self._outputs = deque[_Output](), list[_Output]()
        self._latest: Tensor | None = None
        self._is_chained = False
        self._pass: _Pass | None = None
        self._num_calls = 0
        names = {module: name for name, module in model.named_modules()}
        for module, stage in stages.items():
            module.register_forward_pre_hook(partial(self._enter, stage), prepend=True, with_kwargs=True)
            if stage < self._stage:
                module.forward = partial(self._replay, names[module])
            elif self._after:
                module.register_forward_hook(partial(self._note, names[module]))
        model.forward = partial(self._up_to_the_cut, model.forward)

    def _enter(self, stage: int, module: nn.Module, *inputs: Any) -> None:
        self._is_chained = any(tensor is self._latest for tensor in _tensors(inputs)[:1])
        if self._is_chained and len(self._outputs) > 1 and self._outputs[-1].is_chained:
            _spend(self._outputs[-2])
        if stage > self._stage:
            raise _Cut

    def _note(self, name: str, module: nn.Module, inputs: object, value: Any) -> None:
        output = _Output.of(name, value)
        self._latest = next(iter(_tensors(output.leaves)), None)
        self._outputs.append(_Output(name, output.spec, _copies(output.leaves), self._is_chained))

    def _replay(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        if not self._waiting or (output := self._waiting.popleft()).name != name:
            raise InputError(f"{_KEY}: the model calls {name} out of the order of its pipeline_plan.")
        self._outputs.append(output)
        value = _Output(name, output.spec, _copies(output.leaves)).value()
        self._latest = next(iter(_tensors(value)), None)
        return value

    def _up_to_the_cut(self, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """FSDP2 sees a call that returns, and hooks its backward pass to what is returned."""
        self._outputs, self._latest = [], None
        try:
            value = forward(*arguments, **keywords)
        except _Cut:
            zero = torch.zeros((), device=self._world.device, requires_grad=self._trains).clone()
            return zero, [tensor for output in self._outputs for tensor in output.sent()]
        if self._after:
            raise InputError(f"{_KEY}: the model has called no module of the stages after {self._stage}.")
        return value

    def _receive(self) -> list[Tensor]:
        self._waiting = deque(_send(self._before, 0) if self._before else ())
        return [tensor for output in self._waiting for tensor in output.sent() if tensor.requires_grad]

    def call(self, model: Callable[[], Any]) -> Any:
        """Outside training, every stage gets the output."""
        self._num_calls += 1
        if not self._pass:
            self._receive()
        elif self._num_calls > 1:
            raise InputError(
                f"{_KEY}: this loss calls the model several times, and a pipeline needs one call."
            )
        value = model()
        if self._after:
            _send(self._after, 0, self._outputs, value[1])
        self._outputs, self._latest = [], None
        if self._pass and self._after:
            self._pass.loss, self._pass.outputs = value[0], [t for t in value[1] if t.requires_grad]
            raise _Cut
        if self._pass:
            return value
        assert self._all is not None
        outputs = [] if self._after else [_Output.of("the model", value)]
        return _send(self._all, self._all.size - 1, outputs, _tensors(value))[0].value()

    def run(
        self,
        count: int,
        forward: Callable[[int], Tensor],
        backward: Callable[[int, list[Tensor], list[Tensor]], None],
        scale: float,
    ) -> None:
        """One forward, one backward, over `count` micro-batches.

        Both ends of a link take its messages in one order, so a send may block.
        """
        lead, passes = min(self._world.axes["pipeline"] - 1 - self._stage, count), deque[_Pass]()
        inputs = self._receive()
        for tick in range(count + lead):
            if tick < count:
                passes.append(self._forward(_Pass(inputs), partial(forward, tick)))
            done = passes.popleft() if tick >= lead else None
            if done:
                self._backward(done, partial(backward, tick - lead), scale)
            if tick + 1 < count:
                inputs = self._receive()
            if done and done.inputs and self._before:
                gradients = [tensor.grad for tensor in done.inputs]
                _send(self._before, 1, [_Output("", "", gradients)], _tensors(gradients))

    def _forward(self, current: _Pass, loss: Callable[[], Tensor]) -> _Pass:
        self._pass, self._num_calls = current, 0
        try:
            current.loss = loss()
        except _Cut:
            pass
        finally:
            self._pass = None
        return current

    def _backward(
        self, done: _Pass, backward: Callable[[list[Tensor], list[Tensor]], None], scale: float
    ) -> None:
        assert done.loss is not None
        pairs = [(done.loss, torch.full_like(done.loss, scale))] if done.loss.requires_grad else []
        if done.outputs and self._after:
            pairs += zip(done.outputs, _send(self._after, 1)[0].leaves, strict=True)
        if pairs := [pair for pair in pairs if pair[1] is not None]:
            backward([tensor for tensor, _ in pairs], [gradient for _, gradient in pairs])
