"""Several tasks over one model: a branch for each, with some modules in common."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from runner.base.errors import InputError, suggest
from runner.contracts import Batch, Forward, Measurement, Progress, Task


class MultiTask(nn.Module):
    """`tasks[name]` is a whole model. The modules at the paths `shared` are one object in all of them."""

    def __init__(self, tasks: Mapping[str, nn.Module], shared: Sequence[str]) -> None:
        super().__init__()
        for name in tasks:
            if hasattr(nn.ModuleDict(), name):
                raise InputError(f"tasks.{name}: torch's modules use this name themselves. Choose another.")
        self.tasks = nn.ModuleDict(tasks)
        first, *others = tasks
        for path in shared:
            common = self._part(first, path)
            for name in others:
                if _shapes(self._part(name, path)) != _shapes(common):
                    raise InputError(f"shared: '{path}' has other shapes in task {name} than in {first}.")
                self.tasks[name].set_submodule(path, common)

    def _part(self, task: str, path: str) -> nn.Module:
        parts = dict(self.tasks[task].named_modules(remove_duplicate=False))
        if not path or path not in parts:
            paths = [name for name in parts if name and name.count(".") <= path.count(".") + 1]
            raise InputError(
                f"shared: the model of task {task} has no module '{path}'. {suggest(path, paths)}"
            )
        return parts[path]

    def forward(self, task: str, /, *arguments: Any, **keywords: Any) -> Any:
        return self.tasks[task](*arguments, **keywords)


def _shapes(module: nn.Module) -> dict[str, Any]:
    return {name: tensor.shape for name, tensor in module.state_dict().items()}


class BranchTask:
    """Stands in for a task, and hands it its own branch wherever the engine hands over the whole model."""

    _TAKE_THE_MODEL = ("loss_sums", "score_sums", "examples", "inspect", "write_predictions")

    def __init__(self, task: Task, branch: str) -> None:
        self._task, self._branch = task, branch

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._task, name)
        return partial(self._on_branch, attribute) if name in self._TAKE_THE_MODEL else attribute

    def measurements(self, progress: Progress, num_groups: int, group_size: int) -> list[Measurement]:
        own = self._task.measurements(progress, num_groups, group_size)
        return [Measurement(each.kind, partial(self._on_branch, each.residuals)) for each in own]

    def _on_branch(self, method: Callable[..., Any], model: Forward, *arguments: Batch) -> Any:
        return method(partial(model, self._branch), *arguments)
