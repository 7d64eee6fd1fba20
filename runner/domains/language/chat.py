"""Turns text and conversations into a model's inputs, with its own tokenizer, template and processor."""

import copy
import json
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
    """Renders and tokenises prompts and conversations, and finds the tokens of their answers.

    `processor` is a tokenizer, or the processor of a vision-language model. A `template`, in Jinja,
    replaces the processor's own chat template.
    """

    def __init__(self, processor: Any, template: str | None) -> None:
        self.processor = processor
        self.takes_images = hasattr(processor, "image_processor")
        self.tokenizer = tokenizer = processor.tokenizer if self.takes_images else processor
        self.template = template or processor.chat_template or tokenizer.chat_template
        processor.chat_template = self.template
        self._placeholder = str(getattr(processor, "image_token", "")) if self.takes_images else ""
        """The text that stands for an image until the processor replaces it by the image's tokens."""
        self._takes_parts: dict[str, bool] = {}
        adds_start = tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]
        self.start: list[int] = [tokenizer.bos_token_id] if adds_start else []
        """The token that the tokenizer puts before a text, if any."""

    def refuse_placeholders(self, text: str) -> None:
        """Refuses a text that spells a token for an image, since the model would look for that image."""
        if self.takes_images:
            for token in (self._placeholder, str(getattr(self.tokenizer, "image_token", ""))):
                if token and token in text:
                    raise InputError(
                        f"the text has {token} but no image. Remove {token} from the text: the chat template "
                        "adds it for each image."
                    )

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
        for index, message in enumerate(messages):
            if message["role"] not in self._takes_parts:
                self._takes_parts[message["role"]] = self._reads_parts(messages[:index], message["role"])
        forms = [parts_of if self._takes_parts[each["role"]] else self._as_string for each in messages]
        messages = [each | {"content": form(each)} for each, form in zip(messages, forms, strict=True)]
        if "tojson" in str(self.template):
            messages = list(map(_with_parsed_arguments, messages))
        return self._apply_template(messages, **options)

    def _renders_as(self, text: str, messages: Sequence[Message], **options: Any) -> bool:
        with suppress(InputError):
            return self.render(messages, **options) == text
        return False

    def _apply_template(self, messages: Sequence[Message], **options: Any) -> str:
        try:
            return self.processor.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"the chat template refuses the messages: {error}") from error

    def _reads_parts(self, before: Sequence[Message], role: str) -> bool:
        """Returns whether the template takes this role's content as a list of parts, and not as a string."""
        marked = {"role": role, "content": [{"type": "text", "text": _MARK}]}
        after = [_QUESTION] if role in ("system", "developer") else []
        for form in (self._as_string, parts_of):
            others = [each | {"content": form(each)} for each in (*before, *after)]
            with suppress(InputError):
                text = self._apply_template([*others[: len(before)], marked, *others[len(before) :]])
                return _MARK in text and "type" not in text.partition(_MARK)[0][-24:]
        return False

    def _as_string(self, message: Message) -> str:
        return "".join(
            self._placeholder if part["type"] == "image" else part["text"] for part in parts_of(message)
        )

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The end token, and the special tokens with which the template closes an answer."""
        tokens = {self.tokenizer.eos_token_id}
        for ending in ([], [_QUESTION]):
            with suppress(InputError):
                after = self.render([_QUESTION, _MARKED_ANSWER, *ending]).partition(_MARK)[2]
                closing = self._closing_of(after, 0 if ending else len(after))
                tokens |= {number for text, number in self._added_tokens.items() if closing.endswith(text)}
        return sorted(token for token in tokens if token is not None)

    @cached_property
    def _added_tokens(self) -> dict[str, int]:
        """The special tokens by their text. Some tokenizers also add runs of white space, which are none."""
        tokenizer = self.tokenizer
        added = tokenizer.get_added_vocab() | {tokenizer.eos_token or "": tokenizer.eos_token_id}
        return {text: number for text, number in added.items() if text.strip()}

    def _closing_of(self, rest: str, reach: int) -> str:
        """Returns the `rest` after an answer up to its first special token, or nothing if there is none.

        Only white space may lie before that token, or else up to `reach` characters of the answer's own turn.
        """
        for skip in [len(rest) - len(rest.lstrip()), *range(reach)]:
            if found := [token for token in self._added_tokens if rest.startswith(token, skip)]:
                return rest[:skip] + max(found, key=len)
        return ""

    def labelled(self, messages: Sequence[Message], **options: Any) -> tuple[str, np.ndarray, list[range]]:
        """Returns a conversation's text, its tokens, and the range of tokens of each answer.

        An image is still one placeholder here.
        """
        text = self.render(messages, **options)
        if options and self._renders_as(text, messages):
            raise _left_out("the line's `tools`")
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

        It starts after the prompt from which the model would write it, and ends after its end token. To find
        its end, the text is compared with one in which only this answer differs.
        """
        before, answer = messages[:index], messages[index]
        so_far = self.render([*before, answer], **options)
        silent = {key: value for key, value in answer.items() if key != "tool_calls"}
        if answer.get("tool_calls") and self._renders_as(so_far, [*before, silent], **options):
            raise _left_out("an answer's `tool_calls`")
        marked = self.render([*before, _MARKED_ANSWER], **options)
        if is_rewritten := not text.startswith(so_far):  # The template changes a turn once others follow.
            try:
                marked = self.render([*before, _MARKED_ANSWER, *messages[index + 1 :]], **options)
                so_far, is_found = text, text.endswith(marked.partition(_MARK)[2])
            except InputError:  # It insists that a tool's result follows a call.
                so_far = text[: _common_length(text, so_far)]
                is_found = so_far.rstrip().endswith(tuple(self._added_tokens))
            if not is_found:
                raise InputError(
                    "the chat template hides where an answer ends, since it rewrites earlier turns. Give "
                    "another with data.chat_template."
                )
        if _MARK not in marked:
            raise _left_out("an answer")
        place = _common_length(marked, so_far)
        prompt = self.render(before, add_generation_prompt=True, **options) if before else None
        start = len(prompt) if prompt and text.startswith(prompt) else place
        end = len(so_far) - _common_length(marked[place:][::-1], so_far[max(start, place) :][::-1])
        return start, end + len(self._closing_of(text[end:], 0 if is_rewritten else len(so_far) - end))


def _left_out(what: str) -> InputError:
    return InputError(f"the chat template leaves out {what}. Give another with data.chat_template.")


def _with_parsed_arguments(message: Message) -> Message:
    """Parses the arguments of calls, which OpenAI's files hold as text, so that they are not quoted twice."""
    if not message.get("tool_calls"):
        return message
    calls = copy.deepcopy(message["tool_calls"])
    for call in calls:
        with suppress(KeyError, TypeError, ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message | {"tool_calls": calls}


def _common_length(one: str, other: str) -> int:
    """Returns the number of characters with which two texts begin alike."""
    return len(commonprefix([one, other]))  # noqa: RUF071


def after_expansion(answer: range, tokens: np.ndarray, expanded: np.ndarray) -> range:
    """Returns where an `answer` within `tokens` lies in `expanded`, which has the tokens of the images."""
    run = tokens[answer.start : answer.stop]
    before, after = (
        np.flatnonzero((sliding_window_view(each, len(run)) == run).all(1)) for each in (tokens, expanded)
    )
    if len(before) != len(after):
        raise InputError(
            "an answer's tokens also occur among those of an image, so the answer cannot be labelled. Give a "
            "data.chat_template that ends each turn with a special token."
        )
    start = int(after[before.searchsorted(answer.start)])
    return range(start, start + len(run))
