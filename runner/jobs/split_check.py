"""Checks before training that a custom model, split over the ranks, computes what the plain model does.

Rank 0 builds the model a second time, unsplit, and gives it the run's weights. Both models then make the same
passes over a few training samples. Their outputs, losses, gradient norms and buffers must agree to rounding.
Slices of tokens have other outputs than whole samples, so their losses and counts must add up instead.
"""

import copy
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.base.errors import InputError, RunError, known_cause
from runner.base.heartbeat import beat
from runner.config.training import SINGLE_PROCESS, Training
from runner.contracts import Batch, MicroBatch, Recipe, Task, named_tensors
from runner.contracts.losses import LossCall, answering_update_sums, batch_losses, intercepting_losses
from runner.data.loader import RankBatch
from runner.engine.seeding import seed_everything
from runner.jobs import models
from runner.jobs.context import Context
from runner.jobs.encoder_check import check_encoder
from runner.jobs.probing import (
    describe_error,
    few_ids,
    real_tensors,
    request_for,
    restoring_state,
    running_eagerly,
    spaced_entries,
)
from runner.jobs.workload import Workload
from runner.parallel.devices import generator_states
from runner.parallel.model import ShardedModel
from runner.parallel.parallelize import AUTOCAST, is_partitioned
from runner.parallel.streaming import StreamedWeights
from runner.parallel.transfer import move
from runner.parallel.world import World
from runner.store.model_file import foreign_target, load_weights

log = logging.getLogger(__name__)

_MAX_BYTES = 1 << 29
"""Rank 0 holds at most about this much of the plain model's weights. It fetches the rest when needed."""
_MAX_SAMPLES = 3
_LAYOUT_KEYS = (*SINGLE_PROCESS, "zero_stage", "blocks", "activation_checkpointing")
_CURES = {
    "pipeline_parallel": (
        "A module of the pipeline_plan may pass results on only by returning them, and no other code may "
        "read its weights. Take such a module out of the plan."
    ),
    "tensor_parallel": (
        "In the tensor_plan, each column layer must lead to a row layer. The code between them must not mix "
        "their features, and a module with weights there must be marked 'between'."
    ),
    "context_parallel": (
        "The context_plan must 'sum' whatever adds up the points, and 'join' them before any other code "
        "that combines points. In a Sliceable model, tokens may meet only through the exchange, and the "
        "task's sums and counts over the slices must add up."
    ),
    "expert_parallel": (
        "A list of the expert_plan must treat each token by itself, and no other code may use its experts."
    ),
    "encoder_parallel": (
        "The module of the encoder_plan may get data only as arguments, and pass results on only by "
        "returning them."
    ),
}
_SHARDING_CURE = (
    "The model must reach each trainable weight through its module, and not through a list of its own. "
    "Only a block's own forward may read the block's weights. A model that differentiates in its forward "
    "pass can have no plans, and needs repeated_blocks = None."
)

Values = dict[str, tuple[tuple[int, ...], Tensor]]
"""The shape and some entries of each thing that a pass has computed, by a description of the thing."""


@dataclass(frozen=True)
class _Pass:
    """One pass of a task's loss over a micro-batch."""

    task: Task
    micro_batch: MicroBatch
    own: MicroBatch
    """What this rank runs: its slice of `micro_batch`, or all of it."""
    is_training: bool
    has_gradients: bool

    @property
    def is_without_dropout(self) -> bool:
        """Whether it takes gradients in evaluation mode, in place of a training pass that is random."""
        return self.has_gradients and not self.is_training


