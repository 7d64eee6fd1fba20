"""Runs a model's image encoder data-parallel over all ranks, whatever the layout of the rest of the model.

The model's `encoder_plan` names the encoder, and every rank holds all its weights. For each batch,

1. a preview of each micro-batch finds the arguments that the model will call the encoder with;
2. the images go to the ranks by their cost, are encoded, and their features go to the ranks that need them;
3. in the real passes, the encoder only returns those features;
4. after the last backward pass, their gradients go back, and the encoder's own backward passes run.

Any other call of the encoder, as in generation, runs on the rank that makes it, and gives the same result.
"""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import astuple, dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from runner.base.errors import InputError
from runner.base.heartbeat import beat
from runner.base.seeds import derive_key
from runner.config.options import OptionError
from runner.config.training import Training
from runner.contracts import Batch, MicroBatch
from runner.parallel import plans
from runner.parallel.buffers import UsingBuffers, changed_buffers, copy_buffers, running_buffer_names
from runner.parallel.devices import seed_generators
from runner.parallel.encoder_calls import (
    Call,
    EndOfPreview,
    ImageSpan,
    assign_images,
    is_identical,
    joined,
    leaving_unchanged,
    num_rows,
    overriding,
    preview_attributes,
    rows_of,
    treats_rows_independently,
)
from runner.parallel.exchange import Flat, described, exchange, from_flat, tensors_in, to_flat
from runner.parallel.host_generators import seed_host_generators
from runner.parallel.transfer import move
from runner.parallel.world import World

log = logging.getLogger(__name__)

T = TypeVar("T")
_KEY = "training.encoder_parallel"
_refusal = partial(OptionError, _KEY, "true")


def find_encoders(model: nn.Module, training: Training) -> list[nn.Module]:
    """Returns the modules that get a layout of their own. Without `training.encoder_parallel`, none do."""
    if not training.encoder_parallel:
        return []
    encoders = list(plans.declared_in(model, "encoder_plan"))
    if not encoders:
        raise _refusal(
            "the model has no encoder_plan, which names its image encoder. Add one, or leave this key out. "
            "A language model gets the plan only if its data has images."
        )
    if plans.self_contained(model, encoders) != encoders:
        raise _refusal(
            "the encoder shares a weight with the rest of the model. Untie it, or leave this key out."
        )
    if any(encoder._forward_pre_hooks for encoder in encoders):
        raise _refusal(
            "the encoder has a forward pre-hook, which would be skipped on other ranks. Wrap the encoder in "
            "a module without one, and name that module in the encoder_plan."
        )
    return encoders


def hiding(encoders: Collection[nn.Module]) -> AbstractContextManager[None]:
    """Returns a context in which the encoders look empty, so that other kinds of parallelism skip them."""
    return overriding({encoder: {"_modules": {}, "_parameters": {}} for encoder in encoders})


def _flat(value: Any) -> Flat:
    try:
        return to_flat(value)
    except TypeError as error:
        raise _refusal(f"the encoder takes or returns {error}. Use tensors, in tuples or dicts.") from error


@dataclass
class _EncodedBatch:
    """Holds a rank's part of the encoder's work on one batch. A call's key is (sample group, `Call`)."""

    own: dict[int, tuple[Call, Flat]] = field(default_factory=dict)
    """The call and the arguments of each of this rank's micro-batches that has images."""
    spans: list[tuple[int, ImageSpan]] = field(default_factory=list)
    """The spans of all ranks, each with the rank that encodes it. Messages name one by its place here."""
    received: dict[int, dict[int, Flat]] = field(default_factory=lambda: defaultdict(dict))
    """For each of this rank's micro-batches, the features of its spans. Their gradients accumulate here."""
    encoded: list[dict[int, Flat]] = field(default_factory=list)
    """For each of the encoder's micro-batches on this rank, the features of its spans, with their graph."""


