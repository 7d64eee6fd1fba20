"""Runs one stage of a pipeline within a model whose `forward` is not changed for it.

The model's `pipeline_plan` names the *planned modules* in the order of their calls, and each stage gets some
consecutive ones. Every stage calls the model's whole `forward`, in which

- a planned module of an earlier stage returns the output that it had there, and that was sent along;
- a planned module of this stage runs as usual;
- the first planned module of a later stage ends the call.

So any code between the planned modules, such as skip connections, masks and dropout, runs as in one process.
A micro-batch may skip planned modules, even all of a stage. A stage sends only the outputs that this code, or
a later planned module, can still use (see `activations`).
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial, update_wrapper
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from runner.base.errors import InputError
from runner.config.options import OptionError
from runner.config.training import Training
from runner.parallel import plans
from runner.parallel.activations import Usage, unwatched, watch
from runner.parallel.devices import generator_states, restore_generators
from runner.parallel.link import KEY, Output, tensors_of
from runner.parallel.world import World


def assign_stages(model: nn.Module, training: Training) -> dict[nn.Module, int]:
    """Returns the stage of each planned module, by `training.pipeline_split` or else by parameter count."""
    ranks, chunks, lengths = training.pipeline_parallel, training.pipeline_chunks, training.pipeline_split
    num_stages, modules = ranks * chunks, list(plans.declared_in(model, "pipeline_plan"))
    if len(modules) < ranks:
        problem = f"its pipeline_plan has {len(modules)} modules" if modules else "it has no pipeline_plan"
        cure = "Use fewer stages, or give the model a pipeline_plan with at least one module for each."
        raise OptionError(KEY, ranks, f"the model cannot be cut into {ranks} stages: {problem}. {cure}")
    if len(modules) < num_stages:
        problem = f"the model's pipeline_plan has {len(modules)} modules for {num_stages} stages."
        raise OptionError(
            "training.pipeline_chunks", chunks, f"{problem} Use at most {len(modules) // ranks}."
        )
    if any(inner in modules for module in modules for inner in list(module.modules())[1:]):
        problem = "one module of the model's pipeline_plan lies inside another. Name only one of the two."
        raise OptionError(KEY, ranks, problem)
    if lengths and sum(lengths) != len(modules):
        raise OptionError(
            "training.pipeline_split",
            lengths,
            f"must add up to the {len(modules)} modules of the pipeline_plan.",
        )
    stages = np.repeat(range(num_stages), lengths or _balanced_lengths(modules, num_stages))
    return dict(zip(modules, stages.tolist(), strict=True))


def _balanced_lengths(modules: Sequence[nn.Module], num_stages: int) -> list[int]:
    """Returns how many modules each stage gets: at least one, with about equally many weights in all."""
    weights = np.cumsum([sum(p.numel() for p in module.parameters()) for module in modules])
    ends = [0]
    for stage in range(1, num_stages):
        nearest = int(np.abs(weights - weights[-1] * stage / num_stages).argmin()) + 1
        ends.append(min(max(nearest, ends[-1] + 1), len(modules) - num_stages + stage))
    return np.diff([*ends, len(modules)]).tolist()


class EndOfStage(BaseException):
    """Ends a call where the stage's part ends. A model's `except Exception` must not catch it."""


class Stages:
    """Hooks into `model`, so that `call` runs any one of this rank's stages.

    `planned` has the stage of each planned module. `model_hooks` has the ids of its forward hooks that count
    as code between the planned modules.
    """

    def __init__(
        self,
        model: nn.Module,
        planned: Mapping[nn.Module, int],
        model_hooks: Mapping[nn.Module, Sequence[int]],
        world: World,
    ) -> None:
        self._device, self._last = world.device, world.mesh.num_stages - 1
        self.current = world.mesh.own_stages[0]
        """The stage that a call of the model runs."""
        self._received: deque[Output] = deque()
        """The outputs of earlier stages that the current call has not yet reached."""
        self._outputs: list[Output] = []
        """The outputs of the planned modules that the current call has passed, for the next stage."""
        self._watched: list[tuple[Usage, Output, int]] = []
        """The use of each leaf of `_outputs` that may still be dropped, with its output and its index."""
        self._generators: dict[str, Any] = {}
        """The generators' states when the latest planned module of this stage began."""
        self._runs_backward = False
        names = {module: name for name, module in model.named_modules()}
        for module, stage in planned.items():
            if stage < self._last:
                self._make_replayable(module, names[module], stage, model_hooks[module])
            module.register_forward_pre_hook(partial(self._on_enter, stage), prepend=True, with_kwargs=True)
            for hook in model_hooks[module]:  # Each stage runs them, so they must not change what is sent.
                cast(Any, module._forward_hooks).move_to_end(hook)
        model.forward = partial(self._forward_to_end_of_stage, model.forward)

    @property
    def is_last(self) -> bool:
        """Whether the `current` stage is the last of the pipeline."""
        return self.current == self._last

    def _make_replayable(self, module: nn.Module, name: str, stage: int, model_hooks: Sequence[int]) -> None:
        """Makes `module` record its output in its own stage, and only return that output in later ones.

        Its other hooks gather, split or prepare its inputs and weights, as those of FSDP2, tensor parallelism
        and weight_norm do. They run in its own stage alone, even if this rank holds a later one too.
        """

        def choose(own: Callable[..., Any], replay: Any, /, *arguments: Any, **keywords: Any) -> Any:
            return replay() if stage < self.current else own(*arguments, **keywords)

        module.register_forward_hook(partial(self._record, name))
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in hooks.keys() - model_hooks:
                hooks[key] = partial(choose, hooks[key], lambda: None)
        forward = partial(choose, module.forward, partial(self._replay, name))
        module.forward = update_wrapper(forward, module.forward)  # A model may inspect its signature.

    def _on_enter(self, stage: int, module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
        """Runs before each planned module, and ends the call if the module belongs to a later stage.

        It also drops the outputs that are of no further use, which keeps messages small.
        """
        watched, self._watched = self._watched, []
        for usage, output, index in watched:
            if usage.is_unneeded:
                output.drop(index)
            elif not usage.is_read:
                self._watched.append((usage, output, index))
        if stage > self.current:
            raise EndOfStage
        if stage == self.current and not self.is_last:
            self._generators = generator_states(self._device)
        return unwatched(arguments), {name: unwatched(value) for name, value in keywords.items()}

    def _record(self, name: str, module: nn.Module, inputs: object, value: Any) -> Any:
        """Keeps the output of one of this stage's planned modules for the next stage."""
        output = Output.of(name, value)
        states = generator_states(self._device)
        output.generators = {kind: state for kind, state in states.items() if state != self._generators[kind]}
        return self._hand_over(output, output.cloned())

    def _replay(self, name: str) -> Any:
        """Replaces the `forward` of an earlier stage's module, and returns the output that it had there."""
        if not self._received or self._received[0].name != name:
            raise InputError(
                f"{KEY}: the model calls {name} out of the order of its pipeline_plan. List the modules in "
                "the order of their calls, and leave out one that is called again later."
            )
        output = self._received.popleft()
        restore_generators(self._device, output.generators)
        return output.cloned().value() if self.is_last else self._hand_over(output.cloned(), output)

    def _hand_over(self, output: Output, kept: Output) -> Any:
        """Returns the value of `output` for the model, and watches whether its copy `kept` must be sent."""
        self._outputs.append(kept)
        for index, leaf in enumerate(output.leaves):
            if type(leaf) is Tensor and leaf.is_floating_point() and index not in output.dropped:
                output.leaves[index], usage = watch(leaf)
                self._watched.append((usage, kept, index))
        return output.value()

    def _forward_to_end_of_stage(
        self, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any
    ) -> Any:
        """Replaces the model's `forward`. Before the last stage, it returns a zero and the tensors to send.

        `EndOfStage` is caught here, inside the model's hooks, because FSDP2 needs a call that returns: it
        attaches its backward pass to the returned tensors.
        """
        if self.is_last:
            return forward(*arguments, **keywords)
        with suppress(EndOfStage):
            forward(*arguments, **keywords)
        zero = torch.zeros((), device=self._device, requires_grad=self._runs_backward).clone()
        return zero, tensors_of(self._outputs)

    def call(
        self, model: Callable[[], Any], received: Sequence[Output], runs_backward: bool
    ) -> tuple[Any, list[Output]]:
        """Runs the `current` stage's part of `model()`, given the message from the stage before.

        It returns the model's result and the message for the next stage. Before the last stage, that result
        is a zero and the message's tensors. The zero needs a gradient if the stage `runs_backward`.
        """
        self._received, self._outputs, self._watched = deque(received), [], []
        self._runs_backward = runs_backward
        value = model()
        message, self._outputs, self._watched = self._outputs, [], []
        return value, message
