"""Reads `.txt` and `.jsonl` files into samples of tokens."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from runner.contracts import InputError, beat

_BLOCK_CHARACTERS = 1 << 20


class Sample(NamedTuple):
    """The tokens of one window of text, or of one prompt with its completion."""

    tokens: list[int]
    num_unlabelled: int = 1
    """The number of leading tokens that are not predicted: the first token, or the prompt."""
    is_shortened: bool = False


class Reader:
    """Tokenises files into samples of at most `max_length` tokens."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._tokenizer, self._max_length = tokenizer, max_length
        adds_start = tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]
        self._start = [tokenizer.bos_token_id] if adds_start else []
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def samples(self, path: Path) -> Iterator[Sample]:
        """Yields the samples of one file, in order."""
        read = {".txt": self._text, ".jsonl": self._records}.get(path.suffix.lower())
        if read is None:
            raise InputError(f"{path} is neither .txt nor .jsonl. Convert it, or rename it.")
        try:
            with path.open(encoding="utf-8-sig") as file:
                yield from read(file)
        except UnicodeError as error:
            raise InputError(f"{path} is not UTF-8 ({error}). Save it as that.") from error

    def _encoded(self, text: str) -> list[int]:
        if "\0" in text:
            raise UnicodeError("it has NUL characters, as UTF-16 does")
        text.encode()  # JSON can spell half a character.
        beat()
        return self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def _windows(self, tokens: list[int]) -> Iterator[Sample]:
        width = self._max_length - len(self._start)
        windows = (self._start + tokens[start : start + width] for start in range(0, len(tokens), width))
        return (Sample(window) for window in windows if len(window) > 1)

    def _text(self, file: TextIO) -> Iterator[Sample]:
        rest: list[int] = []
        width = self._max_length - len(self._start)
        while block := file.read(_BLOCK_CHARACTERS) + file.readline(_BLOCK_CHARACTERS):
            tokens = rest + self._encoded(block)
            whole = len(tokens) - len(tokens) % width
            yield from self._windows(tokens[:whole])
            rest = tokens[whole:]
        yield from self._windows(rest)

    def _records(self, file: TextIO) -> Iterator[Sample]:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                problem = f"is no JSON ({getattr(error, 'msg', error)}). Write one object on each line"
                raise InputError(f"{file.name}, line {number} {problem}.") from error
            match record:
                case {"prompt": str(prompt), "completion": str(completion)}:
                    yield from self._completed(prompt, completion)
                case {"text": str(text)} if "completion" not in record:
                    yield from self._windows(self._encoded(text) + self._end if text else [])
                case _:
                    problem = "needs the string `text`, or the strings `prompt` and `completion`"
                    raise InputError(f"{file.name}, line {number} {problem}; it is {line.strip()[:80]}")

    def _completed(self, prompt: str, completion: str) -> Iterator[Sample]:
        """Yields the sample of a prompt and its completion, unless nothing is left to predict.

        If both do not fit, the prompt loses its beginning, down to half the room, and then the completion its
        end.
        """
        before, both = self._encoded(prompt), self._encoded(prompt + completion)
        # No token may reach across the border, since a prompt is given to the model alone.
        after = both[len(before) :] if both[: len(before)] == before else self._encoded(completion)
        after = after + self._end
        room = self._max_length - len(self._start)
        context = self._start + before[-max(room - len(after), room // 2) :]
        tokens = (context + after)[: self._max_length]
        num_unlabelled = max(len(context), 1)
        if len(tokens) > num_unlabelled:
            yield Sample(tokens, num_unlabelled, len(before) + len(after) > room)
