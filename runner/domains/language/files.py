"""Reads `.txt` and `.jsonl` files into samples of tokens."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runner.contracts import InputError, beat
from runner.domains.language.chat import Chat, after_expansion
from runner.domains.language.images import open_image
from runner.domains.language.messages import Message, image_paths, is_answer, messages_of
from runner.domains.language.options import TextsOptions

_BLOCK_CHARACTERS = 1 << 20
_USUAL_LENGTH = 512
"""The length of a window, and the limit for a pair, without `data.max_length`."""


class Sample(NamedTuple):
    """One window of text, one prompt with its completion, or one conversation."""

    tokens: np.ndarray
    labelled: np.ndarray
    """(length,) whether each token is predicted. The first never is."""
    text: str = ""
    """The conversation as its template writes it, if it has images. The processor needs both together."""
    images: Sequence[str] = ()

    @property
    def labels(self) -> np.ndarray:
        """The labelled tokens."""
        return self.tokens[self.labelled]


class Entry(NamedTuple):
    """A sample, with what reading it has shown. One without a labelled token is counted and left out."""

    sample: Sample
    is_shortened: bool = False
    is_conversation: bool = False
    num_pixel_values: int = 0
    line: int = 0


@contextmanager
def _locating_errors(path: Path, line: int = 0) -> Iterator[None]:
    """Adds the file, and the line if there is one, to an error about their content."""
    try:
        yield
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 ({error}). Save it with that encoding.") from error
    except InputError as error:
        if not line:
            raise
        raise InputError(f"{path}, line {line}: {error}") from error


def _records(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields the number and the content of each line of a `.jsonl` file."""
    with _locating_errors(path), path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                problem = f"is no JSON ({getattr(error, 'msg', error)}). Write one object on each line"
                raise InputError(f"{path}, line {number} {problem}.") from error
            beat()
            yield number, record


def _kind(record: Any, options: TextsOptions) -> str:
    """Returns the key by which a line is read."""
    match record:
        case {"messages": list()} if options.read_messages:
            return "messages"
        case {"prompt": str(), "completion": str()}:
            return "completion"
        case {"text": str()} if "completion" not in record:
            return "text"
    problem = "it needs the list `messages`, the string `text`, or the strings `prompt` and `completion`"
    raise InputError(f"{problem}. The line begins with {json.dumps(record)[:80]}")


