"""Defines optional abilities of a model or an optimizer. A class needs the members, but no base class."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn

from runner.config.export_format import ExportFormat
from runner.contracts.values import Recipe


@runtime_checkable
class SelfDescribing(Protocol):
    """A model whose file can be given to `evaluate` and `predict` without its run directory."""

    def usage(self) -> dict[str, Recipe]:
        """Returns the `data` and `loss` configs that the model works with, without any file names."""


@runtime_checkable
class Traceable(Protocol):
    """A model whose `forward` takes more than tensors, but which has a part that `torch.export` can trace."""

    def as_program(self, *arguments: Any) -> tuple[nn.Module, tuple[Tensor, ...]]:
        """Returns the module to trace and its example inputs, given the arguments of one `forward` call."""


@runtime_checkable
class Exportable(Protocol):
    """A model that can be written in the formats of its own field."""

    export_formats: Mapping[str, ExportFormat]
    """The formats, by the name that `export format=NAME` selects."""


@runtime_checkable
class ElementwiseOptimizer(Protocol):
    """An optimizer class that may be run on the shards of parameters, at ZeRO stages 2 and 3.

    Any other optimizer is given whole tensors, which costs two all-to-all exchanges in each step.
    """

    elementwise: bool
    """True if each entry's update depends only on that entry's value, gradient and state, as in Adam."""
