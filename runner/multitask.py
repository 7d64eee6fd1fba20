"""Multi-task learning: one model with a branch for each task, in which the branches share some modules."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from runner.base.errors import InputError, suggest
from runner.contracts import Forward, Measurement, Progress, Task

log = logging.getLogger(__name__)


class MultiTask(nn.Module):
    """The model of a multi-task run, in which the tasks' models share some of their modules.

    A run with the key `tasks` builds it, and `runner.load` returns it. Each task's whole model is called its
    *branch*, and is `model.tasks[NAME]`. Call a branch as `model(NAME, *arguments)`.

    Args:
        tasks: The model of each task, by the task's name.
        shared: The paths of the modules to share, such as `"network.blocks"`. All branches then use the first
            task's module at that path. Its tensors must have the same shapes in each branch.
    """

    def __init__(self, tasks: Mapping[str, nn.Module], shared: Sequence[str]) -> None:
        super().__init__()
        for name in tasks:
            if hasattr(nn.ModuleDict(), name):
                raise InputError(f"tasks.{name}: torch.nn.Module reserves this name. Rename the task.")
        self.tasks = nn.ModuleDict(tasks)
        for path, name, kept, _ in _shared_pairs(tasks, shared):
            tasks[name].set_submodule(path, kept)

    def forward(self, task: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Calls the branch of `task` with the other arguments."""
        return self.tasks[task](*arguments, **keywords)


def _shared_pairs(
    tasks: Mapping[str, nn.Module], shared: Sequence[str]
) -> Iterator[tuple[str, str, nn.Module, nn.Module]]:
    """Yields `(path, task, kept, dropped)` for each shared path and each task but the first.

    `kept` is the first task's module at `path`, and `dropped` is the module of `task` that it replaces.
    """
    first, *others = tasks
    for path in shared:
        kept = _submodule(tasks, first, path)
        for name in others:
            dropped = _submodule(tasks, name, path)
            if _shapes(dropped) != _shapes(kept):
                problem = f"'{path}' has other shapes in task {name} than in {first}"
                raise InputError(f"shared: {problem}. Give both models the same sizes, or share less.")
            yield path, name, kept, dropped


def _submodule(tasks: Mapping[str, nn.Module], task: str, path: str) -> nn.Module:
    """Returns the module at `path` in a task's branch, or raises an error that suggests valid paths."""
    modules = dict(tasks[task].named_modules(remove_duplicate=False))
    if not path or path not in modules:
        paths = [name for name in modules if name and name.count(".") <= path.count(".") + 1]
        raise InputError(f"shared: the model of task {task} has no module '{path}'. {suggest(path, paths)}")
    return modules[path]


def _shapes(module: nn.Module) -> dict[str, Any]:
    return {name: x.shape if isinstance(x, Tensor) else None for name, x in module.state_dict().items()}


def compare_shared_modules(tasks: Mapping[str, nn.Module], shared: Sequence[str]) -> None:
    """Refuses to share modules of different classes, or with different attributes.

    The first task's module would compute something else than the other task's config says. A different
    dropout probability changes no prediction, so it only gives a warning.
    """
    for path, task, kept, dropped in _shared_pairs(tasks, shared):
        _compare(kept, dropped, path, next(iter(tasks)), task)


def _compare(kept: nn.Module, dropped: nn.Module, path: str, first: str, task: str) -> None:
    """Compares a shared module of the task `first` with the one that it replaces in `task`, in depth."""
    kept_modules = dict(kept.named_modules(prefix=path, remove_duplicate=False))
    dropped_modules = dict(dropped.named_modules(prefix=path, remove_duplicate=False))
    for name in kept_modules | dropped_modules:
        used = type(kept_modules.get(name)).__name__
        wanted = type(dropped_modules.get(name)).__name__
        if used != wanted:
            raise InputError(
                f"shared: {name} is a {used} in task {first}, but a {wanted} in {task}. Give both tasks the "
                "same kind of module, or share less."
            )
        for key, value in vars(dropped_modules[name]).items():
            used = _name_or_value(vars(kept_modules[name]).get(key))
            wanted = _name_or_value(value)
            if isinstance(wanted, int | float | str | tuple) and str(used) != str(wanted) and key[0] != "_":
                problem = f"{name} runs with {key}={used} of task {first}, not the {wanted} of {task}"
                if "drop" not in f"{type(kept_modules[name]).__name__} {key}".lower():
                    raise InputError(f"shared: {problem}. Give both tasks the same value, or share less.")
                log.warning("shared: %s. That task's own modules do use its value.", problem)


def _name_or_value(attribute: Any) -> Any:
    """Returns the name of a function or class, such as an activation, and any other value as it is."""
    return getattr(attribute, "__name__", attribute)


class BranchTask:
    """Wraps a task, so that the task sees only its own branch of a `MultiTask` model.

    The engine passes the whole model to a task's methods. This wrapper passes on a function that calls the
    branch instead. All other attributes are those of the wrapped task.
    """

    _METHODS_WITH_MODEL = (
        "call",
        "loss_sums",
        "score_sums",
        "examples",
        "check_at_start",
        "inspect",
        "write_predictions",
    )

    def __init__(self, task: Task, branch: str) -> None:
        self._task = task
        self.branch = branch

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._task, name)
        return partial(self._on_branch, attribute) if name in self._METHODS_WITH_MODEL else attribute

    def measurements(self, progress: Progress, num_groups: int, group_size: int) -> list[Measurement]:
        """Returns the task's `measurements`, made on its branch."""
        return self._measured_on_branch(self._task.measurements(progress, num_groups, group_size))

    def whole_measurements(self) -> list[Measurement]:
        """Returns the task's `whole_measurements`, made on its branch."""
        return self._measured_on_branch(self._task.whole_measurements())

    def _measured_on_branch(self, measurements: list[Measurement]) -> list[Measurement]:
        return [Measurement(each.kind, partial(self._on_branch, each.residuals)) for each in measurements]

    def _on_branch(self, method: Callable[..., Any], model: Forward, *arguments: Any) -> Any:
        return method(partial(model, self.branch), *arguments)
