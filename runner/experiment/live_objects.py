"""Turns the live objects that a script gives to `runner.start` into recipes, so that its config is data."""

import copy
import itertools
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from runner.base.errors import InputError
from runner.base.fingerprint import fingerprint
from runner.config.live import TARGET, LiveObject, live_recipes
from runner.config.options import OptionError
from runner.config.recipes import is_recipe
from runner.config.training import Training
from runner.contracts import named_tensors
from runner.data.dataset_source import sample_bytes
from runner.parallel.shards import is_sharded
from runner.parallel.world import Channel
from runner.store.live_code import describe_code, describe_constants
from runner.store.model_file import refuse_unsaveable
from runner.store.tensors import checksum

_DATASETS = "runner.data.Datasets"
_SPLITS = ("train", "val", "test")
_BUILT_BY_THE_RUN = {
    "optimizer": (
        "the run must build the optimizer itself, after it has placed the model on its devices. Name the "
        "class by _target_."
    ),
    "schedule": "the run must build the schedule itself, for its own optimizer. Name the class by _target_.",
}
_SET_BY_THE_RUN = ("p", "dropout", "forward", "recomputes", "_compiled_call_impl")
"""The attributes of a model's modules that `training.dropout`, recomputation and compilation replace."""
_split_models = weakref.WeakSet[nn.Module]()
"""The models that a run has split over ranks, which cannot be undone."""
_first_digests: dict[tuple[str, str, str], str] = {}
"""The digests that an object began a run with, by the run's folder, its key and each digest at the close."""
_DIFFERENCES = {
    "digest": "its code, layers or attributes differ",
    "constants": "a global variable that its code reads has another value",
}


def with_parts(config: Mapping[str, Any], parts: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `config` with the keyword arguments of `runner.start` in their places."""
    splits = {name: parts[name] for name in _SPLITS if name in parts}
    result = {**config, **{name: part for name, part in parts.items() if name not in splits}}
    if splits:
        data: Any = config.get("data")
        if not (is_recipe(data) and data["_target_"] == _DATASETS):
            if "train" not in splits:
                raise InputError(
                    f"{next(iter(splits))}= needs train= too, since the config's data is not {_DATASETS}."
                )
            data = {"_target_": _DATASETS}
        result["data"] = {**data, **splits}
    return result


def separated(config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns `config` as plain data, and the objects that its new recipes stand for, by dotted key."""
    objects: dict[str, Any] = {}

    def plain(value: Any, key: str, is_dataset: bool = False) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if value is None or isinstance(value, bool | int | float | str):
            return value
        # A dataset may itself be a list, or a mapping.
        if is_recipe(value) or (isinstance(value, Mapping) and not is_dataset):
            splits = _SPLITS if value.get("_target_") == _DATASETS else ()
            return {
                name: plain(item, f"{key}.{name}".lstrip("."), name in splits) for name, item in value.items()
            }
        if isinstance(value, Sequence) and not is_dataset:
            return [plain(item, f"{key}.{index}") for index, item in enumerate(value)]
        _refuse_misplaced(key, value, config)
        objects[key] = value
        return {"_target_": TARGET, "key": key, "type": _type_name(value), **_digests(key, value)}

    return plain(config, ""), objects


def _type_name(value: Any) -> str:
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{getattr(named, '__module__', None)}.{named.__qualname__}"


def _refuse_misplaced(key: str, value: Any, config: Mapping[str, Any]) -> None:
    """Refuses a live object that cannot serve under `key`."""
    name = _type_name(value)
    if key in _BUILT_BY_THE_RUN:
        raise OptionError(key, name, _BUILT_BY_THE_RUN[key])
    if isinstance(value, DataLoader):
        raise OptionError(key, name, "the run makes its own batches. Give the loader's dataset.")
    if isinstance(value, type) and key in ("model", "loss", *(f"data.{split}" for split in _SPLITS)):
        raise OptionError(key, name, f"this is a class. Give an instance, such as {value.__name__}().")
    if key == "model" and not isinstance(value, nn.Module):
        raise OptionError(key, name, "give a torch.nn.Module.")
    if key.partition(".")[0] == "model" and isinstance(value, nn.Module) and config.get("tasks"):
        raise OptionError(key, name, "each task builds a model of its own. Name it by _target_.")


def _digests(key: str, value: Any) -> dict[str, str]:
    """Returns a `digest` of the object itself, and one of the global `constants` that its code reads."""
    described = {"digest": _traits(value, key), "constants": describe_constants(_parts_of(value))}
    return {name: fingerprint(repr(list(each)))[:12] for name, each in described.items()}


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, partial):
        return [
            part for item in (value.func, *value.args, *value.keywords.values()) for part in _parts_of(item)
        ]
    return list(value.modules()) if isinstance(value, nn.Module) else [value]


def _traits(value: Any, key: str) -> Iterator[Any]:
    """Yields what tells an object from another: its code, its plain attributes and its constant tensors.

    A model's weights do not count, since a run that continues takes those from its checkpoint. Neither do a
    dataset's attributes, since the fingerprint of its samples covers them.
    """
    if isinstance(value, Tensor | np.ndarray):
        yield sample_bytes(value)
        return
    if isinstance(value, partial):
        for name, item in [("", value.func), *enumerate(value.args), *value.keywords.items()]:
            yield name, _plain(item), *_traits(item, key)
        return
    for part in _parts_of(value):
        yield describe_code(part)
        if key.rpartition(".")[2] not in _SPLITS:
            attributes = getattr(part, "__dict__", {})
            names = sorted(name for name in attributes if name != "training" and name[0] != "_")
            yield [(name, _plain(attributes[name])) for name in names]
    if isinstance(value, nn.Module):
        yield [(name, each.shape, each.requires_grad) for name, each in value.named_parameters()]
        if key == "loss":
            yield sample_bytes(list(value.buffers()))