def check_split_model(
    context: Context,
    workload: Workload,
    model: ShardedModel,
    recipe: Recipe,
    is_first_start: bool,
    will_train: bool = True,
) -> None:
    """Raises an `InputError` if splitting a custom model has changed what it computes.

    A run that continues, or is evaluated, is checked only if it is split in another way than at its first
    start. Unless it `will_train`, no gradients are compared. The model is left as it was. All ranks must
    call it.
    """
    world, training = context.world, context.settings.training
    with_images = {}
    if training.encoder_parallel and will_train:
        with_images = check_encoder(context, workload, model, makes_passes=not foreign_target(recipe))
    shares_samples = world.mesh.context * max(world.mesh.slice_counts(training.context_parallel)) > 1
    is_split = is_partitioned(world, training) or shares_samples or training.encoder_parallel
    if not is_split or not foreign_target(recipe):
        return
    if not is_first_start and not world.no_timeout.on_main(partial(_has_new_layout, context)):
        return
    passes = [
        each for each in _passes(context, workload, with_images) if will_train or not each.has_gradients
    ]
    plain: list[tuple[Values, bool] | str | None] = []

    def run_plain(weights: Mapping[str, Tensor]) -> None:
        module, streaming = _plain_model(context, workload, model, recipe, weights)
        for each in passes:
            is_needed = not each.is_without_dropout or (isinstance(plain[-1], tuple) and plain[-1][1])
            plain.append(_run_plain(context, module, streaming, each) if is_needed else None)

    with running_eagerly(training):
        model.call_with_full_weights(run_plain)
        for each, result in zip(passes, world.no_timeout.broadcast(plain), strict=True):
            if isinstance(result, str):
                log.warning("The split model is not fully checked. The plain one failed with %s", result)
            if not isinstance(result, tuple):
                continue
            expected, is_random = result
            found = _run_split(context, model, each)
            if each.own.num_slices > 1:
                found = _added_over_slices(found, each.own.num_slices, world)
            with world.host.failing_together():
                if (difference := _difference(found, expected, _tolerance(training))) and not is_random:
                    raise _refusal(training, difference)


def _added_over_slices(found: Values, num_slices: int, world: World) -> Values:
    """Returns `found` with the sums of whole samples. All ranks must call it."""
    parts = world.host.gather(
        {n: x for n, (_, x) in found.items() if n.startswith(("the loss", "the count"))}
    )
    for name in found.keys() & parts[world.rank].keys():
        # Each slice occurs equally often among the ranks that have computed the loss.
        mean = torch.stack([part[name] for part in parts if name in part]).mean(0)
        found[name] = found[name][0], num_slices * mean
    return found


def _has_new_layout(context: Context) -> bool:
    then, now = context.directory.config["training"], context.settings.training.as_dict()
    is_same = context.directory.provenance.get("processes") == context.world.size
    return not is_same or any(then.get(key) != now[key] for key in _LAYOUT_KEYS)


def _splits_draws(training: Training) -> bool:
    """Returns whether dropout sees only a part of a tensor, and so cannot draw the plain model's masks."""
    keys = ("tensor_parallel", "context_parallel", "expert_parallel", "encoder_parallel")
    return any(getattr(training, key) != SINGLE_PROCESS[key] for key in keys)


