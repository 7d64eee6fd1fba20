"""Defines a model that answers prompts with text, for the command `generate` and `validation.prompts`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch

from runner.config.prompt import Prompt
from runner.contracts.values import Forward


@dataclass(frozen=True)
class Answer:
    """Holds the text that a model has written."""

    text: str
    """The answer, without the prompt."""
    cut_by: str | None = None
    """The limit that ended the text, such as `max_new_tokens=128`, or None if the model ended it."""


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """Holds what a model needs from the engine while it writes an answer."""

    device: torch.device
    """The device on which the model expects its inputs."""
    agree: Callable[[int], int | None]
    """Takes this rank's choice of the next token, and returns the token that all ranks must use.

    Rounding may make the ranks choose differently. None means that the answer must end at once.
    """
    pipeline: Forward | None
    """Calls the model's `forward` across the stages of a pipeline, in which no rank has all layers.

    It is None at any other layout. The model may then call its submodules itself, and keep a cache.
    """


@runtime_checkable
class Generative(Protocol):
    """A model that answers prompts with text, for the command `generate` and for `validation.prompts`."""

    def prepare_answer(self, prompt: Prompt) -> Callable[[Decoding], Answer]:
        """Reads a prompt and its images, and returns a function that answers it with the present weights.

        It raises an `OptionError` for a key of the prompt that the model cannot follow. The function runs on
        all ranks, in evaluation mode and with autograd off. It must pass each token through `Decoding.agree`.
        """