class Encoders:
    """Runs the `encoders` of `model` on all ranks, which must call each method together.

    Create it before the model is distributed, and call `attach` afterwards.
    """

    def __init__(
        self, model: nn.Module, encoders: list[nn.Module], world: World, micro_batch_size: int | None
    ) -> None:
        self._model, self._encoders, self._world, self._size = model, encoders, world, micro_batch_size
        self._preview_attributes = preview_attributes(model, encoders, self._note_call, world.device)
        inside = {inner for encoder in encoders for inner in encoder.modules()}
        self._outside = [module for module in model.modules() if module not in inside]
        self._buffer_names = running_buffer_names(model)
        self._has_rows: dict[Any, bool] = {}
        """Whether the encoder treats its rows independently, for each kind of call that has been tested."""
        self._noted: tuple[tuple[Any, ...], Flat] | None = None
        self._current: tuple[_EncodedBatch, int] | None = None
        """The batch and the micro-batch whose pass is running, until it has called an encoder."""
        self._in_training: _EncodedBatch | None = None
        self._warns = True
        self.is_previewing = False

    def attach(self, remote: Collection[nn.Module]) -> dict[str, Tensor]:
        """Takes over the encoders' calls, and returns their parameters by name.

        `remote` has the modules that only other pipeline stages run.
        """
        self._is_caller = any(encoder not in remote for encoder in self._encoders)
        self._remote = remote
        self._forwards = [encoder.forward for encoder in self._encoders]
        for number, encoder in enumerate(self._encoders):
            encoder.forward = partial(self._replay, number)
        own = {parameter for encoder in self._encoders for parameter in encoder.parameters()}
        parameters: dict[str, Tensor] = {name: p for name, p in self._model.named_parameters() if p in own}
        self._trainable = [parameter for parameter in parameters.values() if parameter.requires_grad]
        return parameters

    def encode(
        self, run: Callable[[int, Batch], T], micro_batches: Sequence[MicroBatch], seed: int
    ) -> Callable[[int, Batch], T]:
        """Encodes the images of all ranks' micro-batches, and returns `run` changed to use the features."""
        world, batch = self._world, _EncodedBatch()
        with world.host.failing_together():
            for index, micro_batch in enumerate(micro_batches if self._is_caller else ()):
                if noted := self._preview(partial(run, index), micro_batch):
                    settings, arguments = noted
                    call = Call(index, settings, tuple(described(arguments)), self._count_images(*noted))
                    batch.own[index] = call, arguments
        callers = defaultdict[Any, list[int]](list)
        own = [astuple(call) for call, _ in batch.own.values()]
        group = world.mesh.sample_group(micro_batches[0].num_slices)
        for rank, (its_group, calls) in enumerate(world.host.gather((group, own))):
            for fields in calls:  # The ranks that share their samples make the same call, which runs once.
                callers[its_group, Call(*fields)].append(rank)
        if callers:
            self._distribute(batch, callers, seed)
        if torch.is_grad_enabled():
            self._in_training = batch

        def run_with_features(index: int, inputs: Batch) -> T:
            self._current = batch, index
            try:
                return run(index, inputs)
            finally:
                self._current = None

        return run_with_features

    def is_called(self, run: Callable[[Batch], Any], micro_batch: MicroBatch) -> bool:
        """Returns whether the preview of any rank's `micro_batch` reaches an encoder."""
        with self._world.host.failing_together():
            is_reached = self._is_caller and self._preview(run, micro_batch) is not None
        return bool(self._world.host.max([is_reached])[0])

    def _preview(self, run: Callable[[Batch], Any], micro_batch: MicroBatch) -> tuple[Any, Flat] | None:
        """Returns the settings and the arguments with which `run` will call an encoder, if it will."""
        inputs = copy.deepcopy(move(micro_batch.batch, self._world.device))  # A model may change its inputs.
        buffers = UsingBuffers(
            self._model, {name: self._model.get_buffer(name) for name in self._buffer_names}
        )
        self.is_previewing = True
        # The real pass repeats whatever the preview does, such as counting the model's calls.
        unchanged = leaving_unchanged(self._outside)
        with (
            torch.no_grad(),
            overriding(self._preview_attributes),
            unchanged,
            buffers,
            suppress(EndOfPreview),
        ):
            run(inputs)
        noted, self._noted, self.is_previewing = self._noted, None, False
        return noted

    def _note_call(self, encoder: nn.Module, /, *arguments: Any, **keywords: Any) -> None:
        if encoder not in self._remote:
            self._noted = self._settings(self._encoders.index(encoder)), _flat((arguments, keywords))
        raise EndOfPreview

    def _settings(self, number: int) -> tuple[Any, ...]:
        kind = self._world.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return number, self._encoders[number].training, dtype

    def _call(self, settings: tuple[Any, ...], seed: int, *parts: Flat) -> Flat:
        """Runs an encoder on the joined arguments. With the same `seed`, dropout draws the same masks."""
        number, _, dtype = settings
        seed_host_generators(seed)
        seed_generators(self._world.device, seed)
        arguments, keywords = from_flat(joined(parts))
        with torch.autocast(self._world.device.type, dtype) if dtype else nullcontext():
            return _flat(self._forwards[number](*arguments, **keywords))

    @torch.no_grad()
    def _count_images(self, settings: tuple[Any, ...], arguments: Flat) -> int:
        """Returns the rows of a call, or 0 if it must stay whole. It tests the first call of each kind."""
        if not any(tensor.numel() for tensor in tensors_in(arguments)):
            return 0
        count, encoder = num_rows(arguments), self._encoders[settings[0]]
        kind = settings, bool(count), *(leaf for leaf in arguments if not isinstance(leaf, Tensor))
        if kind not in self._has_rows:
            run = partial(self._call, settings, 0)
            buffers = copy_buffers(encoder, running_buffer_names(encoder))
            with UsingBuffers(encoder, buffers):
                if buffers:
                    run(arguments)
                if changed := changed_buffers(dict(encoder.named_buffers()), buffers):
                    raise _refusal(
                        f"the encoder changes its buffer {changed[0]}, which would then depend on how the "
                        "images are distributed. For BatchNorm, set training.batch_statistics=false."
                    )
                self._has_rows[kind] = bool(count) and treats_rows_independently(encoder, arguments, run)
        if self._size and not self._has_rows[kind]:
            problem = (
                "the encoder's calls cannot be cut into micro-batches, since it does not map each row of its "
                "arguments to one row of its results. Leave this key out, and use training.micro_batch_size."
            )
            raise OptionError("training.encoder_micro_batch_size", self._size, problem)
        return count if self._has_rows[kind] else 0

    def _distribute(self, batch: _EncodedBatch, callers: dict[Any, list[int]], seed: int) -> None:
        """Sends the images to the ranks that encode them, and the features to each call's `callers`."""
        world = self._world
        plan = assign_images({key: key[1] for key in callers}, world.size, self._size)
        batch.spans = [(rank, span) for rank, own in enumerate(plan) for each in own for span in each]
        outgoing: list[dict[int, Flat]] = [{} for _ in plan]
        for number, (rank, (key, rows)) in enumerate(batch.spans):
            if callers[key][0] == world.rank:
                outgoing[rank][number] = rows_of(batch.own[key[1].index][1], rows)
        images = {number: flat for each in exchange(world, outgoing) for number, flat in each.items()}
        numbers, outgoing = iter(sorted(images)), [{} for _ in plan]
        for index, spans in enumerate(plan[world.rank]):
            own = [next(numbers) for _ in spans]
            parts = [images.pop(number) for number in own]
            features = self._encode_spans(spans, parts, derive_key(seed, "encoder", world.rank, index))
            batch.encoded.append(dict(zip(own, features, strict=True)))
            for number, span, flat in zip(own, spans, features, strict=True):
                for rank in callers[span.call]:
                    outgoing[rank][number] = flat
        arrived = {number: flat for each in exchange(world, outgoing) for number, flat in each.items()}
        for number in sorted(arrived):  # Higher ranks encode the later images of a call.
            batch.received[batch.spans[number][1].call[1].index][number] = arrived[number]

    def _encode_spans(self, spans: list[ImageSpan], parts: list[Flat], seed: int) -> list[Flat]:
        """Runs one of the encoder's micro-batches, and returns the features of each of its spans."""
        call = spans[0].call[1]
        number, is_training, _ = call.settings
        if self._encoders[number].training != is_training:  # The model has set it, on another stage.
            self._encoders[number].train(is_training)
        run = partial(self._call, call.settings, seed, *parts)
        recomputes = self._size and self._trainable and torch.is_grad_enabled()
        features = checkpoint(run, use_reentrant=False, preserve_rng_state=False) if recomputes else run()
        beat()
        if not call.num_rows:
            return [features]
        ends = [0, *accumulate(map(num_rows, parts))]
        if num_rows(features) != ends[-1]:
            raise _refusal(
                f"the encoder was given {ends[-1]} images, but has not returned one row for each of them. "
                "Leave this key out."
            )
        return [rows_of(features, slice(*ends[place : place + 2])) for place in range(len(parts))]

    def _replay(self, number: int, /, *arguments: Any, **keywords: Any) -> Any:
        """Replaces an encoder's `forward`. It returns the features of a call that the preview has found."""
        current, self._current = self._current, None
        if current:
            batch, index = current
            call, expected = batch.own.get(index, (None, []))
            is_expected = call and call.settings == self._settings(number)
            if is_expected and is_identical(_flat((arguments, keywords)), expected):
                return from_flat(joined(list(batch.received[index].values())))
            if batch is self._in_training:
                raise InputError(
                    f"{_KEY}: the encoder's arguments cannot be known before the pass. They must depend on "
                    "no weight, and the model must call no layer with weights before the encoder, except an "
                    "embedding. Change the model, or its encoder_plan."
                )
        elif self._in_training and self._warns:
            self._warns = False
            log.warning(
                "%s distributes only a pass's first call of the encoder, and this model makes several. To "
                "distribute all images, encode them in one call.",
                _KEY,
            )
        return self._forwards[number](*arguments, **keywords)

    def backward(self) -> None:
        """Computes the encoders' gradients after the model's last backward pass. Unused weights get none."""
        world, batch, self._in_training = self._world, self._in_training, None
        if not self._trainable:
            return
        if batch and batch.spans:
            outgoing: list[dict[int, Flat]] = [{} for _ in range(world.size)]
            for number, flat in (item for spans in batch.received.values() for item in spans.items()):
                outgoing[batch.spans[number][0]][number] = [tensor.grad for tensor in tensors_in(flat)]
            incoming = exchange(world, outgoing)
            for features in batch.encoded:
                pairs = [
                    (tensor, gradient)
                    for of_rank in incoming
                    for number in sorted(features.keys() & of_rank.keys())
                    for tensor, gradient in zip(tensors_in(features[number]), of_rank[number], strict=True)
                    if gradient is not None
                ]
                if pairs:
                    torch.autograd.backward([tensor for tensor, _ in pairs], [each for _, each in pairs])
                beat()
        flags = world.host.max([parameter.grad is not None for parameter in self._trainable])
        used = [parameter for parameter, flag in zip(self._trainable, flags, strict=True) if flag]
        for parameter in used:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        if gradients := [parameter.grad for parameter in used if parameter.grad is not None]:
            world.sum_each(gradients)
            # As for any other weight, this is the mean over the ranks of a stage, and the sum over stages.
            torch._foreach_div_(gradients, world.mesh.ranks_per_stage)
