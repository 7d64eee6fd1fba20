"""Lists the layouts that a model allows, and chooses which of them `tune` tries next. It runs nothing."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from runner.config.options import OptionError
from runner.config.training import Training
from runner.experiment.layout_estimate import Estimate, Estimator, calibration
from runner.jobs.survey import Survey
from runner.parallel.mesh import Mesh

Keys = dict[str, Any]
"""Values of `training.*`, by key."""

_AXES: dict[str, Callable[[Survey, Training, Mesh], Iterable[Any]]] = {
    "pipeline_parallel": lambda survey, *_: range(2, len(survey.pipeline_modules) + 1),
    "pipeline_chunks": lambda survey, _, mesh: range(2, min(len(survey.blocks) // mesh.pipeline, 4) + 1),
    "tensor_parallel": lambda survey, *_: _divisors(survey.tensor_parts),
    "context_parallel": lambda survey, training, _: _context_sizes(survey, training),
    "expert_parallel": lambda survey, *_: _divisors(survey.expert_parts),
    "encoder_parallel": lambda survey, _, mesh: [True] * bool(survey.encoder_weights and mesh.size > 1),
    "zero_stage": lambda _, __, mesh: (1, 2, 3) if mesh.data * mesh.context > 1 else (),
    "replicas": lambda _, __, mesh: _divisors(mesh.data)[:-1],
    "activation_checkpointing": lambda survey, *_: [True] * survey.can_recompute,
}
"""For each key, the values to try besides its default, given the layout that the earlier keys have made.

`Training` and the number of ranks then rule out what does not go together.
"""
_MOST_RANKS = 64
_MICRO_KEYS = ("micro_batch_size", "micro_batch_tokens")

_USABLE = 0.9
"""The share of the free memory that tensors can take. The rest goes to buffers and to fragmentation."""
_LEANER = 0.8
"""After a trial has run out of memory, the next ones may need at most this much of its estimate."""
_UNTRIED_BONUS = 0.85
"""The estimate for an axis that no trial has had is the least certain, so its time counts only this much."""


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(2, number + 1) if number % divisor == 0]


def _context_sizes(survey: Survey, training: Training) -> Iterator[int | str]:
    """Yields the sizes for a model that has context parallelism, and `auto` if that would split a sample."""
    if survey.has_context_plan or survey.slices_tokens:
        yield from range(2, _MOST_RANKS + 1)
    largest = max(max(batch["sizes"]) for batch in survey.batches)
    if survey.slices_tokens and largest > (training.micro_batch_tokens or largest):
        yield "auto"


@dataclass(frozen=True, eq=False)
class Layout:
    """Describes one candidate of `tune`: a combination of the searched keys, with its estimate."""

    keys: Keys
    """The keys that differ from the user's config."""
    training: Training
    num_ranks: int
    estimate: Estimate

    @cached_property
    def family(self) -> frozenset[tuple[str, Any]]:
        """The keys that it shares with the layouts that differ from it only in their micro-batches."""
        return frozenset(item for item in self.keys.items() if item[0] not in _MICRO_KEYS)

    @cached_property
    def axes(self) -> frozenset[str]:
        """The searched axes that it uses. ZeRO counts from stage 2 on, which asks more of a model."""
        return frozenset(key for key, value in self.family if key != "zero_stage" or value > 1)


def list_layouts(
    survey: Survey, given: Training, fixed: Collection[str], count_ranks: Callable[[Training], int]
) -> list[Layout]:
    """Returns each valid combination of the keys that are not `fixed`, with its estimate.

    `count_ranks` gives the number of processes for a layout, or raises an `OptionError` if none suits it.
    """

    def valid(combinations: Iterable[Keys]) -> Iterator[tuple[Keys, Training, Mesh]]:
        for keys in combinations:
            with suppress(OptionError):
                training = replace(given, **keys)
                yield keys, training, Mesh.of(training, count_ranks(training))

    found = list(valid([{}]))
    for key, values in _AXES.items():
        if key not in fixed:
            more = [keys | {key: value} for keys, each, mesh in found for value in values(survey, each, mesh)]
            found += valid(keys for keys in more if keys[key] != getattr(given, key))
    if not set(fixed) & set(_MICRO_KEYS):
        limited = [keys | more for keys, _, mesh in found for more in _micro_batches(survey, mesh)]
        if survey.slices_tokens and "context_parallel" not in fixed:
            limited += [keys | more for keys, _, mesh in found for more in _slicing_limits(survey, mesh)]
        unset = {key: None for key in _MICRO_KEYS if getattr(given, key)}
        found += valid(unset | keys for keys in limited if unset or keys.keys() & _MICRO_KEYS)
    estimate = Estimator(survey).estimate
    return [
        Layout(keys, training, mesh.size, estimate(training, mesh.size)) for keys, training, mesh in found
    ]


