"""Declares a prompt for a model that writes text: for the command `generate`, or in `validation.prompts`."""

from pathlib import Path

from runner.config.options import REQUIRED, OptionError, Options, option


class Prompt(Options):
    """Holds a prompt, and the limit on the length of its answer."""

    prompt: str = option(REQUIRED, "The text to answer, or to continue.")
    image: str | list[str] | None = option(
        None, "An image file, or a list of them, which the model sees before the text.", path=True
    )
    system: str | None = option(None, "A system message, which comes before the prompt in the conversation.")
    chat: bool | None = option(
        None,
        "Whether the prompt is a user's turn in the model's chat template, or plain text to continue. By "
        "default it is what the model was trained on.",
    )
    max_new_tokens: int = option(128, "The largest number of tokens in the answer.", minimum=1)

    @property
    def images(self) -> list[Path]:
        """The image files, as a list."""
        names = [self.image] if isinstance(self.image, str) else self.image or []
        return [Path(name).expanduser() for name in names]

    def check(self) -> None:
        for key, text in (("prompt", self.prompt), ("system", self.system or "")):
            # Python reads other bytes of a command line as surrogates, which no tokenizer takes.
            if any("\ud800" <= character <= "\udfff" for character in text):
                raise OptionError(key, ascii(text), "is not UTF-8 text. Convert it to UTF-8.")

    def refuse_missing_images(self) -> None:
        """Raises an `OptionError` for an image that is no file. A stored config stays valid without them."""
        for path in self.images:
            if not path.is_file():
                raise OptionError("image", path, "no such file. Correct the path.")
