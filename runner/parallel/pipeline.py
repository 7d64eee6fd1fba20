"""Pipeline parallelism: runs one rank's stages in the order that `schedule` lists.

`stage` makes the model run a single stage, and `link` sends activations and gradients between the ranks.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from runner.base.errors import InputError
from runner.parallel.buffers import RunningBuffers
from runner.parallel.devices import generator_states, restore_generators
from runner.parallel.link import KEY, Link, Output, tensors_of
from runner.parallel.placement import Placement
from runner.parallel.schedule import Action, Pass, Receive, Send, evaluation_schedule, training_schedule
from runner.parallel.stage import EndOfStage, Stages
from runner.parallel.stage_states import StageStates
from runner.parallel.world import World


@dataclass
class _InFlight:
    """Holds what a stage keeps of one micro-batch between its forward and backward passes."""

    inputs: list[Tensor]
    """The activations from the previous stage that need a gradient."""
    outputs: list[Tensor] = field(default_factory=list)
    """The activations for the next stage that need a gradient."""
    loss: Tensor | None = None
    """On the last stage, the loss. Else a zero, with which all ranks of the stage start a backward pass."""

    def backward(
        self, received: list[Output], run: Callable[[list[Tensor], list[Tensor]], None], scale: float
    ) -> list[Output]:
        """Runs a backward pass from the loss and the `received` gradients. Returns those of the `inputs`."""
        tensors, gradients = [], []
        assert self.loss is not None
        if self.loss.requires_grad:
            tensors.append(self.loss)
            gradients.append(torch.full_like(self.loss, scale))
        for tensor, gradient in zip(self.outputs, received[0].leaves if received else (), strict=True):
            if gradient is not None:
                tensors.append(tensor)
                gradients.append(gradient)
        if tensors:
            run(tensors, gradients)
        return [Output("", [tensor.grad for tensor in self.inputs])]


def _copy_data(leaf: Any) -> Any:
    if isinstance(leaf, nn.Module) or inspect.isroutine(leaf):
        return leaf
    return leaf.clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf)


class Pipeline:
    """Runs this rank's stages of `model`, from which `placement` has removed the other ranks' parameters.

    All ranks must create it, and call its methods together.
    """

    def __init__(self, model: nn.Module, placement: Placement, buffers: RunningBuffers, world: World) -> None:
        mesh = self._mesh = world.mesh
        self._device = world.device
        self._links: dict[int, Link] = {}
        """The link to each pipeline rank that holds a neighbouring stage."""
        for pair in mesh.linked_pairs():
            if ends := world.subworld(mesh.across_stages(pair)):
                self._links[pair[1 - ends.rank]] = Link(ends)
        everyone = cast(World, world.subworld(mesh.along("pipeline")))
        self._to_all = Link(everyone)
        self._is_trainable = everyone.host.gather(any(p.requires_grad for p in model.parameters()))
        """For each pipeline rank, whether it has a weight that trains."""
        self._stages = Stages(model, placement.stages, placement.model_hooks, world)
        self._states = StageStates(model, buffers, mesh.own_stages)
        self._in_training: Callable[[Callable[[], Any]], Any] | None = None
        """Takes the model's calls while a forward pass of training is running."""

    def _carry_out(
        self, actions: Sequence[Action], run: Callable[[Pass, list[Output]], list[Output]]
    ) -> None:
        """Carries out `actions`. `run` takes a pass and the message for it, and returns its own message."""
        received: dict[Pass, list[Output]] = {}
        message: list[Output] = []
        with self._states.apart() as switch_to:
            for action in actions:
                if isinstance(action, Receive):
                    received[action.needed_by] = self._links[action.peer].receive()
                elif isinstance(action, Send):
                    self._links[action.peer].send(message)
                    message = []
                else:
                    self._stages.current = action.stage
                    switch_to(action.stage)
                    message = run(action, received.pop(action, []))
        for link in self._links.values():
            link.finish()

    def own_copy(self, inputs: Any) -> Any:
        """Returns `inputs` for a pass to change: a copy, if a later stage of this rank needs them too."""
        return inputs if self._stages.current == self._mesh.own_stages[-1] else tree_map(_copy_data, inputs)

    def call(self, model: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Runs this rank's part of one call of `model`.

        Outside training, the call passes through all stages, and every rank returns the model's output. In
        training it runs one stage, and only the last stage returns. The others raise `EndOfStage`, which
        skips the rest of the task's loss function.
        """
        if self._in_training:
            return self._in_training(partial(model, *arguments, **keywords))
        generators = generator_states(self._device) if self._mesh.chunks > 1 else {}
        result: list[Output] = []

        def run(each: Pass, received: list[Output]) -> list[Output]:
            restore_generators(self._device, generators)
            given, named = self.own_copy((arguments, keywords))
            value, message = self._stages.call(partial(model, *given, **named), received, runs_backward=False)
            if self._stages.is_last:
                result.append(Output.of("the model", value))
            return message

        self._carry_out(evaluation_schedule(self._mesh), run)
        if result:
            self._to_all.send(result)
            self._to_all.finish()
        (output,) = result or self._to_all.receive(self._mesh.holder_of(self._mesh.num_stages - 1))
        return output.value()

    def run(
        self,
        num_micro_batches: int,
        forward: Callable[[int], Tensor],
        backward: Callable[[bool, list[Tensor], list[Tensor]], None],
        loss_scale: float,
    ) -> None:
        """Runs the passes of one update.

        `forward(index)` returns a micro-batch's loss, and is called once for each stage of this rank.
        `backward(is_last, tensors, gradients)` does what `torch.autograd.backward` does, and is told whether
        it is this rank's last pass of the update. `loss_scale` is the gradient with which a loss starts.
        """
        actions = training_schedule(self._mesh, num_micro_batches)
        last = next(action for action in reversed(actions) if isinstance(action, Pass))
        in_flight: dict[tuple[int, int], _InFlight] = {}

        def run(each: Pass, received: list[Output]) -> list[Output]:
            key = each.stage, each.micro_batch
            if each.is_backward:
                return in_flight.pop(key).backward(received, partial(backward, each == last), loss_scale)
            in_flight[key], message = self._forward(partial(forward, each.micro_batch), received)
            return message

        self._carry_out(actions, run)

    def _forward(self, loss: Callable[[], Tensor], received: list[Output]) -> tuple[_InFlight, list[Output]]:
        """Runs a forward pass of the current stage. It also returns the message for the next stage."""
        micro_batch = _InFlight([tensor for tensor in tensors_of(received) if tensor.requires_grad])
        messages: list[list[Output]] = []
        # Under FSDP2 the ranks of a stage must agree on this, so it cannot depend on their micro-batches.
        runs_backward = any(self._is_trainable[: self._stages.current + 1])

        def call(model: Callable[[], Any]) -> Any:
            if messages:
                raise InputError(
                    f"{KEY}: this loss calls the model several times for one micro-batch, and a pipeline "
                    "needs one call. Join the calls, or train without a pipeline."
                )
            value, message = self._stages.call(model, received, runs_backward)
            messages.append(message)
            if self._stages.is_last:
                return value
            micro_batch.loss, activations = value
            micro_batch.outputs = [tensor for tensor in activations if tensor.requires_grad]
            raise EndOfStage

        self._in_training = call
        try:
            with suppress(EndOfStage):
                micro_batch.loss = loss()
        finally:
            self._in_training = None
        if not messages:
            raise InputError(
                f"{KEY}: this loss has not called the model, and a pipeline needs one call for each "
                "micro-batch. Call the model even where the loss is zero."
            )
        return micro_batch, messages[0]