def _passes(context: Context, workload: Workload, first_ids: Mapping[str, list[int]]) -> Iterator[_Pass]:
    """Yields the passes for each data set. All ranks get the same samples, so batch statistics agree."""
    loader = workload.loader(context)
    tokens, count = (
        loader.splitter.micro_batch_tokens or loader.batch_tokens,
        max(loader.splitter.slice_counts),
    )
    # The slices and the whole micro-batch have the same samples, since a group has `count` times the room.
    splitter = replace(loader.splitter, num_ranks=count, micro_batch_tokens=tokens, slice_counts=(count,))
    sliced = replace(loader, splitter=splitter, rank=loader.rank % count, workers=0, pin_memory=False)
    splitter = replace(splitter, num_ranks=1, micro_batch_tokens=tokens and tokens * count, slice_counts=(1,))
    loader = replace(sliced, splitter=splitter, rank=0)
    for data in loader.data_with("train"):
        per_rank = math.ceil((data.batch_size or loader.batch_size) / (context.world.mesh.data // count))
        ids = few_ids(data.splits["train"].source, min(_MAX_SAMPLES, per_rank))
        ids = list(dict.fromkeys([*first_ids.get(data.name, []), *ids]))[: len(ids)]
        request = request_for(data, ids)
        with context.world.no_timeout.failing_together():
            whole = RankBatch(request, data, loader[request]).micro_batches[0]
            own = RankBatch(request, data, sliced[request], count).micro_batches[0] if count > 1 else whole
        yield _Pass(data.task, whole, own, is_training=False, has_gradients=False)
        yield _Pass(data.task, whole, own, is_training=True, has_gradients=True)
        yield _Pass(data.task, whole, own, is_training=False, has_gradients=True)


def _plain_model(
    context: Context, workload: Workload, model: ShardedModel, recipe: Recipe, weights: Mapping[str, Tensor]
) -> tuple[nn.Module, Callable[[], AbstractContextManager[Any]]]:
    """Returns the unsplit model with `weights` on this rank's device, and the context to run it in."""
    fits = sum(tensor.nbytes for tensor in model.meta_tensors.values()) <= _MAX_BYTES
    module, deferred = models.build_alone(context, workload.members, recipe, is_whole=fits)
    models.hold_layers_still(module.train(), context.settings.training)
    if fits:
        load_weights(named_tensors(module), weights)
        return module, nullcontext
    deferred.restore_held(except_for=module.parameters())
    for name, buffer in module.named_buffers():
        buffer.data = (weights.get(name, buffer)).to(context.world.device, copy=True)
    return module, StreamedWeights(module, weights, context.world.device, _MAX_BYTES).streaming


@contextmanager
def _set_up_for(each: _Pass, module: nn.Module) -> Iterator[None]:
    """Sets the module's mode for one pass, and afterwards undoes changes to its buffers and attributes."""
    # In evaluation mode, cuDNN's recurrent layers have no backward pass.
    without_cudnn = torch.backends.cudnn.flags(enabled=False) if each.is_without_dropout else nullcontext()
    with restoring_state(module), without_cudnn:
        if not each.is_training:
            module.eval()
        yield


def _stand_in_losses(call: LossCall) -> Tensor:
    """Takes the place of the user's loss, which on so few samples may be zero, as a contrastive one is."""
    errors = []
    for tensor in real_tensors(call.prediction):
        targets = torch.arange(tensor.numel(), device=tensor.device).cos()
        errors.append((tensor.flatten().nan_to_num(0, 0, 0) - targets).abs().square().sum().double())
    return torch.stack(errors).sum().expand(call.rows) if errors else batch_losses(call)


class _Recorder:
    """Computes the loss of one pass with `model`, and keeps what is to be compared in `values`."""

    def __init__(self, each: _Pass, model: Callable[..., Any], device: torch.device) -> None:
        self._pass, self._model, self._device = each, model, device
        self._generators: dict[str, Any] = {}
        self.values: Values = {}
        self.is_random = False
        """Whether torch has drawn random numbers in the model's call, or after it."""

    def loss(self, batch: Batch) -> Tensor:
        """Returns the sum of the task's loss terms."""
        seed_everything(self._device, 0)
        # Over slices, neither the stand-in nor a product with a micro-batch's own sum would add up.
        is_sliced = self._pass.own.num_slices > 1
        with answering_update_sums(torch.ones_like) if is_sliced else intercepting_losses(_stand_in_losses):
            sums = self._pass.task.loss_sums(self._call, batch)
        now = generator_states(self._device)
        self.is_random = any(now.get(kind) != self._generators.get(kind) for kind in ("host", "device"))
        self.keep({f"the loss term {term}": total for term, total in sums.items()})
        return torch.stack([total.double().sum() for total in sums.values()]).sum()

    def _call(self, *arguments: Any, **keywords: Any) -> Any:
        self._generators = self._generators or generator_states(self._device)
        output = self._model(*arguments, **keywords)
        for tensor in real_tensors(output) if self._pass.own.num_slices == 1 else ():
            self.keep({f"output {len(self.values)}": tensor})
        return output

    def keep(self, tensors: Mapping[str, Tensor]) -> None:
        """Keeps the shape of each tensor, and evenly spaced entries."""
        for name, tensor in tensors.items():
            self.values[name] = tuple(tensor.shape), spaced_entries(tensor)

    def keep_state(self, ran: MicroBatch, norms: Mapping[str, float], buffers: Mapping[str, Tensor]) -> None:
        """Keeps the counts, the norm of each trainable weight's gradient, and the buffers after the pass."""
        terms = self._pass.micro_batch.counts
        numbers = {f"the count of {term}": float(ran.counts.get(term, 0)) for term in terms}
        numbers |= {f"the gradient of {name}": norm for name, norm in norms.items()}
        self.keep({name: torch.tensor(number, dtype=torch.float64) for name, number in numbers.items()})
        self.keep({f"the buffer {name}": buffer for name, buffer in buffers.items()})


def _run_plain(
    context: Context, module: nn.Module, streaming: Callable[[], AbstractContextManager[Any]], each: _Pass
) -> tuple[Values, bool] | str:
    """Returns the plain model's values, and whether chance may excuse a difference.

    If the pass fails, as it does where one device lacks the memory, it returns the error as text.
    """
    training, device = context.settings.training, context.world.device
    dtype = AUTOCAST.get(training.precision)

    def call(*arguments: Any, **keywords: Any) -> Any:
        with torch.autocast(device.type, dtype) if dtype else nullcontext():
            return module(*arguments, **keywords)

    def take_gradient(name: str, parameter: Any) -> None:
        # A gradient is freed at once. If it comes in several parts, its norm is unknown.
        norms[name] = math.nan if norms[name] else float(parameter.grad.to_dense().abs().double().norm())
        parameter.grad = None
        beat()

    recorder = _Recorder(each, call, device)
    trainable = {name: p for name, p in module.named_parameters() if p.requires_grad and each.has_gradients}
    norms = dict.fromkeys(trainable, 0.0)
    hooks = [p.register_post_accumulate_grad_hook(partial(take_gradient, n)) for n, p in trainable.items()]
    try:
        with _set_up_for(each, module), streaming(), torch.set_grad_enabled(each.has_gradients):
            loss = recorder.loss(move(copy.deepcopy(each.micro_batch.batch), device))
            if each.has_gradients:
                loss.backward()
            recorder.keep_state(each.micro_batch, norms, dict(module.named_buffers()))
    except RunError:
        raise
    except Exception as error:
        return describe_error(error)
    finally:
        for hook in hooks:
            hook.remove()
    return recorder.values, recorder.is_random and _splits_draws(training)


def _run_split(context: Context, model: ShardedModel, each: _Pass) -> Values:
    """Returns the split model's values on this rank. In training, only the last stage has outputs."""
    recorder = _Recorder(each, model, context.world.device)
    micro_batch = copy.deepcopy(each.own)
    norms: dict[str, float] = {}
    try:
        with _set_up_for(each, model.module):
            if each.has_gradients:
                share = micro_batch.num_slices / context.world.mesh.data
                loss = model.with_images_encoded(lambda _, x: share * recorder.loss(x), [micro_batch], 0)
                model.forward_backward([micro_batch], loss, lambda _: nullcontext())
                model.finish_gradients([model.to_device(torch.zeros((), dtype=torch.float64))])
                norms = dict.fromkeys(model.aliases.values(), 0.0) | model.norms(model.gradients())
                model.clear_gradients()
                model.share_running_buffers()
            else:
                with model.evaluating():
                    recorder.loss(model.to_device(micro_batch.batch))
            recorder.keep_state(each.own, norms, model.running_buffers())
    except Exception as error:
        if isinstance(error, RunError) or known_cause(error):
            raise
        raise _refusal(context.settings.training, f"it fails with {describe_error(error)}") from error
    return recorder.values


def _tolerance(training: Training) -> float:
    """Returns the relative difference that rounding can explain, with a wide margin."""
    if training.precision == "fp64":
        return 1e-6
    return 0.1 if training.precision in AUTOCAST else 2e-2 if training.tf32 else 2e-3


def _difference(found: Values, expected: Values, tolerance: float) -> str | None:
    """Describes the first of the values `found` that differs from the plain model's by more than rounding."""
    norms = [float(norm) for name, (_, norm) in expected.items() if name.startswith("the gradient")]
    # Some gradients, such as that of an attention key's bias, are nothing but the others' rounding errors.
    noise = 0.1 * math.hypot(*filter(math.isfinite, norms))
    for name, (shape, values) in found.items():
        plain_shape, plain = expected.get(name, (None, values))
        if shape != plain_shape:
            return f"{name} has the shape {shape}, not {plain_shape}"
        is_known = plain.isfinite()
        gap, size = float((values - plain)[is_known].norm()), float(plain[is_known].norm())
        # Under half precision, the mean of a normalised activation is noise too.
        floor = noise if name.startswith("the gradient") else tolerance
        if not gap <= tolerance * max(size, floor):
            return f"{name} is off by {gap:.3g}, where its size is {size:.3g}"
    return None


def _refusal(training: Training, difference: str) -> InputError:
    """Returns the error for a split model that differs, with the cure for each kind of split in use."""
    keys = [key for key in _CURES if getattr(training, key) != SINGLE_PROCESS[key]]
    cures = [_CURES[key] for key in keys] + [_SHARDING_CURE]
    keys += ["zero_stage"] if training.zero_stage >= 2 else []
    if training.activation_checkpointing:
        keys.append("activation_checkpointing")
        cures.append("A block that is recomputed must not change its arguments.")
    layout = " and ".join(f"training.{key}={str(getattr(training, key)).lower()}" for key in keys)
    return InputError(
        f"With {layout}, the model does not compute what it does in one process: {difference}. "
        f"{' '.join(cures)} Correct the model, or run it without {layout}."
    )
