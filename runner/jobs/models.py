"""From the recipe to one module with its statistics and initial weights."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from runner.base.errors import InputError
from runner.base.patterns import select
from runner.base.seeds import derive_key
from runner.config.options import OptionError
from runner.config.recipes import build
from runner.contracts import Member, Recipe, named_tensors
from runner.data.loader import seed_host_generators
from runner.jobs.context import Context
from runner.jobs.recipes import recipe_of, warn_of_other_options
from runner.jobs.warm_start import Origin, load_origin
from runner.multitask import MultiTask, compare_shared_modules
from runner.parallel.deferred import Deferred
from runner.parallel.model import ShardedModel
from runner.parallel.parallelize import AUTOCAST, is_partitioned
from runner.store.model_file import MULTI_TASK, load_weights, refuse_unsaveable, widen


def branch_of(module: nn.Module, name: str) -> nn.Module:
    return module.get_submodule(f"tasks.{name}") if name else module


def build_module(
    context: Context, members: Mapping[str, Member], recipe: Recipe, origins: Mapping[str, Origin] | None
) -> tuple[nn.Module, Deferred]:
    """The same on every rank. `origins` is None if saved weights will be loaded.

    It is whole and on the job's device, unless it will be spread over the ranks and need not run before that.
    """
    settings, deferred = context.settings, Deferred()
    fits_bias = origins and any(member.task.has_output_bias for member in members.values())
    is_whole = fits_bias or settings.diagnostics.cost or not is_partitioned(context.world, settings.training)
    with context.world.no_timeout.failing_together(), nullcontext() if is_whole else deferred:
        seed_host_generators(derive_key(settings.seed, "weights"))
        module = build(recipe) if origins is None else _build_new(recipe)
        if not isinstance(module, nn.Module):
            raise OptionError("model._target_", recipe["_target_"], "gives no torch.nn.Module.")
        refuse_unsaveable(module)
        _freeze(module, settings.training.freeze)
        widen(module, context.dtype, AUTOCAST.get(settings.training.precision), deferred)
        branches = {name: branch_of(module, name) for name in members}
        in_turn = partial(_in_turn, branches, settings.shared)
        in_turn(lambda name: members[name].task.initialise(branches[name]), "statistics")
        fresh: dict[str, set[str]] = {}

        def load(name: str) -> None:
            members[name].task.load_pretrained(branches[name])
            if not origins:
                return
            label = f"init_from, task {name}" if name else "init_from"
            fresh[name] = load_origin(branches[name], members[name].task, origins[name], settings.init, label)
            if origin := origins[name].recipe:
                loaded = named_tensors(branches[name]).keys() - fresh[name]
                warn_of_other_options(origin, members[name].model, recipe_of(recipe, name), loaded, label)

        if origins is not None:
            in_turn(load, "starting weights")
        if is_whole:
            module.to(context.world.device)
        for name in fresh if settings.init.bias != "keep" else ():
            members[name].task.fit_bias(branches[name], settings.init.bias, fresh[name])
    return module, deferred


def shard_module(
    context: Context, module: nn.Module, deferred: Deferred | None, weights: Mapping[str, Tensor] | None
) -> ShardedModel:
    """Distributes `module` over the ranks, and loads the saved `weights` if any. All ranks must call it."""
    load = None if weights is None else lambda tensors, whole: load_weights(tensors, weights, whole)
    branches = dict(module.tasks.items()) if isinstance(module, MultiTask) else None
    return ShardedModel(module, context.world, context.settings.training, deferred, load, branches)


def _build_new(recipe: Recipe) -> object:
    """Builds the model of a new run. A saved model is built as it was trained, without this comparison."""
    if recipe["_target_"] != MULTI_TASK:
        return build(recipe)
    tasks = build(recipe["tasks"])
    compare_shared_modules(tasks, recipe["shared"])
    return MultiTask(tasks, recipe["shared"])


def _in_turn(
    branches: Mapping[str, nn.Module], shared: list[str], fill: Callable[[str], None], what: str
) -> None:
    """Fills each branch, and refuses tasks that would overwrite each other's values in a shared module."""
    first, agreed = next(iter(branches)), {}
    for name, branch in branches.items():
        fill(name)
        for path in shared:
            for inner, tensor in named_tensors(branch.get_submodule(path)).items():
                key = f"{path}.{inner}"
                if key not in agreed:
                    agreed[key] = tensor.detach().clone()
                if not torch.equal(agreed[key].nan_to_num(), tensor.nan_to_num()):
                    raise InputError(
                        f"shared: tasks {first} and {name} have different {what} for {key}. Share less."
                    )


def _freeze(module: nn.Module, patterns: list[str]) -> None:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        for name in select(parameters, pattern, "training.freeze"):
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise OptionError("training.freeze", patterns, "the model has no parameter left to train.")