def _plain(value: Any) -> Any:
    """Returns a number or a text as it is, a function by its name, and anything larger by its type."""
    if isinstance(value, list | tuple) and len(value) <= 64:
        return [_plain(item) for item in value]
    if value is None or isinstance(value, int | float | str):
        return value
    return getattr(value, "__qualname__", type(value).__qualname__)


def prepared(objects: Mapping[str, Any], precision: str) -> dict[str, LiveObject]:
    """Casts live modules to the run's precision, and prepares a way to copy each model for the checks."""
    result = {}
    for key, value in objects.items():
        if isinstance(value, nn.Module) and precision == "fp64":
            value.double()
        is_model = isinstance(value, nn.Module) and "model" in key.split(".")[:3:2]
        result[key] = _live_model(key, value, precision) if is_model else LiveObject(value)
    return result


def _live_model(key: str, model: nn.Module, precision: str) -> LiveObject:
    if model in _split_models or any(is_sharded(each) or each.is_meta for each in model.parameters()):
        raise InputError(
            f"{key}: its weights are sharded or missing, as after a parallel run. Build it anew."
        )
    if precision != "fp64" and {each.dtype for each in model.parameters()} == {torch.float64}:
        cure = "Give training.precision=fp64, or call its method float()."
        raise InputError(f"{key}: its weights are float64, but the run's precision is {precision}. {cure}")
    try:
        return LiveObject(model, partial(_without_weights, _without_weights(model)))
    except (RuntimeError, TypeError, copy.Error) as error:
        raise InputError(
            f"{key}: copy.deepcopy fails on it ({error}), and the run's checks need a copy. Name it by "
            "_target_ instead."
        ) from error


def _without_weights(model: nn.Module) -> nn.Module:
    """Returns a copy on the CPU. Its parameters are uninitialised, so they take no memory yet."""
    memo: dict[int, Any] = {}
    for parameter in model.parameters():
        with suppress(ValueError):  # A lazy parameter has no shape yet. The run refuses it.
            empty = torch.empty_like(parameter, device="cpu")
            memo[id(parameter)] = nn.Parameter(empty, parameter.requires_grad)
    # `weight_norm`, for example, keeps a result with a history, which `deepcopy` refuses.
    for value in itertools.chain.from_iterable(vars(module).values() for module in model.modules()):
        if isinstance(value, Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo).cpu()


def _models(objects: Mapping[str, LiveObject]) -> list[nn.Module]:
    return [each.original for each in objects.values() if each.copy]


def weights_checksum(objects: Mapping[str, LiveObject]) -> str | None:
    """Returns a checksum of the present weights of the live models, or None if there is no such model."""
    checksums = []
    for model in _models(objects):
        refuse_unsaveable(model)
        checksums.append(checksum("", named_tensors(model)))
    return fingerprint(checksums) if checksums else None


@contextmanager
def borrowed(objects: Mapping[str, LiveObject], training: Training) -> Iterator[None]:
    """Undoes the run's changes to the live models' settings after the block, such as frozen parameters."""
    models = _models(objects)
    trainable = [(each, each.requires_grad) for model in models for each in model.parameters()]
    attributes = [(vars(each), dict(vars(each))) for model in models for each in model.modules()]
    try:
        yield
    finally:
        for parameter, requires_grad in trainable:
            parameter.requires_grad_(requires_grad)
        for now, before in attributes:
            for name in _SET_BY_THE_RUN:
                now.pop(name, None)
            now.update({name: before[name] for name in _SET_BY_THE_RUN if name in before})
        if training.min_world_size > 1:
            _split_models.update(models)


def note_digests(config: Mapping[str, Any], objects: Mapping[str, LiveObject]) -> None:
    """Records the objects' digests at the close, so that changes made by training do not block a resume."""
    for recipe in live_recipes(config):
        if found := objects.get(recipe["key"]):
            for name, digest in _digests(recipe["key"], found.original).items():
                _first_digests[config["run_dir"], recipe["key"], digest] = recipe[name]


def share_constants(config: dict[str, Any], channel: Channel) -> None:
    """Gives all ranks the digests of rank 0's global constants, since a constant such as `RANK` differs."""
    of_main = channel.broadcast({recipe["key"]: recipe["constants"] for recipe in live_recipes(config)})
    for recipe in live_recipes(config):
        recipe["constants"] = of_main.get(recipe["key"])


def settle_digests(config: dict[str, Any], saved: Mapping[str, Any], accepts_changes: bool) -> None:
    """Gives the recipes in `config` the digests of the `saved` config, if they stand for the same objects.

    An object that differs raises an `InputError`, unless `accepts_changes` is set.
    """
    before = {recipe["key"]: recipe for recipe in live_recipes(saved)}
    for recipe in live_recipes(config):
        first = before.get(recipe["key"], recipe)
        for name, difference in _DIFFERENCES.items():
            at_first = _first_digests.get((config["run_dir"], recipe["key"], recipe[name]))
            if first[name] not in (recipe[name], at_first) and not accepts_changes:
                raise InputError(
                    f"{config['run_dir']} was started with another {recipe['key']}: {difference}. For a new "
                    "experiment, use another run_dir. To continue this run with today's objects, give "
                    "runner.start code='current'."
                )
        recipe.update(first)
