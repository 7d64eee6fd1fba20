"""Several tasks over one model: a branch for each, with some modules in common."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from runner.base.errors import InputError, suggest
from runner.contracts import Batch, Forward, Measurement, Progress, Task

log = logging.getLogger(__name__)


class MultiTask(nn.Module):
    """One model for several tasks. `tasks[name]` is a task's whole model, which is called its branch.

    The modules at the paths `shared` become one object in all branches: the first task's. Their tensors must
    have the same shapes in each.
    """

    def __init__(self, tasks: Mapping[str, nn.Module], shared: Sequence[str]) -> None:
        super().__init__()
        for name in tasks:
            if hasattr(nn.ModuleDict(), name):
                raise InputError(f"tasks.{name}: torch's modules use this name themselves. Choose another.")
        self.tasks = nn.ModuleDict(tasks)
        for path, name, kept, _ in _shared_pairs(tasks, shared):
            tasks[name].set_submodule(path, kept)

    def forward(self, task: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Calls the branch of `task` with the other arguments."""
        return self.tasks[task](*arguments, **keywords)


def _shared_pairs(
    tasks: Mapping[str, nn.Module], shared: Sequence[str]
) -> Iterator[tuple[str, str, nn.Module, nn.Module]]:
    """Yields each shared path, each task but the first, the first task's module there, and this task's."""
    first, *others = tasks
    for path in shared:
        kept = _submodule(tasks, first, path)
        for name in others:
            dropped = _submodule(tasks, name, path)
            if _shapes(dropped) != _shapes(kept):
                raise InputError(f"shared: '{path}' has other shapes in task {name} than in {first}.")
            yield path, name, kept, dropped


def _submodule(tasks: Mapping[str, nn.Module], task: str, path: str) -> nn.Module:
    modules = dict(tasks[task].named_modules(remove_duplicate=False))
    if not path or path not in modules:
        paths = [name for name in modules if name and name.count(".") <= path.count(".") + 1]
        raise InputError(f"shared: the model of task {task} has no module '{path}'. {suggest(path, paths)}")
    return modules[path]


def _shapes(module: nn.Module) -> dict[str, Any]:
    return {name: getattr(tensor, "shape", None) for name, tensor in module.state_dict().items()}


def compare_shared_modules(tasks: Mapping[str, nn.Module], shared: Sequence[str]) -> None:
    """Refuses to share modules of different classes, and warns of attributes that differ.

    Another class computes another function. Another attribute, such as a dropout rate, may be harmless.
    """
    for path, task, kept, dropped in _shared_pairs(tasks, shared):
        _compare(kept, dropped, path, next(iter(tasks)), task)


def _compare(kept: nn.Module, dropped: nn.Module, path: str, first: str, task: str) -> None:
    ours, theirs = (dict(each.named_modules(prefix=path, remove_duplicate=False)) for each in (kept, dropped))
    for name in ours | theirs:
        used, wanted = (type(side.get(name)).__name__ for side in (ours, theirs))
        if used != wanted:
            raise InputError(
                f"shared: {name} is a {used} in task {first}, but a {wanted} in {task}. Share less."
            )
        for key, value in vars(theirs[name]).items():
            used, wanted = (getattr(v, "__name__", v) for v in (vars(ours[name]).get(key), value))
            if isinstance(wanted, int | float | str | tuple) and str(used) != str(wanted) and key[0] != "_":
                problem = f"{name} runs with {key}={used} of task {first}, not the {wanted} of {task}"
                log.warning("shared: %s, which only an export of that branch alone would follow.", problem)


class BranchTask:
    """Stands in for a task, and hands it its own branch wherever the engine hands over the whole model."""

    _TAKE_THE_MODEL = (
        "call",
        "loss_sums",
        "score_sums",
        "examples",
        "check_at_start",
        "inspect",
        "write_predictions",
    )

    def __init__(self, task: Task, branch: str) -> None:
        self._task, self.branch = task, branch

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._task, name)
        return partial(self._on_branch, attribute) if name in self._TAKE_THE_MODEL else attribute

    def measurements(self, progress: Progress, num_groups: int, group_size: int) -> list[Measurement]:
        return self._measured_on_branch(self._task.measurements(progress, num_groups, group_size))

    def whole_measurements(self) -> list[Measurement]:
        return self._measured_on_branch(self._task.whole_measurements())

    def _measured_on_branch(self, own: list[Measurement]) -> list[Measurement]:
        return [Measurement(each.kind, partial(self._on_branch, each.residuals)) for each in own]

    def _on_branch(self, method: Callable[..., Any], model: Forward, *arguments: Batch) -> Any:
        return method(partial(model, self.branch), *arguments)
