"""Estimates the memory and the step time of a layout from a `Survey`. It runs nothing.

Each estimate is a sum of three parts. The formulas give their proportions between layouts, and
`calibration` fits a factor for each part to the trials that have run.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from runner.config.training import Training
from runner.data.splitter import BatchSplitter
from runner.engine.cost import Cost
from runner.jobs.survey import Survey
from runner.parallel.mesh import Mesh

_OPERATOR_SECONDS, _EXCHANGE_SECONDS = 1e-5, 5e-4
"""The host's time for one operator, and for the collectives that one block needs in a micro-batch."""
_PRIOR = 0.01
"""How much a part's factor resists a change, against the relative error of one trial."""


class Estimate(NamedTuple):
    """Holds the estimated memory and step time of a layout, on its busiest rank."""

    memory: tuple[float, float, float]
    """The bytes of the bare process, of the training state, and of the activations."""
    seconds: tuple[float, float, float]
    """A step's time for computing, for the host's overhead, and for sending."""


class _Load(NamedTuple):
    """The work of the busiest data-parallel rank, if it had the whole model."""

    step: Cost
    """The sum over its micro-batches, as a mean over the steps."""
    largest: Cost
    """The micro-batch with the most activations, of any rank and step."""
    num_micro_batches: float
    context: float
    """The mean number of ranks that share a sample's tokens."""


class _Weights(NamedTuple):
    """The bytes of the weights that a rank has a part in."""

    whole: float
    """The bytes before ZeRO shards the weights."""
    shard: float
    """The bytes of this rank's shard."""


def _sent_share(count: float) -> float:
    """Returns the share of a tensor that a rank must send or receive in a collective of `count` ranks."""
    return 1 - 1 / max(count, 1)


