"""Counts the cost of a few training samples, for `diagnostics.cost` and for `tune`.

The count runs on a second build of the model, which is unsplit at any layout. Its large weights all share one
buffer, and its large activations are dropped, so a rank needs only the memory of about one layer.
"""

import gc
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.base.errors import InputError, known_cause
from runner.contracts import Recipe
from runner.data.loader import Request
from runner.data.plan import Cursor
from runner.data.task_data import Split, TaskData
from runner.engine.cost import LARGE_BYTES, Cost, PassCounter
from runner.engine.flops import CostModel, FlopMeter
from runner.engine.seeding import seed_everything
from runner.engine.state import RunState
from runner.engine.timeline import Timeline
from runner.jobs import models
from runner.jobs.context import Context
from runner.jobs.probing import describe_error, few_ids
from runner.jobs.workload import Workload
from runner.parallel import plans
from runner.parallel.devices import device_name, generator_states, restore_generators, seed_generators
from runner.parallel.model import ShardedModel
from runner.parallel.parallelize import AUTOCAST
from runner.parallel.peaks import peak_flops
from runner.parallel.shards import local
from runner.parallel.transfer import move

log = logging.getLogger(__name__)

_CANDIDATES = 4096
_SAMPLES, _GOOD_FIT = (16, 64), 0.05
"""The larger number of samples is counted if a fit to the smaller one misses each by more than this."""
_STEP_INTERVALS = 64
"""A curriculum is followed to within one of this many parts of the run."""

Probe = tuple[list[int], int]
"""The sample ids of a pass to count, and the number of steps before it."""


