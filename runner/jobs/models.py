"""Builds a model from its recipe, gives it its statistics and initial weights, and shards it."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from runner.base.errors import InputError
from runner.base.patterns import select
from runner.config.live import handing_over_models
from runner.config.options import OptionError
from runner.config.recipes import build
from runner.config.training import Training
from runner.contracts import Member, Recipe, named_tensors
from runner.jobs.context import Context
from runner.jobs.recipes import recipe_of, refuse_other_options
from runner.jobs.warm_start import Pretrained, load_pretrained_weights
from runner.multitask import MultiTask, compare_shared_modules
from runner.parallel.deferred import Deferred
from runner.parallel.host_generators import seed_host_generators
from runner.parallel.model import ShardedModel
from runner.parallel.parallelize import AUTOCAST, is_partitioned
from runner.store.model_file import MULTI_TASK, load_weights, refuse_unsaveable, widen


def branch_of(module: nn.Module, name: str) -> nn.Module:
    """Returns the model of the task `name`. The only task of a run without `tasks` has no name."""
    return module.get_submodule(f"tasks.{name}") if name else module


def build_module(
    context: Context,
    members: Mapping[str, Member],
    recipe: Recipe,
    pretrained: Mapping[str, Pretrained] | None,
) -> tuple[nn.Module, Deferred]:
    """Builds the same unsharded model on every rank, with its statistics and initial weights.

    `pretrained` has the weights that each task starts from, if any. It is None if the run's own saved weights
    will be loaded. A model that will be partitioned over the ranks, and need not run before that, is built
    without memory for its weights: the returned `Deferred` can then make each shard. Any other is moved to
    the job's device.
    """
    settings = context.settings
    fits_bias = pretrained is not None and any(member.task.has_output_bias for member in members.values())
    is_whole = fits_bias or not is_partitioned(context.world, settings.training)
    with context.world.no_timeout.failing_together(), handing_over_models():
        return build_alone(context, members, recipe, pretrained, is_whole=is_whole)


def build_alone(
    context: Context,
    members: Mapping[str, Member],
    recipe: Recipe,
    pretrained: Mapping[str, Pretrained] | None = None,
    *,
    is_whole: bool,
) -> tuple[nn.Module, Deferred]:
    """Does the work of `build_module` on this rank alone. Unless `is_whole`, the weights are deferred."""
    settings = context.settings
    deferred = Deferred()
    with nullcontext() if is_whole else deferred:
        seed_host_generators(settings.model_seed)
        module = build(recipe) if pretrained is None else _build_new(recipe)
        if not isinstance(module, nn.Module):
            raise OptionError("model._target_", recipe["_target_"], "must give a torch.nn.Module.")
        refuse_unsaveable(module)
        _freeze(module, settings.training.freeze)
        widen(module, context.dtype, AUTOCAST.get(settings.training.precision), deferred)
        branches = {name: branch_of(module, name) for name in members}
        fill_branches = partial(_fill_branches, branches, settings.shared)
        fill_branches(lambda name: members[name].task.initialise(branches[name]), "statistics")
        fresh: dict[str, set[str]] = {}

        def load(name: str) -> None:
            task, branch = members[name].task, branches[name]
            task.load_pretrained(branch)
            if not pretrained:
                return
            label = f"init_from, task {name}" if name else "init_from"
            fresh[name] = load_pretrained_weights(branch, task, pretrained[name], settings.init, label)
            if origin := pretrained[name].recipe:
                loaded = named_tensors(branch).keys() - fresh[name]
                refuse_other_options(settings, name, origin, members[name], recipe_of(recipe, name), loaded)

        if pretrained is not None:
            fill_branches(load, "starting weights")
        if is_whole:
            module.to(context.world.device)
        if pretrained is not None:
            for name, member in members.items():
                member.task.start_bias(branches[name], settings.init.bias, fresh.get(name))
    return module, deferred


def shard_module(
    context: Context, module: nn.Module, deferred: Deferred | None, weights: Mapping[str, Tensor] | None
) -> ShardedModel:
    """Distributes `module` over the ranks, and loads the saved `weights` if any. All ranks must call it."""
    load = None if weights is None else lambda tensors, whole: load_weights(tensors, weights, whole)
    branches = dict(module.tasks.items()) if isinstance(module, MultiTask) else None
    return ShardedModel(module, context.world, context.settings.training, deferred, load, branches)


def hold_layers_still(module: nn.Module, training: Training) -> None:
    """Applies `training.dropout=false` and `training.batch_statistics=false` to a model in training mode."""
    for layer in module.modules():
        if not training.dropout and isinstance(layer, nn.modules.dropout._DropoutNd):
            layer.p = 0.0
        if not training.dropout and isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
            layer.dropout = 0.0
        if not training.batch_statistics and isinstance(layer, nn.modules.batchnorm._NormBase):
            layer.eval()


def _build_new(recipe: Recipe) -> object:
    """Builds the model of a new run. A saved model is built as it was trained, without this comparison."""
    if recipe["_target_"] != MULTI_TASK:
        return build(recipe)
    tasks = build(recipe["tasks"])
    compare_shared_modules(tasks, recipe["shared"])
    return MultiTask(tasks, recipe["shared"])


def _fill_branches(
    branches: Mapping[str, nn.Module], shared: list[str], fill: Callable[[str], None], what: str
) -> None:
    """Calls `fill` for each task, and refuses tasks that write different values into a shared module."""
    first = next(iter(branches), "")
    agreed = {}
    for name, branch in branches.items():
        fill(name)
        for path in shared:
            for inner, tensor in named_tensors(branch.get_submodule(path)).items():
                key = f"{path}.{inner}"
                if key not in agreed:
                    agreed[key] = tensor.detach().clone()
                if not torch.equal(agreed[key].nan_to_num(), tensor.nan_to_num()):
                    raise InputError(
                        f"shared: tasks {first} and {name} have different {what} for {key}. Share less, so "
                        "that each task keeps its own."
                    )


def _freeze(module: nn.Module, patterns: list[str]) -> None:
    """Turns off the gradients of the parameters that match `training.freeze`."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        for name in select(parameters, pattern, "training.freeze"):
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise OptionError(
            "training.freeze", patterns, "the model has no parameter left to train. Freeze less."
        )
