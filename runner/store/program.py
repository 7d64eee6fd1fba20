"""Writes a model as a `torch.export` program, which runs with torch alone, or converts that to ONNX."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from runner.base.errors import InputError, import_extra
from runner.store.files import write_atomically

_ADVICE = "Leave out `format` to export a model file, which runner.load opens."


def _is_plain(value: Any) -> bool:
    """Tells whether a value holds only tensors and scalars, in plain dicts, lists and tuples."""
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor | int | float | str | None)


def write_program(
    module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], path: Path
) -> None:
    """Traces `module` on one example of its arguments, and saves the program."""
    program = _captured(module, arguments, keywords)
    buffer = io.BytesIO()
    with _explaining_errors("torch.export"):
        program.example_inputs = None  # They are samples of the user's data.
        torch.export.save(program, buffer)
    write_atomically(path, buffer.getvalue())


def write_onnx(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], path: Path) -> None:
    """Traces `module`, converts it to ONNX, and checks the result on the example in ONNX Runtime."""
    runtime = import_extra("onnxruntime", "onnx")
    import_extra("onnxscript", "onnx")
    program = _captured(module, arguments, keywords)
    with _explaining_errors("ONNX"):
        converted = torch.onnx.export(program, output_names=["output"], verbose=False)
        content = converted.model_proto.SerializeToString()  # type: ignore[union-attr]
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
        given = [leaf.numpy() for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, Tensor)]
        names = [
            node.name for node in program.graph.nodes if node.name in program.graph_signature.user_inputs
        ]
        feed = dict(zip(names, given, strict=True))
        found = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
        for ours, theirs in zip(tree_leaves(module(*arguments, **keywords)), found, strict=True):
            torch.testing.assert_close(
                torch.from_numpy(theirs),
                ours,
                rtol=0,
                atol=1e-4 * float(ours.nan_to_num().abs().max()),
                equal_nan=True,
            )
    write_atomically(path, content)


def _captured(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Traces `module`, and checks the program on the example. Each input axis stays dynamic if it can."""
    expected = module(*arguments, **keywords)
    if not _is_plain((arguments, keywords, expected)):
        raise InputError(
            f"This model takes or gives more than tensors, so torch.export makes no program of it. {_ADVICE}"
        )
    shapes: Any = torch.export.ShapesCollection()
    for tensor in (leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, Tensor)):
        shapes[tensor] = {axis: torch.export.Dim.AUTO for axis, size in enumerate(tensor.shape) if size > 1}
    with _explaining_errors("torch.export"):
        program = torch.export.export(module, arguments, keywords, dynamic_shapes=shapes)
        torch.testing.assert_close(program.module()(*arguments, **keywords), expected, equal_nan=True)
    return program


@contextmanager
def _explaining_errors(tool: str) -> Iterator[None]:
    """Turns any error of `tool` into an `InputError` that says how else to export the model."""
    try:
        yield
    except Exception as error:  # Tracing fails in as many ways as there are models.
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        raise InputError(f"{tool} cannot capture this model ({cause}). {_ADVICE}") from error