class Estimator:
    """Makes the estimates for one `Survey`."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._batches = [{name: np.array(x) for name, x in batch.items()} for batch in survey.batches]
        self._whole = Cost(*np.mean([batch["per_sample"].sum(0) for batch in self._batches], 0))
        """The cost of a whole batch."""
        self._loads: dict[tuple[BatchSplitter, int], _Load] = {}
        self._trained = survey.trainable / survey.weights
        self._num_blocks = len(survey.blocks)
        self._flops = 0.4 * (survey.peak_flops or (5e13 if survey.is_accelerator else 1e11))
        self._bytes_per_second = 2e11 if survey.is_accelerator else 1e9

    def estimate(self, training: Training, num_ranks: int) -> Estimate:
        """Returns the estimate for the layout that `training` gives to `num_ranks` ranks."""
        mesh = Mesh.of(training, num_ranks)
        load, weights = self._load(training, mesh), self._weights(training, mesh)
        state = self._state(training, mesh, load, weights)
        sent = self._weight_traffic(training, mesh, load, weights) + self._traffic(training, mesh, load)
        return Estimate(
            (self._survey.process_bytes, state, self._activations(training, mesh, load)),
            (*self._busy_seconds(training, mesh, load), sent / self._bytes_per_second),
        )

    def _load(self, training: Training, mesh: Mesh) -> _Load:
        """Cuts the surveyed batches as the run would, and adds up the costs of their samples."""
        if self._survey.slices_tokens:  # Ranks that hold slices count as data parallel.
            mesh = replace(mesh, data=mesh.data * mesh.context, context=1)
        splitter = BatchSplitter.of(training, mesh)
        if (key := (splitter, mesh.context)) not in self._loads:
            steps, passes, counts, degrees = [], list[Cost](), [], []
            for batch in self._batches:
                degrees.append(mesh.context * splitter.num_slices(batch["sizes"]))
                shares = batch["per_sample"] / degrees[-1]
                ranks = [
                    [Cost(*batch["per_pass"] + shares[positions or [0]].sum(0)) for positions in parts]
                    for parts in splitter.cut(batch["sizes"], batch["costs"])
                ]
                steps.append(np.sum(ranks, 1).max(0))
                passes += (each for rank in ranks for each in rank)
                counts.append(len(ranks[0]))
            largest = max(passes, key=lambda each: each.saved_bytes)
            means = float(np.mean(counts)), float(np.mean(degrees))
            self._loads[key] = _Load(Cost(*np.mean(steps, 0)), largest, *means)
        return self._loads[key]

    def _stage_share(self, mesh: Mesh) -> float:
        """Returns the share of the blocks on the fullest pipeline rank."""
        count = self._num_blocks or len(self._survey.pipeline_modules) or 1
        return min(math.ceil(count / mesh.num_stages) * mesh.chunks / count, 1)

    def _weights(self, training: Training, mesh: Mesh) -> _Weights:
        survey, num_shards = self._survey, mesh.data * mesh.context / training.replicas
        share = max(self._stage_share(mesh), max(survey.pipeline_modules, default=0) / survey.weights)
        encoder = survey.encoder_weights * training.encoder_parallel  # Every rank has all of it.
        split = survey.expert_weights + survey.tensor_weights * _sent_share(mesh.tensor)
        dense = survey.weights - encoder - split
        whole = share * (dense + survey.expert_weights / training.expert_parallel)
        shard = share * (dense + survey.expert_weights) / num_shards
        return _Weights(whole + encoder, (shard if training.zero_stage else whole) + encoder)

    def _state(self, training: Training, mesh: Mesh, load: _Load, weights: _Weights) -> float:
        """Returns the bytes of a rank's weights, gradients and optimizer state."""
        survey, (whole, shard) = self._survey, weights
        gradients, accumulates = whole * self._trained, load.num_micro_batches > 1
        optimizer = shard * self._trained * survey.optimizer_state
        if not _uses_fsdp(training, mesh):
            has_buckets = mesh.size > 1 and not training.places_parameters  # DDP has its own copy.
            return whole + gradients * (2 if has_buckets and accumulates else 1) + optimizer
        # FSDP2 gathers the weights outside the blocks, the running block, and the next one.
        outside = max(survey.weights - sum(survey.blocks), 0)
        block = max(survey.blocks, default=0) * whole / self._stage_share(mesh) / survey.weights
        gathered = min(outside + 2 * block, whole)
        if training.zero_stage < 3:
            unsharded = whole + (gradients if accumulates else gathered * self._trained)
        else:
            unsharded = gathered * (1 + self._trained)
        return shard * (1 + self._trained) + optimizer + unsharded

    def _activations(self, training: Training, mesh: Mesh, load: _Load) -> float:
        """Returns the bytes of a rank's activations, with the gradients of the largest one."""
        cost, ranks, chunks = load.largest, mesh.pipeline, mesh.chunks
        outside = max(cost.saved_bytes - cost.block_bytes, 0)
        kept, recomputed = max(cost.block_bytes - cost.split_bytes * _sent_share(mesh.tensor), 0), 0.0
        encoded = 0.0
        if training.encoder_parallel:  # Without micro-batches, it keeps its share of all the step's images.
            kept = max(kept - cost.encoder_bytes, 0)
            encoded = self._whole.encoder_bytes / mesh.size
            encoded = min(encoded, cost.encoder_bytes) if training.encoder_micro_batch_size else encoded
        if training.activation_checkpointing and self._num_blocks:
            kept, recomputed = cost.input_bytes, kept / self._num_blocks
            encoded /= self._num_blocks
        elif training.activation_checkpointing:  # The model recomputes layers of its own choice.
            outside /= 2
        in_flight = min(load.num_micro_batches, ranks + (chunks > 1) * (ranks - 1) / chunks)
        transient = recomputed + 2 * cost.largest_bytes
        return outside + kept * self._stage_share(mesh) * in_flight + encoded + transient

    def _busy_seconds(self, training: Training, mesh: Mesh, load: _Load) -> tuple[float, float]:
        """Returns a step's seconds of computing and of overhead, each with the idle time of a pipeline."""
        cost, count, ranks, chunks = load.step, load.num_micro_batches, mesh.pipeline, mesh.chunks
        share, repeats = self._stage_share(mesh), 1.0
        if training.activation_checkpointing:
            repeats += cost.block_flops / cost.flops if cost.block_flops else 1 / 3
        with_idling = 1 + (ranks - 1 + (chunks - 1) * max(ranks - count, 0)) / (count * chunks)
        unsplit = 1 - self._survey.tensor_weights / self._survey.weights * _sent_share(mesh.tensor)
        passes = 3 if self._survey.trains_encoder else 1
        flops = max(cost.flops - passes * cost.encoder_flops, 0) * share * unsplit * with_idling
        if training.encoder_parallel:
            flops += passes * self._whole.encoder_flops / mesh.size
        else:  # One stage encodes, and every rank that shares its samples does so again.
            flops += passes * cost.encoder_flops * load.context
        degrees = (mesh.tensor, load.context, training.expert_parallel, training.replicas)
        kinds = sum(degree > 1 for degree in degrees) + _uses_fsdp(training, mesh)
        links = chunks * (ranks > 1) + training.encoder_parallel
        exchanges = count * (kinds * (self._num_blocks * share + 1) + links)
        overhead = cost.operators * repeats * share * _OPERATOR_SECONDS + exchanges * _EXCHANGE_SECONDS
        return flops * repeats / self._flops, overhead * with_idling

    def _weight_traffic(self, training: Training, mesh: Mesh, load: _Load, weights: _Weights) -> float:
        """Returns the bytes of weights and gradients that a rank sends in a step."""
        whole, shard = weights
        if training.zero_stage < 2:  # An all-reduce sends twice. Stage 1 then spreads the new weights.
            return (2 + training.zero_stage) * self._trained * whole * _sent_share(mesh.data * mesh.context)
        rounds = load.num_micro_batches if training.zero_stage == 3 else 1
        gathers = 2 if training.zero_stage == 3 else 1
        between_replicas = 2 * self._trained * shard * _sent_share(training.replicas)
        return rounds * ((gathers + self._trained) * (whole - shard) + between_replicas)

    def _traffic(self, training: Training, mesh: Mesh, load: _Load) -> float:
        """Returns the bytes of activations that a rank sends in a step."""
        inputs = load.step.input_bytes
        # Each of these axes moves about eight times a block's input, in its forward and backward passes.
        within_blocks = 8 * sum(map(_sent_share, (mesh.tensor, load.context, training.expert_parallel)))
        between_stages = 2 * mesh.chunks * (mesh.pipeline > 1) / max(self._num_blocks, 1)
        return inputs * (within_blocks * self._stage_share(mesh) + between_stages)


def _uses_fsdp(training: Training, mesh: Mesh) -> bool:
    return mesh.size > 1 and (training.zero_stage >= 2 or mesh.tensor > 1)


def calibration(trials: Sequence[tuple[Sequence[float], float]]) -> np.ndarray:
    """Returns a factor for each of the three parts, given each trial's estimated parts and measured total.

    The factors stay near a common one, as far as the trials do not tell the parts apart.
    """
    if not trials:
        return np.ones(3)
    shares = np.array([np.divide(parts, measured) for parts, measured in trials])
    common = np.exp(-np.log(shares.sum(1)).mean())
    equations = np.concatenate([shares * common, math.sqrt(_PRIOR) * np.eye(3)])
    targets = np.concatenate([np.ones(len(trials)), np.full(3, math.sqrt(_PRIOR))])
    return common * nnls(equations, targets)[0].clip(0.2)
