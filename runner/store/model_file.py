"""Writes and reads a model file: the weights, and the recipe that rebuilds the model."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from runner.base.drafts import replacing
from runner.base.errors import InputError, suggest
from runner.base.heartbeat import beat
from runner.config.binding import refuse_conflicts
from runner.config.options import OptionError
from runner.config.recipes import build, locate, targets_in
from runner.contracts import Recipe, named_tensors
from runner.parallel.deferred import Deferred
from runner.parallel.host_generators import restoring_host_generators, seed_host_generators
from runner.parallel.shards import local, local_index
from runner.store.checkpoints import FROZEN, list_checkpoints, read_checkpoint
from runner.store.code_copy import CodeCopy
from runner.store.code_import import code_in_use, code_with, sources_of
from runner.store.files import DamagedFile, write_atomically
from runner.store.frozen import with_frozen, without_frozen
from runner.store.stored_run import StoredRun
from runner.store.tensors import SavedTensors, can_be_saved, checksum, read_part, serialised, unread
from runner.store.upgrade import FORMAT, upgraded
from runner.store.user_modules import todays

log = logging.getLogger(__name__)

MULTI_TASK = "runner.MultiTask"
HALVES = (torch.float16, torch.bfloat16)
_NEEDS = {
    "best": "A run keeps them if it has best.keep=1 or more, and has validated.",
    "ema": "A run keeps them if it has training.ema_decay.",
    "best_ema": "A run keeps them if it has training.ema_decay and best.keep.",
}


@dataclass(frozen=True)
class SavedModel:
    """A model's recipe and weights, from a model file or a checkpoint."""

    recipe: Recipe
    dtype: str
    """`float32` or `float64`: torch's default while the recipe is built."""
    weights: Mapping[str, Tensor]
    origins: Mapping[str, Recipe] = field(default_factory=dict)
    """For each task, the recipe of the pretrained model that it started from."""
    has_final_bias: bool = False
    """Whether `training.final_bias` has been fitted to these weights."""
    checksums_of_code: Mapping[str, str] = field(default_factory=dict)
    """Of a model file: the SHA-256 of each of the user's modules that the recipe imported."""
    seed: int | None = None
    """The seed with which the model was built. It repeats random values that are kept outside the weights."""
    needs_frozen: bool = False
    """Of a model file: whether some of the weights have come from its run's frozen copy."""

    @property
    def branches(self) -> list[str]:
        """The names of the tasks of a multi-task model. Any other model has none."""
        return list(self.recipe["tasks"]) if self.recipe["_target_"] == MULTI_TASK else []

    def branch(self, name: str | None, key: str) -> "SavedModel":
        """Returns the model of the task `name`, with the shared modules. Errors name the option `key`."""
        if not self.branches:
            if name is None:
                return self
            raise OptionError(key, name, "the saved model has a single task. Leave this unset.")
        if name is None or name not in self.branches:
            raise OptionError(key, name, f"choose one of the saved tasks. {suggest(name, self.branches)}")
        if not foreign_target(self.recipe):
            # Built alone, the branch would follow its own options where it was trained with the first task's.
            tasks = self.recipe["tasks"]
            refuse_conflicts({each: tasks[each] for each in (self.branches[0], name)}, self.recipe["shared"])
        # A shared module is stored once, with the first task.
        common = [f"tasks.{self.branches[0]}.{path}." for path in self.recipe["shared"]]
        own = [stored for stored in self.weights if stored.startswith((f"tasks.{name}.", *common))]
        weights = {stored.split(".", 2)[2]: self.weights[stored] for stored in own}
        return SavedModel(self.recipe["tasks"][name], self.dtype, weights)

    def header(self) -> dict[str, object]:
        """Returns what a checkpoint or model file stores of the model besides its weights."""
        return {"recipe": self.recipe, "dtype": self.dtype, "origins": self.origins, "seed": self.seed}

    def write(self, path: Path, *, in_run: bool = False) -> bool:
        """Writes a model file atomically. It stands alone, unless it is one of the files `in_run`.

        Those may leave out the frozen weights that their run has stored. Returns whether it does.
        """
        weights, frozen = without_frozen(self.weights, path) if in_run else (self.weights, {})
        checksums = {name: source.sha256 for name, source in sorted(sources_of(self.recipe).items())}
        code = {"code": checksums or self.checksums_of_code} if checksums or self.checksums_of_code else {}
        header = json.dumps(
            {"format": FORMAT, **self.header(), "has_final_bias": self.has_final_bias, **code, **frozen}
        )
        metadata = {"runner": header, "sha256": checksum(header, weights)}
        write_atomically(path, serialised(weights, metadata))
        return bool(frozen)

    def build(self) -> nn.Module:
        """Builds the model on the CPU, and loads the weights. No random number generator is advanced."""
        previous = torch.get_default_dtype()
        dtype = torch.float64 if self.dtype == "float64" else torch.float32
        torch.set_default_dtype(dtype)
        try:
            with restoring_host_generators():
                if self.seed is not None:
                    seed_host_generators(self.seed)
                module = build(self.recipe)
        finally:
            torch.set_default_dtype(previous)
        halves = (name for name, tensor in named_tensors(module).items() if tensor.dtype in HALVES)
        # A model that is built in half precision was upcast for training, if its weights were saved so.
        if any(unread(self.weights)[name].dtype == dtype for name in halves if name in self.weights):
            widen(module, dtype)
        load_weights(named_tensors(module), self.weights)
        return module


