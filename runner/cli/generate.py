"""Implements the command `generate`, which prints a saved model's answer to a prompt."""

import re
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.base.errors import suggest
from runner.cli import overrides
from runner.config.options import OptionError, option
from runner.config.prompt import Prompt
from runner.experiment.launcher import Launcher
from runner.experiment.saved_model import WeightsChoice, config_for, in_one_process
from runner.report.console import printable
from runner.store.code_copy import CodeCopy

_CONFIG_KEYS = ("training.device", "training.precision", "training.tf32", "training.threads")
"""The config keys that the command takes. It reads no data, and the saved model keeps its options."""


class GenerateOptions(WeightsChoice, Prompt):
    """Holds the options of the command `generate`."""

    branch: str | None = option(None, "The task whose model answers, if the run has several.")


def generate(path: Path, keys: dict[str, Any], launcher: Launcher) -> int:
    """Prints the answer on standard output, and all else on standard error."""
    options = _take_options(keys)
    options.refuse_missing_images()
    prompt = {key: getattr(options, key) for key in Prompt.declared()}
    # The run of a checkpoint or model file has the tokenizer.
    run = CodeCopy.of_weights(path).folder
    with redirect_stdout(sys.stderr):
        options.refuse_untrusted_code(path)
        with options.code_for(path).in_use():
            settings = in_one_process("generate", config_for(run, keys, launcher, None))
            arguments = {"branch": options.branch, "prompt": prompt, **options.locate(path)}
            answer = launcher.start("generate", settings, **arguments)
    print(printable(answer["text"]) if sys.stdout.isatty() else answer["text"], flush=True)
    if answer["cut_by"]:
        print(f"The answer is cut off by {answer['cut_by']}.", file=sys.stderr)
    return 0


def _take_options(keys: dict[str, Any]) -> GenerateOptions:
    """Removes the command's own options from `keys`, and refuses config keys that would have no effect."""
    if re.fullmatch(r"\[.*\]|null", keys.get("image", "")):
        keys |= overrides.parse([f"image={keys['image']}"])
    # A parser would take the text ??? for a missing value.
    texts = {key: keys[key] for key in ("prompt", "system") if key in keys}
    keys |= dict.fromkeys(texts, "")
    valid = [*GenerateOptions.declared(), *_CONFIG_KEYS]
    for key, value in keys.items():
        if key not in valid:
            raise OptionError(key, value, f"generate has no such key. {suggest(key, valid)}")
    return replace(overrides.take_options(GenerateOptions, keys), **texts)
