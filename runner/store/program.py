"""A `torch.export` program, which runs with torch alone."""

import io
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from runner.base.errors import InputError
from runner.store.files import write_atomically

_CURE = "Export it without format=program, and open that with runner.load."


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor | int | float | str | None)


def write_program(
    module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], path: Path
) -> None:
    """Each axis of the inputs stays free unless the model fixes it. The program is checked on the example."""
    expected = module(*arguments, **keywords)
    if not _is_plain((arguments, keywords, expected)):
        raise InputError(f"This model takes or gives more than tensors, so it makes no program. {_CURE}")
    shapes: Any = torch.export.ShapesCollection()
    for tensor in (leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, Tensor)):
        shapes[tensor] = {axis: torch.export.Dim.AUTO for axis, size in enumerate(tensor.shape) if size > 1}
    buffer = io.BytesIO()
    try:
        program = torch.export.export(module, arguments, keywords, dynamic_shapes=shapes)
        torch.testing.assert_close(program.module()(*arguments, **keywords), expected)
        program.example_inputs = None  # They are samples of the user's data.
        torch.export.save(program, buffer)
    except Exception as error:  # Tracing fails in as many ways as there are models.
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        raise InputError(f"torch.export cannot capture this model ({cause}). {_CURE}") from error
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, buffer.getvalue())