def write_pretrained(module: Any, folder: Path) -> None:
    """Calls the model's `save_pretrained`. The folder replaces an earlier one only once it is complete."""
    if not hasattr(module, "save_pretrained"):
        raise OptionError("format", "transformers", "this model has no save_pretrained. Use safetensors.")
    with replacing(folder) as draft:
        module.save_pretrained(str(draft))


def widen(
    module: nn.Module,
    dtype: torch.dtype,
    autocast: torch.dtype | None = None,
    deferred: Deferred | None = None,
) -> None:
    """Casts a model's half-precision tensors to `dtype`, since half precision would round updates away.

    Frozen matrices that have the type `autocast` keep it, which saves memory and changes no result.
    """
    for tensor in (*module.parameters(), *module.buffers()):
        is_frozen_matrix = isinstance(tensor, nn.Parameter) and not tensor.requires_grad and tensor.ndim > 1
        if tensor.dtype in HALVES and not (is_frozen_matrix and tensor.dtype == autocast):
            (deferred or Deferred()).cast(tensor, dtype)


def refuse_unsaveable(module: nn.Module) -> None:
    """Refuses a model whose `state_dict` holds anything that a safetensors file cannot.

    An entry `_metadata` is allowed. It describes the model, as the recipe does, so it need not be saved.
    """
    held = set(map(id, (*module.parameters(), *module.buffers())))
    for name, value in module.state_dict(keep_vars=True).items():
        if not name.endswith("_metadata") and id(value) not in held:
            raise InputError(
                f"model: its state_dict has '{name}', which cannot be saved. Keep that in a buffer."
            )
        if id(value) in held and not can_be_saved(value):
            cure = "Use a dense, initialised tensor, and store complex128 as pairs of real numbers."
            raise InputError(f"model: {name}, of {value.dtype}, cannot be saved. {cure}")


