"""Decides, before the first update, how to treat a custom loss, model or `collate` that couples samples.

The engine splits batches over ranks and micro-batches, which is exact only for a sum over samples. For any
other loss it takes the cheapest way that is exact, or refuses the layout.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from runner.base.errors import InputError
from runner.config.options import OptionError
from runner.config.recipes import targets_in
from runner.config.training import Training
from runner.contracts import Task
from runner.contracts.losses import Coupling
from runner.data.own_loss import OwnLoss
from runner.data.supervised import Supervised
from runner.data.task_data import TaskData
from runner.jobs.context import Context
from runner.jobs.coupling_probe import CouplingProbe
from runner.jobs.probing import probing
from runner.jobs.workload import Workload
from runner.parallel.model import ShardedModel
from runner.parallel.world import World, raised_by_all

log = logging.getLogger(__name__)


def settle_couplings(
    context: Context,
    workload: Workload,
    model: ShardedModel,
    stored: Mapping[str, Any] | None = None,
    needs_loss: bool = True,
) -> dict[str, dict[str, Any]]:
    """Sets each task's `sample_coupling`, and refuses a layout that would change the task's loss.

    It returns what a checkpoint stores. A resumed run passes that as `stored`, and is not tested again. No
    layout is refused unless the job `needs_loss`. All ranks must call it.
    """
    training, results = context.settings.training, {}
    for name, member in workload.members.items():
        datasets, loss = workload.data_of(name), context.settings.each_task()[name].loss
        if stored is not None:
            coupling = Coupling(**stored.get(name, {}))
            _refuse_other_choice(training, coupling)
        elif training.coupling != "none" and _is_custom(member.task, loss):
            found = [_tested(context, workload, model, member.task, loss, data) for data in datasets]
            # Ranks on other devices might round differently, but all must take the same way.
            coupling = Coupling(**context.world.host.broadcast(asdict(_merged(found))))
        else:
            coupling = Coupling()
        member.task.sample_coupling = coupling = _for_weighting(coupling, training)
        for data in datasets if needs_loss else ():
            _refuse_split(coupling, data, training, context.world)
        if coupling != Coupling():
            results[name] = asdict(coupling)
        if coupling.loss == "batch":
            log.info("The loss compares samples, so it is taken over the whole batch.")
        if coupling.collate:
            log.info("A collated sample depends on the others, so each rank collates the whole batch.")
    return results


def _is_custom(task: Task, loss: Any) -> bool:
    names = [type(task).__module__, *targets_in(loss)]
    return isinstance(task, Supervised | OwnLoss) or not all(name.startswith("runner.") for name in names)


def _tested(
    context: Context, workload: Workload, model: ShardedModel, task: Task, loss: Any, data: TaskData
) -> Coupling:
    """Tries a task on one data set in evaluation mode, and unless its loss is torch's, in training mode."""
    training, loader = context.settings.training, workload.loader(context)
    is_torchs = loss and loss["_target_"].startswith("torch.") and not getattr(task, "auxiliary", None)
    modes = [False] if is_torchs or "train" not in data.splits else [False, True]
    with probing(model, training):
        found = [CouplingProbe(context, loader, model, task, data, mode).coupling() for mode in modes]
    if known := [each for each in found if each]:
        return _merged(known)
    if isinstance(task, Supervised) and (training.weighting == "sample" or training.coupling == "batch"):
        return Coupling(loss="batch")  # That is right for any loss.
    return Coupling(is_indivisible=training.coupling == "batch")


def _merged(found: Sequence[Coupling]) -> Coupling:
    """Returns a coupling that is right for all that were `found`, such as those of a mix's sources."""
    forms = {each.loss for each in found}
    return Coupling(
        loss="batch" if "batch" in forms else forms.pop() if len(forms) == 1 else "each",
        shared=tuple(sorted({path for each in found for path in each.shared})),
        collate=any(each.collate for each in found),
        is_indivisible=any(each.is_indivisible for each in found),
    )


def _for_weighting(coupling: Coupling, training: Training) -> Coupling:
    """Adapts a coupling to `training.weighting`. One number for a batch cannot be weighted by sample."""
    weighting = training.weighting
    if weighting == "sample" or (weighting, coupling.loss) == ("label", "label_mean"):
        return coupling
    if coupling.loss == "batch":
        problem = "the loss compares the samples of a batch, and so weighs them itself. Set it to sample."
        raise raised_by_all(OptionError("training.weighting", weighting, problem))
    return replace(coupling, loss="each")


def _refuse_other_choice(training: Training, stored: Coupling) -> None:
    is_whole = stored.loss == "batch" or stored.is_indivisible
    if {"auto": False, "batch": not is_whole, "none": stored != Coupling()}[training.coupling]:
        problem = (
            "this run began with another treatment of its loss, which cannot change. Set it to auto, or use "
            "another run_dir."
        )
        raise raised_by_all(OptionError("training.coupling", training.coupling, problem))


def _refuse_split(coupling: Coupling, data: TaskData, training: Training, world: World) -> None:
    """Refuses a layout that splits the batch where the loss cannot be put together again."""
    size = (
        math.inf if training.batch_tokens and not data.batch_size else data.batch_size or training.batch_size
    )
    is_sliced = max(world.mesh.slice_counts(training.context_parallel)) > 1
    if is_sliced and (coupling.collate or coupling.loss == "batch"):
        problem = (
            "this task's loss or collate compares samples, so it cannot take slices of them. Set it to 1."
        )
        raise raised_by_all(OptionError("training.context_parallel", training.context_parallel, problem))
    is_cut = training.micro_batch_tokens or (training.micro_batch_size or size) < size
    if not (is_cut or world.mesh.data > 1):
        return
    unsplit = (
        "Use one data-parallel rank (training.processes), and neither training.micro_batch_size nor "
        "training.micro_batch_tokens"
    )
    if coupling.is_indivisible:
        message = (
            "The loss of a few samples together is not that of the same samples apart, so it would depend on "
            "the ranks and micro-batches. The model or the task compares samples, or does not give a mean "
            f"over what is counted. {unsplit}. Or let the model return outputs with one row for each "
            "sample, and name the function that compares them as `loss`. training.coupling=none accepts a "
            "loss that depends on the layout."
        )
        raise raised_by_all(InputError(message))
    if coupling.loss == "batch" and training.pipeline_parallel > 1:
        problem = f"the loss compares the samples of a batch, which a pipeline cannot gather. {unsplit}."
        raise raised_by_all(OptionError("training.pipeline_parallel", training.pipeline_parallel, problem))
