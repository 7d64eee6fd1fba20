"""The options of the language model and its data."""

import re
from pathlib import Path
from typing import Any

from runner.config.export_format import ExportFormat
from runner.config.options import REQUIRED, OptionError, Options, option


def _resolve_folder(options: Options, key: str, revision_key: str) -> None:
    """Makes a name that is a folder absolute, so that the run continues from any working directory."""
    if not (name := getattr(options, key)):
        raise OptionError(key, "''", "name a model of the hub, or a folder.")
    if (folder := Path(name).expanduser()).is_dir():
        object.__setattr__(options, key, str(folder.resolve()))
        if (revision := getattr(options, revision_key)) is not None:
            problem = f"{name} is a folder, and only a model on the hub has revisions. Set it to null."
            raise OptionError(revision_key, revision, problem)


class Lora(Options):
    """The options of low-rank adapters (LoRA)."""

    rank: int | None = option(
        None,
        "The rank of the LoRA adapters. With adapters, all other weights are frozen. null adds no adapters.",
        minimum=1,
    )
    alpha: float | None = option(
        None, "Scales the adapters by alpha / rank. null takes twice the rank.", above=0
    )
    dropout: float = option(0.0, "The dropout rate on the adapters' inputs.", minimum=0, below=1, binds=())
    layers: list[str] = option(
        [],
        "The linear layers, experts' weights and routers that get adapters, by the ends of their names, such "
        "as `q_proj`. An empty list takes peft's `all-linear`.",
    )

    def check(self) -> None:
        if self.rank is None and (self.alpha or self.dropout or self.layers):
            raise OptionError("rank", None, "the other lora keys have no effect without a rank. Try 8.")


class CausalLMOptions(Options):
    """The options of a causal language model."""

    kinds = ("text",)

    name: str = option(REQUIRED, "The name of a model on the Hugging Face hub, or a folder.", binds=())
    revision: str | None = option(
        None, "The commit, tag or branch of a model on the hub. null takes its main branch.", binds=()
    )
    pretrained: bool = option(
        True,
        "Starts from the published weights. false takes only the architecture, with random weights.",
        binds=(),
    )
    config: dict[str, Any] = option({}, "The entries to replace in the model's `config.json`.")
    dropout: float | None = option(
        None,
        "Replaces every dropout rate in the model's config, including LayerDrop's. null keeps them.",
        minimum=0,
        below=1,
        binds=(),
    )
    lora: Lora = option({}, "Adds low-rank adapters (LoRA).")
    balance_loss: bool = option(
        True,
        "Adds a mixture of experts' load-balancing loss, if the model's config sets `output_router_logits`.",
        binds=(),
    )
    tokenizer: str | None = option(
        None, "The tokenizer for `generate` and exports. null takes `data.tokenizer`.", binds=()
    )
    tokenizer_revision: str | None = option(
        None, "The commit, tag or branch of that tokenizer. null takes `data.tokenizer_revision`.", binds=()
    )
    chat_template: str | None = option(
        None,
        "The chat template, in Jinja, for `generate` and exports. null takes `data.chat_template`.",
        binds=(),
    )
    processor: dict[str, Any] = option(
        {},
        "The processor's settings for `generate` and exports. If it is empty, `data.processor` is used.",
        binds=(),
    )
    conversational: bool = option(
        False, "Makes `generate` use the chat template. Training on `messages` turns it on.", binds=()
    )
    vision: bool = option(
        False,
        "Adds the image encoder to a model that also exists for text alone. Data with images turns it on.",
        binds=(),
    )
    freeze_encoder: bool = option(False, "Freezes the image encoder, and gives it no adapters.", binds=())

    def check(self) -> None:
        _resolve_folder(self, "name", "revision")


class AdapterOptions(Options):
    """The further keys of `export format=adapter`."""

    base: str | None = option(None, "The base model's folder or name on the hub, if that is not model.name.")
    revision: str | None = option(None, "The commit, tag or branch of `base` on the hub.")

    def check(self) -> None:
        if self.base is not None:
            _resolve_folder(self, "base", "revision")
        elif self.revision is not None:
            raise OptionError("revision", self.revision, "this is the revision of `base`. Give `base` too.")


EXPORT_FORMATS = {
    "adapter": ExportFormat(
        summary="a language model's LoRA adapters, as a folder for peft",
        suffix="-adapter",
        writer="runner.domains.language.exports:write_adapter",
        options=AdapterOptions,
        is_folder=True,
    ),
}


class TextsOptions(Options):
    """The options of `data=texts`."""

    kinds = ("text",)
    needs_loss = False

    train: str | list[str] = option(
        REQUIRED, "The training files, `.txt` or `.jsonl`.", path=True, machine=True
    )
    val: str | list[str] | None = option(None, "The validation files.", path=True, machine=True)
    test: str | list[str] | None = option(
        None, "The test files, which are evaluated once, after training.", path=True, machine=True
    )
    tokenizer: str = option(
        REQUIRED,
        "The model on the hub, or the folder, whose tokenizer is used. `data=texts` takes `model.name`.",
    )
    tokenizer_revision: str | None = option(
        None, "The commit, tag or branch of the tokenizer on the hub. `data=texts` takes `model.revision`."
    )
    max_length: int | None = option(
        None,
        "The largest number of tokens in a sample. null keeps conversations whole, and limits other samples "
        "to 512 tokens.",
        minimum=4,
    )
    packing: bool | None = option(
        None,
        "Packs several short samples into one row, in place of padding, without letting them attend to each "
        "other. null packs if a test shows that the model supports it, true refuses a model that fails the "
        "test, and false always pads.",
        machine=True,
    )
    chat_template: str | None = option(
        None, "Replaces the tokenizer's chat template: a file, or the Jinja text itself."
    )
    processor: dict[str, Any] = option(
        {},
        "The settings to replace in a vision-language model's processor, such as `size`.",
    )
    read_messages: bool = option(
        True,
        "Reads a line that has `messages` as a conversation. false ignores `messages` and reads the other "
        "keys, as runs of format 1 did.",
    )
    repeat_special_tokens: bool = option(
        False, "Adds a start and an end token even to a text that has them, as runs of format 1 did."
    )

    def check(self) -> None:
        _resolve_folder(self, "tokenizer", "tokenizer_revision")
        if (template := self.chat_template) is not None and not re.search("{[{%]", template):
            # The run's config then holds the text, so that the run does not need the file again.
            try:
                text = Path(template).expanduser().read_text("utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise OptionError("chat_template", template, f"cannot be read ({error}).") from error
            if not re.search("{[{%]", text):
                raise OptionError("chat_template", template, "holds no Jinja template.")
            object.__setattr__(self, "chat_template", text)