class CostProbe:
    """Counts passes of the model of `recipe`. The ranks share that work, so all must call its methods.

    `trained` is the run's own model, which the count must not touch.
    """

    def __init__(
        self, context: Context, workload: Workload, recipe: Recipe, trained: nn.Module | None = None
    ) -> None:
        self._context, self._workload, self._recipe, self._trained = context, workload, recipe, trained
        self._loader = replace(workload.loader(context), few_shapes=False)
        self.failure = ""
        """Why the latest pass that could not be counted has failed."""
        self.unknown: set[str] = set()
        """The operators whose FLOPs are missing."""

    @cached_property
    def module(self) -> nn.Module:
        """The unsplit model on this rank's device, with arbitrary values in its large weights."""
        device = self._context.world.device
        module, deferred = models.build_alone(
            self._context, self._workload.members, self._recipe, is_whole=False
        )
        if self._trained and not set(module.parameters()).isdisjoint(self._trained.parameters()):
            raise InputError("each build of the model must make new weights")
        large = [parameter for parameter in module.parameters() if parameter.nbytes > LARGE_BYTES]
        deferred.restore_held(except_for=large)
        seed_generators(device, 0)
        for dtype in dict.fromkeys(parameter.dtype for parameter in large):
            alike = [parameter for parameter in large if parameter.dtype == dtype]
            shared = torch.randn(max(map(Tensor.numel, alike)), device=device).mul_(0.01).to(dtype)
            for parameter in alike:
                parameter.data = shared[: parameter.numel()].view(parameter.shape)
        for layer in module.to(device).train().modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):  # It may refuse a single sample.
                layer.eval()
        return module

    @cached_property
    def _counter(self) -> PassCounter:
        blocks = plans.find_blocks(self.module, self._context.settings.training.blocks)
        return PassCounter(self.module, blocks)

    def cost_model(self, data: TaskData, num_steps: int = 0) -> CostModel | None:
        """Returns the fitted costs of a data set over `num_steps` steps, or None if no pass has run."""
        for num_samples in _SAMPLES:
            if not (fitted := self._fit(data, _representatives(data.splits["train"], num_samples))):
                return None
            model, counted = fitted
            ratios = [model.of_pass([i]).flops / cost.flops for i, cost in counted.items() if cost.flops]
            if (scatter := np.sqrt(np.mean((np.array(ratios or [1]) - 1) ** 2))) < _GOOD_FIT:
                break
        log.info(
            "%s: %.3g FLOPs for a typical sample, from a fit to %d counted samples with an error of %.1f%%.",
            data.with_prefix("Cost"),
            model.of_samples(few_ids(model.split.source, _CANDIDATES))[:, 0].mean(),
            len(counted),
            100 * scatter,
        )
        smallest, alone = next(iter(counted.items()))
        return replace(model, growth=self._growth(data, smallest, alone.flops, num_steps))

    def _fit(self, data: TaskData, shares: Mapping[int, float]) -> tuple[CostModel, dict[int, Cost]] | None:
        """Returns the fit to the samples in `shares` that could be counted, and their costs by id."""
        found = self._count(data, [([index], 0) for index in shares])
        if not (counted := {index: cost for index, cost in zip(shares, found, strict=True) if cost}):
            return None
        smallest, alone = next(iter(counted.items()))
        (pair,) = self._count(data, [([smallest] * 2, 0)])
        per_pass = (2 * np.array(alone) - pair).clip(0, alone) if pair else np.zeros(len(alone))
        return CostModel.fit(data.splits["train"], counted, shares, per_pass), counted

    def _growth(self, data: TaskData, index: int, first: float, num_steps: int) -> dict[int, float]:
        """Finds by bisection how a curriculum, such as a growing rollout, changes one sample's FLOPs."""
        # A power of two gives an extended run the same steps.
        factors, end = {0: 1.0}, 1 << num_steps.bit_length()
        steps = [end] if num_steps and first else []
        while steps:
            for step, cost in zip(steps, self._count(data, [([index], s) for s in steps]), strict=True):
                if not cost:
                    return factors
                factors = dict(sorted((factors | {step: cost.flops / first}).items()))
            steps = [
                (before + after) // 2
                for before, after in pairwise(factors)
                if factors[before] != factors[after]
                and before < num_steps
                and after - before > max(end // _STEP_INTERVALS, 1)
            ]
        return factors

    def _count(self, data: TaskData, probes: Sequence[Probe]) -> list[Cost | None]:
        """Returns the cost of each pass, or None for one that has failed."""
        world = self._context.world
        costs: dict[int, list[float]] = {}
        failure, unknown = "", set[str]()
        for number in range(world.rank, len(probes), world.size):
            try:
                with _keeping_generators(world.device):
                    costs[number] = list(self._count_here(data, *probes[number]))
                unknown = self._counter.unknown
            except Exception as error:  # A figure for the log must not end a run.
                failure = describe_error(error)
                if not known_cause(error):  # After a lack of memory, another sample may still fit.
                    break
        for of_rank, its_failure, names in world.no_timeout.gather((costs, failure, sorted(unknown))):
            costs |= of_rank
            self.failure = its_failure or self.failure
            self.unknown.update(names)
        return [Cost(*costs[number]) if number in costs else None for number in range(len(probes))]

    def _count_here(self, data: TaskData, ids: list[int], step: int) -> Cost:
        device, counter = self._context.world.device, self._counter
        request = Request(data=data.name, split="train", ids=ids, update_key=ids[0], cursor=Cursor(step + 1))
        batch = self._loader.collated(request, range(len(ids)))
        counts, batch = data.task.counts(batch), move(batch, device)
        seed_everything(device, ids[0])

        def loss() -> Tensor:
            sums = data.task.loss_sums(self._call, batch)
            terms = [total for term, total in sums.items() if counts.get(term)] or list(sums.values())
            return torch.stack([total.double().sum() for total in terms]).sum()

        return counter.count(loss)

    def _call(self, *arguments: Any, **keywords: Any) -> Any:
        dtype, kind = AUTOCAST.get(self._context.settings.training.precision), self._context.world.device.type
        # The cache would hold a half-precision copy of every weight.
        with torch.autocast(kind, dtype, cache_enabled=False) if dtype else nullcontext():
            return self.module(*arguments, **keywords)


@contextmanager
def _keeping_generators(device: torch.device) -> Iterator[None]:
    states = generator_states(device)
    try:
        yield
    finally:
        restore_generators(device, states)


def _representatives(split: Split, count: int) -> dict[int, float]:
    """Returns the ids of the samples to count, cheapest first, each with the share of the work it stands for.

    They are evenly spaced in the cumulative work, so that long samples get their due.
    """
    ids = np.array(few_ids(split.source, _CANDIDATES))
    ids = ids[np.argsort(split.costs[ids], kind="stable")]
    work = np.cumsum(split.costs[ids])
    chosen = ids[work.searchsorted((np.arange(count) + 0.5) / count * work[-1])]
    # The extremes keep the fit from extrapolating far.
    extremes = Counter(dict.fromkeys(ids[[0, -1]].tolist(), 1))
    counts = extremes + Counter(4 * chosen.tolist())
    return {index: counts[index] / counts.total() for index in ids.tolist() if index in counts}


def device_peak(context: Context) -> float | None:
    """Returns the peak FLOP/s of this rank's device, or None if that is unknown."""
    settings = context.settings
    if given := settings.diagnostics.peak_tflops:
        return given * 1e12
    return peak_flops(device_name(context.world.device), settings.training)


def flop_meter(
    context: Context,
    workload: Workload,
    model: ShardedModel,
    recipe: Recipe,
    timeline: Timeline,
    state: RunState,
) -> FlopMeter:
    """Returns the run's meter, which is idle without `diagnostics.cost`. All ranks must call it."""
    costs = {}
    if context.settings.diagnostics.cost:
        num_steps = max(state.total_steps, context.settings.resume.extend_to or 0)
        costs = _cost_models(context, workload, model, recipe, num_steps)
        gc.collect()  # The second model's hooks form a cycle, which would keep its memory during training.
    peaks = context.world.host.gather(device_peak(context) or 0.0) if costs else []
    if not all(peaks):
        log.info("The device's peak FLOP/s are unknown. To log speed/mfu, give diagnostics.peak_tflops.")
    meter = FlopMeter(costs, sum(peaks) if all(peaks) else None)
    meter.catch_up(state, timeline.plan)
    return meter


def _cost_models(
    context: Context, workload: Workload, model: ShardedModel, recipe: Recipe, num_steps: int
) -> dict[str, CostModel]:
    """Returns the costs of every data set, or of none if one cannot be counted, and logs what is missing."""
    probe = CostProbe(context, workload, recipe, model.module)
    found = {name: probe.cost_model(data, num_steps) for name, data in workload.task_data.items()}
    costs = {name: cost for name, cost in found.items() if cost}
    if len(costs) < len(found):
        log.warning("diagnostics.cost: no FLOPs are logged, because the count failed with %s.", probe.failure)
        return {}
    if probe.failure:
        log.warning("diagnostics.cost: the FLOPs are extrapolated, as one count raised %s.", probe.failure)
    if probe.unknown:
        log.warning("diagnostics.cost: the FLOPs leave out %s.", ", ".join(sorted(probe.unknown)))
    _describe_memory(context, workload, model, costs)
    return costs


def _describe_memory(
    context: Context, workload: Workload, model: ShardedModel, costs: Mapping[str, CostModel]
) -> None:
    """Logs the memory that a rank needs for a micro-batch of the largest samples."""
    training = context.settings.training
    weights = sum(local(parameter).nbytes for parameter in model.parameters.values())
    gradients = sum(local(parameter).nbytes for parameter in model.trainable.values())
    for name, cost in costs.items():
        data, largest = workload.task_data[name], int(cost.split.sizes.argmax())
        per_rank = -(-(data.batch_size or training.batch_size) // context.world.mesh.data)
        count = min(per_rank, training.micro_batch_size or per_rank)
        if training.micro_batch_tokens:
            count = min(count, max(training.micro_batch_tokens // int(cost.split.sizes[largest]), 1))
        log.info(
            "%s: estimated for a rank, weights %.1f MB, gradients %.1f MB, activations %.1f MB (of the "
            "unsplit model, none recomputed).",
            data.with_prefix("Cost"),
            weights / 1e6,
            gradients / 1e6,
            cost.of_pass([largest] * count).saved_bytes / 1e6,
        )
