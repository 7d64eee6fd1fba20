"""Reads text, conversations and their images as training data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.contracts import Data, InputError, OptionError, Task, fingerprint
from runner.domains.language import published
from runner.domains.language.chat import Chat
from runner.domains.language.files import Reader
from runner.domains.language.images import cost_of_a_pixel_value
from runner.domains.language.options import TextsOptions
from runner.domains.language.source import TextSource
from runner.domains.language.task import NextToken, TextDescription

_SHARED_KEYS = ("tokenizer", "tokenizer_revision", "chat_template", "processor")


class Texts(Data):
    """Text from `.txt` and `.jsonl` files (`data=texts`)."""

    def __init__(self, **options: Any) -> None:
        self.options = parsed = TextsOptions.parse(options)
        name, revision = parsed.tokenizer, parsed.tokenizer_revision
        self._chat = chat = Chat(
            published.processor_of(name, revision, parsed.processor), parsed.chat_template
        )
        reader, settings = Reader(chat, parsed), self._settings()
        pixel_cost = cost_of_a_pixel_value(published.config_of(name, revision)) if chat.takes_images else 0
        self._sources = {}
        for split in ("train", "val", "test"):
            if (paths := getattr(parsed, split)) == []:
                raise OptionError(f"data.{split}", paths, "name at least one file.")
            if paths is not None:
                files = list(map(Path, [paths] if isinstance(paths, str) else paths))
                self._sources[split] = TextSource(files, reader, settings, pixel_cost)
                setattr(self, split, self._sources[split])

    def _settings(self) -> dict[str, Any]:
        """Returns all but the files that the samples depend on, for their fingerprint."""
        options, chat = self.options, self._chat
        settings = {"tokenizer": fingerprint(chat.tokenizer.get_vocab()), "max_length": options.max_length}
        # What is unset stays out, so that the fingerprints of format 1 hold.
        further = {
            "special_tokens_once": not options.repeat_special_tokens,
            "messages": options.read_messages and [chat.template, options.processor],
        }
        return settings | {key: value for key, value in further.items() if value}

    def task(self, loss: Any, datasets: Mapping[str, Any]) -> Task:
        if loss is not None:
            raise InputError(
                "loss: data=texts always trains by the cross-entropy of the next token. Use loss=null."
            )
        for name, data in datasets.items():
            if not isinstance(data, Texts):
                raise InputError(f"data.sources.{name} must be text, as the first source is.")
            for key in _SHARED_KEYS:
                if getattr(data.options, key) != getattr(self.options, key):
                    raise InputError(f"data.sources.{name}.{key} must be the same as in the first source.")
        described = {name: TextDescription(data.options, data._sources) for name, data in datasets.items()}
        return NextToken(described, self._chat)