class Reader:
    """Tokenises files into samples."""

    def __init__(self, chat: Chat, options: TextsOptions) -> None:
        self.chat, self._options = chat, options
        self._room = (options.max_length or _USUAL_LENGTH) - len(chat.start)

    def images_of(self, path: Path) -> list[Path]:
        """Returns the images that a file names, without opening them. A missing one is refused."""
        images = []
        for number, record in _records(path) if self.chat.takes_images and _is_jsonl(path) else ():
            with _locating_errors(path, number):
                is_conversation = _kind(record, self._options) == "messages"
                for image in image_paths(messages_of(record)) if is_conversation else ():
                    images.append(path.parent / image)
                    if not images[-1].is_file():
                        open_image(images[-1])
        return images

    def entries(self, path: Path) -> Iterator[Entry]:
        """Yields the samples of one file, in order."""
        if _is_jsonl(path):
            for number, record in _records(path):
                with _locating_errors(path, number):
                    yield from (
                        entry._replace(line=number) for entry in self._entries_of_record(record, path.parent)
                    )
        elif path.suffix.lower() == ".txt":
            with _locating_errors(path):
                yield from self._running_text(path)
        else:
            raise InputError(
                f"{path} is neither .txt nor .jsonl. Name plain text .txt. Turn a table, such as one of "
                "captions, into .jsonl: docs/language.md#fine-tune-on-images shows how."
            )

    def _entries_of_record(self, record: Any, folder: Path) -> Iterator[Entry]:
        kind = _kind(record, self._options)
        if kind == "messages":
            json.dumps(record, ensure_ascii=False).encode()  # JSON can spell half a character.
            tools = {"tools": record["tools"]} if record.get("tools") else {}
            yield self._conversation(messages_of(record), folder, tools)
        elif self.chat.takes_images and (record.get("image") or record.get("images")):
            raise InputError("only `messages` can show an image. Write the line as a conversation.")
        elif kind == "completion":
            yield from self._prompt_and_completion(record["prompt"], record["completion"])
        elif text := record["text"]:
            yield from self._windows(self._without_start(self._encoded(text)) + self._end_for(text))

    def _encoded(self, text: str) -> list[int]:
        if "\0" in text:
            raise UnicodeError("it has NUL characters, as UTF-16 does")
        text.encode()
        beat()
        self.chat.refuse_placeholders(text)
        return self.chat.tokens(text)

    def _without_start(self, tokens: list[int]) -> list[int]:
        """Removes a start token that a text spells out, since each sample gets one."""
        has_start = tokens[:1] == self.chat.start and not self._options.repeat_special_tokens
        return tokens[1:] if has_start else tokens

    def _end_for(self, text: str) -> list[int]:
        """Returns the end token, unless `text` ends with it."""
        tokenizer = self.chat.tokenizer
        if tokenizer.eos_token_id is None:
            return []
        has_end = text.rstrip().endswith(tokenizer.eos_token) and not self._options.repeat_special_tokens
        return [] if has_end else [tokenizer.eos_token_id]

    def _windows(self, tokens: list[int]) -> Iterator[Entry]:
        for start in range(0, len(tokens), self._room):
            if len(window := self.chat.start + tokens[start : start + self._room]) > 1:
                yield Entry(_labelled_from(window, 1))

    def _running_text(self, path: Path) -> Iterator[Entry]:
        rest: list[int] | None = None
        with path.open(encoding="utf-8-sig") as file:
            while block := file.read(_BLOCK_CHARACTERS) + file.readline(_BLOCK_CHARACTERS):
                tokens = self._encoded(block)
                tokens = self._without_start(tokens) if rest is None else rest + tokens
                whole = len(tokens) - len(tokens) % self._room
                yield from self._windows(tokens[:whole])
                rest = tokens[whole:]
        yield from self._windows(rest or [])

    def _prompt_and_completion(self, prompt: str, completion: str) -> Iterator[Entry]:
        """Yields the sample of a prompt and its completion, unless nothing is left to predict.

        If both do not fit, the prompt loses its beginning, down to half the room, and then the completion its
        end.
        """
        before, both = self._encoded(prompt), self._encoded(prompt + completion)
        # No token may reach across the border, since a prompt is given to the model alone.
        after = both[len(before) :] if both[: len(before)] == before else self._encoded(completion)
        before, after = (self._without_start(before), after) if before else ([], self._without_start(after))
        after = after + self._end_for(completion)
        start, room = self.chat.start, self._room
        context = start + before[-max(room - len(after), room // 2) :]
        sample = _labelled_from((context + after)[: len(start) + room], max(len(context), 1))
        if sample.labelled.any():
            yield Entry(sample, is_shortened=len(before) + len(after) > room)

    def _conversation(self, messages: list[Message], folder: Path, tools: dict[str, Any]) -> Entry:
        """Returns a conversation. One that exceeds `data.max_length` ends at its last label within that.

        Images cannot be cut, so the turns from the last image on are dropped unless a label follows it.
        """
        text, tokens, answers = self.chat.labelled(messages, **tools)
        num_pixel_values, images = 0, image_paths(messages)
        for part in (part for message in messages for part in message["content"] if "text" in part):
            self.chat.refuse_placeholders(part["text"])
        if images:
            inputs = self.chat.with_images([text], [[folder / each for each in images]], shapes_only=True)
            expanded = inputs["input_ids"][0].numpy()
            tokens, answers = expanded, [after_expansion(answer, tokens, expanded) for answer in answers]
            num_pixel_values = sum(x.numel() for x in inputs.values() if x.is_floating_point())
        labelled = np.zeros(len(tokens), bool)
        for answer in answers:
            labelled[max(answer.start, 1) : answer.stop] = True
        length, limit = len(tokens), self._options.max_length
        if limit and length > limit:
            length = int(np.flatnonzero(labelled[:limit]).max(initial=0)) + 1
        is_shortened = bool(labelled[length:].any())
        if images and length < len(tokens):
            last = max(index for index, message in enumerate(messages) if image_paths([message]))
            earlier = sum(map(is_answer, messages[:last]))
            if earlier and (earlier >= len(answers) or length <= answers[earlier].start):
                entry = self._conversation(messages[:last], folder, tools)
                return entry._replace(is_shortened=entry.is_shortened or is_shortened)
        sample = Sample(tokens[:length], labelled[:length], text if images else "", images)
        return Entry(sample, is_shortened, True, num_pixel_values)


def _is_jsonl(path: Path) -> bool:
    return path.suffix.lower() == ".jsonl"


def _labelled_from(tokens: list[int], first: int) -> Sample:
    return Sample(np.array(tokens), np.arange(len(tokens)) >= first)
