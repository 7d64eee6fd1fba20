"""The job `survey`: measures once, on one device, the figures from which `tune` estimates every layout."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.config.recipes import arguments_of, build, locate
from runner.config.settings import Settings
from runner.contracts import Sliceable
from runner.data.plan import Cursor
from runner.engine.cost import Cost
from runner.jobs.context import Context
from runner.jobs.estimates import CostProbe, device_peak
from runner.jobs.models import branch_of
from runner.jobs.recipes import prepare_recipe
from runner.jobs.statistics import CachedStatistics
from runner.jobs.warm_start import find_pretrained, origins_of
from runner.jobs.workload import Workload, build_workload
from runner.parallel import plans
from runner.parallel.devices import free_memory_bytes, is_accelerator, peak_memory_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Survey:
    """Describes a model, its first batches and a device, as JSON data. Amounts of weights are in bytes."""

    weights: float
    trainable: float
    optimizer_state: float = 2
    """The bytes of the optimizer, and of a moving average, for each byte of trainable weights."""
    blocks: list[float] = field(default_factory=list)
    """The weights of each block that is sharded by itself."""
    can_recompute: bool = False
    tensor_weights: float = 0
    tensor_parts: int = 1
    """The greatest number of equal parts into which the layers of the `tensor_plan` can be split."""
    has_context_plan: bool = False
    slices_tokens: bool = False
    """Whether context parallelism goes by `Sliceable`, so that its size may change from step to step."""
    encoder_weights: float = 0
    trains_encoder: bool = False
    pipeline_modules: list[float] = field(default_factory=list)
    """The weights of each module of the `pipeline_plan`."""
    expert_weights: float = 0
    expert_parts: int = 1
    """The greatest number of equal parts into which each layer's experts can be divided."""
    batches: list[dict[str, Any]]
    """For each batch, its samples' `sizes` and `costs`, and values of `Cost`: `per_pass` and `per_sample`."""
    is_accelerator: bool = True
    peak_flops: float | None = None
    free_bytes: float
    """The memory of one accelerator, or that of the host, which all ranks share."""
    process_bytes: float = 0
    """What a process uses before it has a model."""


def survey(context: Context, steps: int) -> dict[str, Any]:
    """Returns the fields of the `Survey` of a run whose trials will make `steps` steps."""
    settings, device = context.settings, context.world.device
    workload = build_workload(context)
    statistics = CachedStatistics(context, workload.watch, may_write=True)
    origins = origins_of(find_pretrained(settings, workload.members))
    probe = CostProbe(context, workload, prepare_recipe(settings, workload.members, statistics, origins))
    free_bytes, process_bytes = free_memory_bytes(device, 1), peak_memory_bytes(device)
    module = probe.module
    blocks = plans.self_contained(module, plans.find_blocks(module, settings.training.blocks, min_bytes=0))
    split_layers = {m: s for m, s in plans.declared_in(module, "tensor_plan").items() if s != "between"}
    experts = plans.declared_in(module, "expert_plan")
    encoders = nn.ModuleList(plans.declared_in(module, "encoder_plan"))
    found = Survey(
        weights=_weights([module]),
        trainable=sum(parameter.nbytes for parameter in module.parameters() if parameter.requires_grad),
        optimizer_state=_optimizer_state(settings) + bool(settings.training.ema_decay),
        blocks=[_weights([block]) for block in blocks],
        can_recompute=bool(blocks) or any(getattr(m, "recomputes", None) is False for m in module.modules()),
        tensor_weights=_weights(split_layers),
        tensor_parts=_tensor_parts(module, split_layers),
        has_context_plan=bool(plans.declared_in(module, "context_plan")),
        slices_tokens=all(
            member.task.slices_tokens and isinstance(branch_of(module, name), Sliceable)
            for name, member in workload.members.items()
        ),
        encoder_weights=_weights(encoders),
        trains_encoder=any(parameter.requires_grad for parameter in encoders.parameters()),
        pipeline_modules=[_weights([each]) for each in plans.declared_in(module, "pipeline_plan")],
        expert_weights=_weights(experts),
        expert_parts=math.gcd(*map(_num_experts, experts)) or 1,
        batches=list(_batches(settings, workload, probe, steps, len(blocks))),
        is_accelerator=is_accelerator(device),
        peak_flops=device_peak(context),
        free_bytes=free_bytes,
        process_bytes=process_bytes,
    )
    return asdict(found)