def _micro_batches(survey: Survey, mesh: Mesh) -> Iterator[Keys]:
    """Yields limits from a rank's whole part of a batch, halved again and again, down to one sample.

    If the samples differ in size, only a limit on the tokens also holds for the batches after the trial's.
    """
    batches = [batch["sizes"] for batch in survey.batches]
    largest = max(map(max, batches))
    if min(map(min, batches)) == largest:
        yield {}
        size = math.ceil(max(map(len, batches)) / mesh.data)
        while size > 1:
            yield {"micro_batch_size": (size := math.ceil(size / 2))}
        return
    tokens = 2 * max(math.ceil(max(map(sum, batches)) / mesh.data), largest)
    while tokens > largest:
        tokens = max(math.ceil(tokens / 2), largest)
        yield {"micro_batch_tokens": math.ceil(tokens / mesh.context) if survey.slices_tokens else tokens}


def _slicing_limits(survey: Survey, mesh: Mesh) -> Iterator[Keys]:
    """Yields limits on the tokens at which `context_parallel=auto` splits some batches, but not all alike."""
    largest = [max(batch["sizes"]) for batch in survey.batches]
    for count in mesh.slice_counts("auto")[1:] if mesh.context == 1 else ():
        limit = math.ceil(max(largest) / count)
        if min(largest) <= limit * count / 2:
            yield {"context_parallel": "auto", "micro_batch_tokens": limit}


class Search:
    """Proposes the likeliest of `layouts` one by one, and learns from the outcome of each trial.

    A rank may use `limit_bytes`, or with None whatever the device has.
    """

    def __init__(self, survey: Survey, layouts: list[Layout], limit_bytes: float | None) -> None:
        self._survey, self._open, self._limit = survey, list(layouts), limit_bytes or math.inf
        self._ran: list[tuple[Layout, float, float]] = []
        self._memory_factors = self._time_factors = calibration([])
        self._least_too_large = self._least_out_of_memory = math.inf
        """The lowest uncalibrated estimate of the trials that did not fit, and of those out of memory."""
        self.seconds: dict[Layout, float] = {}
        """The time of a step in each trial that fits."""

    @property
    def has_run(self) -> bool:
        """Whether any trial has made its steps."""
        return bool(self._ran)

    def expected(self, layout: Layout) -> tuple[float, float]:
        """Returns the seconds of a step and the bytes of a rank, as calibrated by the trials so far."""
        memory, seconds = layout.estimate
        return float(np.dot(seconds, self._time_factors)), float(np.dot(memory, self._memory_factors))

    def next(self) -> Layout | None:
        """Returns the layout to try next, or None if the search is over.

        That is the fastest layout that is expected to fit. If there is none, and no trial has fitted yet, it
        is the layout that needs the least memory.
        """
        tried = frozenset().union(*(layout.axes for layout, *_ in self._ran))

        def discounted_seconds(layout: Layout) -> float:
            return self.expected(layout)[0] * (_UNTRIED_BONUS if self._ran and layout.axes - tried else 1)

        if likely := list(filter(self._may_fit, self._open)):
            return min(likely, key=discounted_seconds)
        leaner = [layout for layout in self._open if sum(layout.estimate.memory) < self._least_too_large]
        return None if self.seconds else min(leaner, key=lambda each: sum(each.estimate.memory), default=None)

    def _may_fit(self, layout: Layout) -> bool:
        survey = self._survey
        capacity = _USABLE * survey.free_bytes / (1 if survey.is_accelerator else layout.num_ranks)
        is_leaner = sum(layout.estimate.memory) <= _LEANER * self._least_out_of_memory
        return is_leaner and self.expected(layout)[1] <= min(self._limit, capacity)

    def note_result(self, layout: Layout, seconds: float, num_bytes: float) -> bool:
        """Records a trial that has run, and returns whether it keeps to the limit."""
        self._open.remove(layout)
        self._ran.append((layout, seconds, num_bytes))
        self._time_factors = calibration([(each.estimate.seconds, time) for each, time, _ in self._ran])
        self._memory_factors = calibration([(each.estimate.memory, size) for each, _, size in self._ran])
        if num_bytes > self._limit:
            self._least_too_large = min(self._least_too_large, sum(layout.estimate.memory))
            return False
        self.seconds[layout] = seconds
        # Smaller micro-batches are no faster, except in a pipeline. Larger ones may now be expected to fit.
        self._open = [
            each
            for each in self._open
            if each.family != layout.family or self.expected(each)[0] < self.expected(layout)[0]
        ]
        return True

    def note_out_of_memory(self, layout: Layout) -> None:
        """Records a trial that has run out of memory."""
        self._open.remove(layout)
        self._least_out_of_memory = min(self._least_out_of_memory, sum(layout.estimate.memory))
        self._least_too_large = min(self._least_too_large, self._least_out_of_memory)

    def note_refusal(self, layout: Layout, message: str) -> None:
        """Drops the layouts that would fail as `layout` has, with this error `message`.

        The cause is taken to be the axes that the message names, or else all axes of the layout. If an
        earlier trial has run with those axes, only the layouts with the same values are dropped.
        """
        named = {key for key in layout.axes if re.search(rf"\b{key}\b", message)}
        named |= layout.axes & {"zero_stage"} if "tages 2 and 3" in message else set()
        cause = named or layout.axes
        if any(cause <= each.axes for each, *_ in self._ran):
            values = {item for item in layout.family if item[0] in named} or layout.family
            self._open = [e for e in self._open if not (values <= e.family if named else values == e.family)]
        else:
            self._open = [each for each in self._open if not cause <= each.axes]
