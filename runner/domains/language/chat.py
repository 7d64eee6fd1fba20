"""Turns text and conversations into a model's inputs, with its own tokenizer, template and processor."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from runner.contracts import InputError
from runner.domains.language.images import ShapesOnly, open_image
from runner.domains.language.messages import Message, image_paths, is_answer, parts_of

_MARK = "\ue000"
"""A private character. It replaces a message's text, to show where a template puts that."""
_QUESTION = {"role": "user", "content": "?"}
_MARKED_ANSWER = {"role": "assistant", "content": _MARK}


class Chat:
    """Encodes what a model reads. `processor` is a tokenizer, or the processor of a vision-language model.

    A `template`, in Jinja, replaces the processor's own chat template.
    """

    def __init__(self, processor: Any, template: str | None) -> None:
        self.processor = processor
        self.takes_images = hasattr(processor, "image_processor")
        self.tokenizer = tokenizer = processor.tokenizer if self.takes_images else processor
        self.template = template or processor.chat_template or tokenizer.chat_template
        processor.chat_template = self.template
        self.placeholder = str(getattr(processor, "image_token", "")) if self.takes_images else ""
        """The text that stands for an image until the processor replaces it by the image's tokens."""
        adds_start = tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]
        self.start: list[int] = [tokenizer.bos_token_id] if adds_start else []
        """The token that the tokenizer puts before a text, if any."""

    def tokens(self, text: str) -> list[int]:
        """Returns the tokens that `text` spells, and no others."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def plain(self, text: str) -> list[int]:
        """Returns the tokens of a prompt without a template. It gets a start token only if it has none."""
        tokens = self.tokens(text)
        return tokens if tokens[:1] == self.start else self.start + tokens

    def prompt(self, messages: Sequence[Message]) -> dict[str, Tensor]:
        """Returns the inputs from which a model writes the next answer. `input_ids` is (1, length)."""
        text = self.render(messages, add_generation_prompt=True)
        if paths := image_paths(messages):
            return self.with_images([text], [paths])
        return {"input_ids": torch.tensor([self.tokens(text)])}

    def with_images(
        self, texts: Sequence[str], paths: Sequence[Sequence[str | Path]], shapes_only: bool = False
    ) -> dict[str, Tensor]:
        """Returns the processor's tensors for rendered conversations, each with its list of images.

        With `shapes_only`, which is much faster, the tokens are right but the pixels are not.
        """
        processor = self._measuring_processor if shapes_only else self.processor
        images = [list(map(open_image, each)) for each in paths]
        options = {"add_special_tokens": False, "padding": len(texts) > 1, "padding_side": "right"}
        try:
            inputs = dict(processor(text=list(texts), images=images, return_tensors="pt", **options))
        except (ValueError, IndexError, StopIteration) as error:
            raise InputError(f"the model's processor refuses the images: {error}") from error
        inputs.pop("attention_mask", None)
        return inputs

    @cached_property
    def _measuring_processor(self) -> Any:
        processor = copy.copy(self.processor)
        processor.image_processor = ShapesOnly(processor.image_processor)
        return processor

    def render(self, messages: Sequence[Message], **options: Any) -> str:
        """Returns a conversation as the chat template writes it. `options` go to the template."""
        if not self.template:
            raise InputError("the tokenizer has no chat template. Give one with data.chat_template=FILE.")
        if image_paths(messages) and not self.takes_images:
            raise InputError(
                "it has an image, but the model has no image processor. Name a vision-language model. Some "
                "of those need `pip install torchvision`."
            )
        form = parts_of if self._takes_parts else self._as_string
        return self._applied([message | {"content": form(message)} for message in messages], **options)

    def _applied(self, messages: Sequence[Message], **options: Any) -> str:
        try:
            return self.processor.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"the chat template refuses the messages: {error}") from error

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether the template reads a content as a list of parts. Others would print that list as it is."""
        with suppress(InputError):
            text = self._applied([{"role": "user", "content": [{"type": "text", "text": _MARK}]}])
            return _MARK in text and "type" not in text.partition(_MARK)[0][-24:]
        return False

    def _as_string(self, message: Message) -> str:
        return "".join(
            self.placeholder if part["type"] == "image" else part["text"] for part in parts_of(message)
        )

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The end token, and the special tokens with which the template closes an answer."""
        closings = set()
        for ending in ([], [_QUESTION]):
            with suppress(InputError):
                after = self.render([_QUESTION, _MARKED_ANSWER, *ending]).partition(_MARK)[2]
                closings.add(self._closing_of(after).lstrip())
        tokens = {self._added_tokens.get(closing) for closing in closings} | {self.tokenizer.eos_token_id}
        return sorted(token for token in tokens if token is not None)

    @cached_property
    def _added_tokens(self) -> dict[str, int]:
        """The special tokens by their text. Some tokenizers also add runs of white space, which are none."""
        tokenizer = self.tokenizer
        added = tokenizer.get_added_vocab() | {tokenizer.eos_token or "": tokenizer.eos_token_id}
        return {text: number for text, number in added.items() if text.strip()}

    def _closing_of(self, rest: str) -> str:
        """Returns the special token that begins the `rest` after an answer, with any space before it."""
        words = rest.lstrip()
        token = max(filter(words.startswith, self._added_tokens), key=len, default="")
        return token and rest[: len(rest) - len(words)] + token

    def labelled(self, messages: Sequence[Message], **options: Any) -> tuple[str, np.ndarray, list[range]]:
        """Returns a conversation's text, its tokens, and the range of tokens of each answer.

        An image is still one placeholder here.
        """
        text = self.render(messages, **options)
        encoded = self.tokenizer(text, add_special_tokens=False, verbose=False, return_offsets_mapping=True)
        if "offset_mapping" not in encoded:
            raise InputError("`messages` need a fast tokenizer. Write `prompt` and `completion` instead.")
        starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        answers = []
        for index in (index for index, message in enumerate(messages) if is_answer(message)):
            start, end = self._characters_of(messages, index, text, options)
            answers.append(range(ends.searchsorted(start, "right"), starts.searchsorted(end)))
        return text, np.array(encoded["input_ids"]), [answer for answer in answers if answer]

    def _characters_of(
        self, messages: Sequence[Message], index: int, text: str, options: dict[str, Any]
    ) -> tuple[int, int]:
        """Returns where in the conversation's `text` the answer at `index` starts, and where it ends.

        It starts after the prompt from which the model would write it, and ends after its end token. Some
        templates rewrite earlier turns, so the text is compared with one in which only this answer differs.
        """
        others = [*messages[:index], _MARKED_ANSWER, *messages[index + 1 :]]
        try:
            marked = self.render(others, **options)
        except InputError:  # The template insists that a tool's result follows a call.
            marked = self.render(others[: index + 1], **options)
            text = text[: _common_length(text, self.render(messages[: index + 1], **options))]
        if _MARK not in marked:
            raise InputError("the chat template leaves an answer out. Give another with data.chat_template.")
        place = _common_length(marked, text)
        prompt = self.render(messages[:index], add_generation_prompt=True, **options) if index else None
        start = len(prompt) if prompt and text.startswith(prompt) else place
        end = len(text) - _common_length(marked[place:][::-1], text[max(start, place) :][::-1])
        return start, end + len(self._closing_of(text[end:]))


def _common_length(one: str, other: str) -> int:
    """Returns the number of characters with which two texts begin alike."""
    return len(commonprefix([one, other]))  # noqa: RUF071


def moved(answer: range, tokens: np.ndarray, expanded: np.ndarray) -> range:
    """Returns where an `answer` of `tokens` lies after the images' placeholders have been `expanded`."""
    run = tokens[answer.start : answer.stop]
    before, after = (
        np.flatnonzero((sliding_window_view(each, len(run)) == run).all(1)) for each in (tokens, expanded)
    )
    if len(before) != len(after):
        raise InputError("an answer cannot be told from the images' tokens. End each turn in the template.")
    start = int(after[before.searchsorted(answer.start)])
    return range(start, start + len(run))