def _weights(modules: Iterable[nn.Module]) -> int:
    return sum(parameter.nbytes for parameter in nn.ModuleList(modules).parameters())


def _num_experts(layer: nn.Module) -> int:
    return len(layer) if isinstance(layer, nn.ModuleList) else getattr(layer, "num_experts", 0)


def _tensor_parts(model: nn.Module, styles: dict[nn.Module, str]) -> int:
    """Returns the greatest common divisor of the split layers' widths, counted in attention heads."""
    heads = {
        child: getattr(parent, "head_dim", 1) for parent in model.modules() for child in parent.children()
    }
    widths = (m.get_parameter("weight").shape[style == "row"] // heads[m] for m, style in styles.items())
    return math.gcd(*widths) or 1


def _optimizer_state(settings: Settings) -> float:
    """Returns the size of the optimizer's state over that of a matrix, after one step on such a matrix."""
    weight = nn.Parameter(torch.ones(64, 64))
    weight.grad = torch.eye(64)
    try:
        groups = [{"params": [("layer.weight", weight)]}]
        optimizer = locate(settings.optimizer["_target_"])(
            groups, lr=1e-3, **build(arguments_of(settings.optimizer))
        )
        optimizer.step()
        state = optimizer.state[weight].values()
    except Exception as error:  # The Kalman filter, for one, is built in another way. The trials will tell.
        log.debug("The optimizer's state is taken to be Adam's: %r", error)
        return 2
    return sum(value.nbytes for value in state if isinstance(value, Tensor)) / weight.nbytes


def _batches(
    settings: Settings, workload: Workload, probe: CostProbe, steps: int, num_blocks: int
) -> Iterator[dict[str, Any]]:
    """Yields the entries of `Survey.batches` for the run's first `steps` steps."""
    models = {name: probe.cost_model(data) for name, data in workload.task_data.items()}
    if not all(models.values()):
        log.warning("The estimates are rough, because the count failed with %s.", probe.failure)
    rough = np.array(_rough_cost(sum(map(Tensor.numel, probe.module.parameters())), num_blocks))
    seen = 0
    for name, ids, _ in workload.plan(settings).batches(Cursor(), steps):
        split, model = workload.task_data[name].splits["train"], models[name]
        sizes = split.sizes[ids]
        seen = max(seen, int(sizes.max()))
        yield {
            "sizes": sizes.tolist(),
            "costs": split.costs[ids].tolist(),
            "per_pass": model.per_pass.tolist() if model else list(Cost(operators=200 * (num_blocks + 1))),
            "per_sample": (model.of_samples(ids) if model else sizes[:, None] * rough).tolist(),
        }
    largest = max(int(data.splits["train"].sizes.max()) for data in workload.task_data.values())
    if largest > 1.25 * seen > 0:
        problem = f"The trials' largest sample has {seen} tokens, but a later one has {largest}"
        log.warning("%s, and may not fit. Leave room for it with memory_gb, or raise steps.", problem)


def _rough_cost(num_parameters: int, num_blocks: int) -> Cost:
    """Returns the cost of one token in a transformer of this size, without its attention."""
    saved = 20 * math.sqrt(num_parameters * max(num_blocks, 1))
    in_blocks = {"block_bytes": saved, "split_bytes": saved / 2, "input_bytes": saved / 16}
    return Cost(6 * num_parameters, 2 * num_parameters, saved_bytes=saved, **in_blocks)
