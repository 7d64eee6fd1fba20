"""Finds each task's pretrained weights in the source that `init_from` names, and loads them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor, nn

from runner.base.errors import InputError
from runner.base.patterns import select
from runner.config.settings import Settings
from runner.config.starting import Init
from runner.contracts import Member, Recipe, Task, load_lazily, named_tensors
from runner.store import state_dicts
from runner.store.model_file import SavedModel, foreign_target, mismatches, read_model, refuse_mismatches
from runner.store.tensors import SavedTensors

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pretrained:
    """The weights that one task starts from."""

    recipe: Recipe | None
    """The recipe of its model. A plain state dict has none."""
    weights: Mapping[str, Tensor]
    only: tuple[str, ...] | None = None
    """If the source lacks this task, only the shared tensors are loaded, and these are their prefixes."""


def find_pretrained(settings: Settings, members: Mapping[str, Member]) -> dict[str, Pretrained]:
    """Returns the pretrained weights for each task, or nothing without `init_from`.

    The weights are memory-mapped where the format allows.
    """
    if not settings.init_from:
        return {}
    path, tasks = Path(settings.init_from), {name: member.task for name, member in members.items()}
    if state_dicts.is_own_format(path):
        saved = read_model(path, settings.init.weights)
        saved = replace(saved, weights=_mapped(saved.weights, tasks))
        found = {name: _from_saved(saved, name, settings) for name in tasks}
    else:
        if settings.init.weights != "last":
            raise InputError(
                f"init_from={path} is another program's file, which has one set of weights. "
                "Leave init.weights out."
            )
        content = state_dicts.read_content(path, settings.init.trust)
        found = {name: _from_foreign(content, name, task, settings) for name, task in tasks.items()}
    recipes = (each.recipe for each in found.values())
    if settings.init.architecture and any(recipe is None or foreign_target(recipe) for recipe in recipes):
        raise InputError(f"init.architecture: {path} describes no built-in model. Give `model` yourself.")
    return found


def origins_of(pretrained: Mapping[str, Pretrained]) -> dict[str, Recipe]:
    """Returns the recipe of each task's pretrained model, for the tasks whose source has one."""
    return {name: each.recipe for name, each in pretrained.items() if each.recipe}


def _mapped(weights: Mapping[str, Tensor], tasks: Mapping[str, Task]) -> Mapping[str, Tensor]:
    """Returns memory-mapped weights. Frozen ones may be stored in a narrower type, which loading widens."""
    assert isinstance(weights, SavedTensors)
    if all(type(task).adapt_weights is Task.adapt_weights for task in tasks.values()):
        return weights.mapped
    # A task that computes with the weights must get their true types.
    return {name: tensor.to(weights.unread[name].dtype) for name, tensor in weights.mapped.items()}


def _from_foreign(content: object, name: str, task: Task, settings: Settings) -> Pretrained:
    """Interprets another program's file: a checkpoint that the task can read, or else a plain state dict."""
    if found := task.read_foreign(content):
        return _from_saved(SavedModel(found[0], "", found[1]), name, settings)
    if settings.each_task()[name].branch:
        raise InputError(
            f"init_from={settings.init_from} is a plain state dict, without tasks. Leave the branch out."
        )
    return Pretrained(None, state_dicts.state_dict_in(content, Path(str(settings.init_from))))


def _from_saved(saved: SavedModel, name: str, settings: Settings) -> Pretrained:
    """Chooses the branch of a saved model from which the task `name` starts."""
    branch, only = settings.each_task()[name].branch, None
    if name and branch is None and saved.branches:
        if name in saved.branches:
            branch = name
        else:
            branch, only = saved.branches[0], tuple(f"{path}." for path in settings.shared)
    chosen = saved.branch(branch, f"tasks.{name}.branch" if name else "init.branch")
    return Pretrained(chosen.recipe, chosen.weights, only)


def load_pretrained_weights(
    module: nn.Module, task: Task, pretrained: Pretrained, init: Init, label: str
) -> set[str]:
    """Loads the pretrained weights into one task's model. Returns the names of the tensors not loaded."""
    tensors, saved = named_tensors(module), dict(pretrained.weights)
    fresh = {name for name in tensors if pretrained.only is not None and not name.startswith(pretrained.only)}
    if pretrained.recipe is None:
        old, new = state_dicts.align_names(saved, tensors)
        saved = {new + name.removeprefix(old): tensor for name, tensor in saved.items()}
        # A bare network has no values for the buffers of the normaliser around it.
        fresh |= {name for name, _ in module.named_buffers() if not name.startswith(new)}
        # A tied weight is loaded once, under its first name.
        paths = module.state_dict(keep_vars=True)
        saved = {n: tensor for n, tensor in saved.items() if n in tensors or n not in paths}
        saved = {n: state_dicts.in_shape_of(tensor, tensors.get(n, tensor)) for n, tensor in saved.items()}
    else:
        saved = task.adapt_weights(saved, pretrained.recipe, module)
    for pattern in init.fresh:
        fresh.update(select(tensors | saved, pattern, "init.fresh"))
    saved = {n: t for n, t in saved.items() if n not in fresh and n.startswith(pretrained.only or "")}
    problems = mismatches({name: tensor for name, tensor in tensors.items() if name not in fresh}, saved)
    if init.strict:
        cure = (
            "Try init.architecture=true, init.fresh=[PATTERN] for parts to start anew, or init.strict=false."
        )
        refuse_mismatches(problems, cure)
    for name, problem in problems.items():
        log.warning("%s: %s %s", label, name, problem)
    if not (loaded := [name for name in saved if name not in problems]):
        raise InputError(f"{label}: none of the saved tensors would be loaded. Is it the right file?")
    for name in loaded:
        load_lazily(tensors[name], saved[name])
    log.info("%s: %d tensors loaded, %d fresh", label, len(loaded), len(tensors) - len(loaded))
    return tensors.keys() - set(loaded)