def mismatches(tensors: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> dict[str, str]:
    """Returns what is wrong with each tensor that is missing from `saved`, unused, or of another shape."""
    problems = {name: "is missing" for name in tensors if name not in saved}
    problems |= {name: "is unused" for name in saved if name not in tensors}
    for name, tensor in tensors.items():
        if name in saved and (shape := unread(saved)[name].shape) != tensor.shape:
            problems[name] = f"has shape {tuple(shape)}, not {tuple(tensor.shape)}"
    return problems


def refuse_mismatches(problems: Mapping[str, str], cure: str = "") -> None:
    """Raises an `InputError` that lists the first `problems`, if there are any."""
    if problems:
        shown = "; ".join(f"{name} {problem}" for name, problem in list(problems.items())[:12])
        more = f"; and {len(problems) - 12} more" if len(problems) > 12 else ""
        raise InputError(f"The saved weights do not fit the model: {shown}{more}. {cure}".strip())


@torch.no_grad()
def load_weights(
    tensors: Mapping[str, Tensor], saved: Mapping[str, Tensor], whole: Mapping[str, Tensor] | None = None
) -> None:
    """Copies the `saved` weights into `tensors`, reading only this rank's shard of each.

    The weights must fit the model exactly. If this rank holds only some tensors, `whole` has all of the
    model's.
    """
    refuse_mismatches(mismatches(whole or tensors, saved))
    for name, tensor in tensors.items():
        local(tensor).copy_(read_part(saved, name, local_index(tensor)))
        beat()


def read_model(path: Path, weights: str = "last") -> SavedModel:
    """Reads a model file, a checkpoint or a run directory. `weights` chooses among the sets that it holds."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a run directory, a checkpoint or a model file.")
    if (path / "manifest.json").exists():
        return _from_checkpoint(path, weights)
    if path.is_dir():
        return _from_run(StoredRun(path), weights)
    if weights != "last":
        raise InputError(
            f"{path} holds one set of weights, so '{weights}' cannot be chosen from it. Name its run "
            "directory instead."
        )
    return _from_file(path)


def _from_file(path: Path) -> SavedModel:
    tensors = SavedTensors([path])
    # The checksum covers the header, so it is stored beside it. Other programs may have added entries too.
    beside = {key: value for key, value in tensors.metadata.items() if key == "sha256"}
    try:
        text = tensors.metadata["runner"]
        header = upgraded("model", json.loads(text) | beside, path)
        saved = SavedModel(
            header["recipe"],
            header["dtype"],
            tensors,
            header["origins"],
            header["has_final_bias"],
            dict(header.get("code", {})),
            header.get("seed"),
        )
        is_intact = header["sha256"] is None or header["sha256"] == checksum(text, tensors)
        if is_intact and FROZEN in header:
            saved = replace(saved, weights=with_frozen(tensors, header[FROZEN], path), needs_frozen=True)
    except (KeyError, ValueError, TypeError, RecursionError) as error:
        if "runner" not in tensors.metadata:
            raise InputError(
                f"{path} holds tensors but no model recipe: runner did not write it. To train from these "
                "weights, give the file as init_from."
            ) from error
        is_intact = False
    if not is_intact:
        raise DamagedFile(f"{path} does not match its checksum. Copy or export it again.")
    return saved


def _from_checkpoint(folder: Path, weights: str) -> SavedModel:
    checkpoint = read_checkpoint(folder)
    tensors: Mapping[str, Tensor] = checkpoint.tensors.within("model")
    if weights != "last":
        if weights != "ema" or not checkpoint.tensors.within("ema"):
            raise InputError(f"{folder} has no '{weights}' weights. {_NEEDS.get(weights, '')}")
        tensors = checkpoint.tensors.within("model", "ema")
    return SavedModel(**checkpoint.content["model"], weights=tensors)


def _from_run(run: StoredRun, weights: str) -> SavedModel:
    choices = ("last", *_NEEDS)
    if weights not in choices:
        raise OptionError("weights", weights, f"not a valid choice. {suggest(weights, choices)}")
    if weights.startswith("best"):
        if not (ranking := run.summary.get(weights)):
            raise InputError(f"{run.path} has no '{weights}' weights. {_NEEDS[weights]}")
        return read_model(run.best_file(weights, int(ranking[0]["step"])))
    final = run.average_file if weights == "ema" else run.model_file
    if run.is_finished and final.exists():
        return read_model(final)
    if not (checkpoints := list_checkpoints(run.checkpoints)):
        raise InputError(f"{run.path} holds no saved weights: neither a model nor a checkpoint.")
    try:
        return _from_checkpoint(checkpoints[-1], weights)
    except DamagedFile as error:
        raise DamagedFile(f"{error} Resume the run, or name an earlier checkpoint.") from error


def load(
    path: Path | str,
    *,
    weights: str = "last",
    branch: str | None = None,
    trust: bool = False,
    code: Literal["saved", "current"] = "saved",
) -> nn.Module:
    """Loads a trained model for inference. It needs neither the run's config nor its data.

    Args:
        path: A run directory, a checkpoint folder or a model file.
        weights: Which weights of a run to load: `"last"`, `"best"`, `"ema"` or `"best_ema"`.
        branch: For a multi-task model, the name of the task whose model you want.
        trust: Allows a model with classes from outside `runner`, such as your own. Building it imports and
            runs the code that the file names, so set this only for files that you trust.
        code: Which version of your own modules builds the model: `"saved"` for the copy in the run's `code/`,
            or `"current"` for the files as they are now. Modules that you have imported stay as they are.

    Returns:
        The model, on the CPU and in evaluation mode. It includes any normalisation, so its inputs and outputs
            are in the units of the data.

    Raises:
        InputError: If the file is missing or damaged, if it lacks these weights, or if it needs `trust`.

    Example:
        ```python
        import runner

        model = runner.load("runs/a", weights="best")
        ```
    """
    if code not in ("saved", "current"):
        raise OptionError("code", code, f"not a valid choice. {suggest(code, ('saved', 'current'))}")
    saved = read_model(Path(path).expanduser(), weights)
    # Built alone, a task's model would follow its own options where it was trained with the first task's.
    is_picked = branch in saved.branches and (trust or not foreign_target(saved.recipe))
    if branch is not None and not is_picked:
        saved = saved.branch(branch, "branch")
    if not trust and (target := foreign_target(saved.recipe)):
        raise InputError(
            f"{path} would run {target}, which is not a built-in model. Pass trust=True if you trust the "
            "file."
        )
    with _importing(Path(path).expanduser(), saved, code) if trust else _within_its_weights(saved, path):
        module = saved.build().eval()
    return module.get_submodule(f"tasks.{branch}") if is_picked else module


def refuse_edited_code(path: Path, saved: SavedModel) -> None:
    """Refuses a model file that lies apart from its run, if today's modules are not those that it ran."""
    then = saved.checksums_of_code
    in_use = code.sources if (code := code_in_use()) else {}
    found = filter(None, (in_use.get(name) or todays(name) for name in then))
    if changed := [source.origin for source in found if source.sha256 != then[source.name]]:
        raise InputError(
            f"The code has changed since {path} was written: {', '.join(changed)}. A model file holds no "
            "code. Name its run, which does, or give code=current to put the weights into today's classes."
        )


def _importing(path: Path, saved: SavedModel, code: str) -> AbstractContextManager[object]:
    """Returns a context in which imports give the chosen code of the run that `path` belongs to."""
    copy = CodeCopy.of_weights(path)
    if not foreign_target(saved.recipe):
        return nullcontext()
    if not copy.exists:
        if code == "saved":
            refuse_edited_code(path, saved)
        return code_with(sources_of(saved.recipe)).in_use()
    if code == "current":
        return code_with(copy.todays()).in_use()
    chosen = code_with(copy.read())
    if chosen is not code_in_use() and (changed := ", ".join(copy.differences())):
        log.warning("Today's files differ from those in %s: %s. The copy is used.", copy.path, changed)
    return chosen.in_use()


@contextmanager
def _within_its_weights(saved: SavedModel, path: Path | str) -> Iterator[None]:
    """Stops building a recipe that asks for more parameters than the file holds."""
    stored = sum(tensor.numel() for tensor in unread(saved.weights).values())
    # Each task builds its own shared modules before it drops them, and tying registers a weight again.
    left = 3 * stored * max(len(saved.branches), 1)

    def count(module: nn.Module, name: str, parameter: Tensor) -> None:
        nonlocal left
        if (left := left - parameter.numel()) < 0:
            raise InputError(f"{path} describes a larger model than its weights fill. Export it again.")

    try:
        with nn.modules.module.register_module_parameter_registration_hook(count):
            yield
    except (RuntimeError, MemoryError) as error:
        raise InputError(f"{path} describes a model that cannot be built ({error}).") from error


def foreign_target(recipe: Recipe) -> str | None:
    """Returns the first `_target_` in `recipe` that is no public `nn.Module` class of this package."""
    for target in targets_in(recipe):
        package, _, name = target.rpartition(".")
        is_ours = re.fullmatch(r"runner(\.domains\.\w+)?", package) and name in locate(package).__all__
        found = locate(target) if is_ours else None
        if not (isinstance(found, type) and issubclass(found, nn.Module)):
            return target
    return None
