"""Options of the language model and its data."""

from pathlib import Path
from typing import Any

from runner.config.options import REQUIRED, OptionError, Options, option


def _anchor(options: Options, key: str) -> None:
    """A name that is a folder is made absolute, so that the run continues from anywhere."""
    if not (name := getattr(options, key)):
        raise OptionError(key, "''", "name a model of the hub, or a folder.")
    if (folder := Path(name).expanduser()).is_dir():
        object.__setattr__(options, key, str(folder.resolve()))


class Lora(Options):
    rank: int | None = option(None, "Of the adapters, which then train alone; null for none.", minimum=1)
    alpha: float | None = option(None, "They are scaled by alpha / rank; null is twice the rank.", above=0)
    dropout: float = option(0.0, "On their inputs.", minimum=0, below=1, binds=())
    layers: list[str] = option([], "Ends of the names of their layers; empty: each linear one but the head.")

    def check(self) -> None:
        if self.rank is None and (self.alpha or self.dropout or self.layers):
            raise OptionError("rank", None, "the other lora keys need it. Try 8.")


class CausalLMOptions(Options):
    kinds = ("text",)

    name: str = option(REQUIRED, "A model of the Hugging Face hub, or a folder.", binds=())
    pretrained: bool = option(True, "Starts from its weights; false takes only its architecture.", binds=())
    config: dict[str, Any] = option({}, "Entries that replace those of its `config.json`.")
    dropout: float | None = option(None, "In place of all its dropout rates.", minimum=0, below=1, binds=())
    lora: Lora = option({}, "Low-rank adapters.")
    tokenizer: str | None = option(None, "The one that an export includes; null is the data's.", binds=())

    def check(self) -> None:
        _anchor(self, "name")


class TextsOptions(Options):
    kinds = ("text",)
    needs_loss = False

    train: str | list[str] = option(REQUIRED, "`.txt` or `.jsonl` files.", path=True, machine=True)
    val: str | list[str] | None = option(None, "The same for validation.", path=True, machine=True)
    test: str | list[str] | None = option(None, "The same, scored once at the end.", path=True, machine=True)
    tokenizer: str = option(REQUIRED, "A model of the hub, or a folder; `data=texts` takes `model.name`.")
    max_length: int = option(512, "The most tokens in a sample.", minimum=4)
    packing: bool = option(True, "Lets short samples share a row, unseen by each other, in place of padding.")

    def check(self) -> None:
        _anchor(self, "tokenizer")
