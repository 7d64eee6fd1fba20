"""Describes a file format for the `export` command. Imports no torch, so that `--help` stays quick."""

from dataclasses import dataclass

from runner.config.options import Options


class NoOptions(Options):
    """Declares no options, for a format that takes no further keys."""


@dataclass(frozen=True, kw_only=True)
class ExportFormat:
    """Describes a format that `export format=NAME` can write. A model lists them in `export_formats`."""

    summary: str
    """Which program opens the file, in a few words for `--help`."""
    suffix: str
    """The end of the default file name, such as `.dp`."""
    writer: str
    """The dotted name of a function `writer(model, model_file, output, options)`, imported on use.

    It gets the trained model, the bytes of its safetensors file, the path that the result will have, and an
    instance of `options`. It returns the bytes to write there, and a text on how to use the file.
    """
    options: type[Options] = NoOptions
    """Declares the further keys that the command takes with this format."""
    is_folder: bool = False
    """Whether the result is a folder. The writer is then `writer(model, folder, options)`.

    It makes and fills that folder, which is renamed to the output once it is complete, and returns the text.
    """
    committee_writer: str | None = None
    """The same as `writer`, for `export RUN RUN ...`. It gets a list of models and a list of their files."""
