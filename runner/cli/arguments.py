"""Adapts a command line before Hydra reads it: the user's own config folder, and mappings as values."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from runner.cli.sources import CONF


def own_conf() -> Path | None:
    """Returns `./conf`, if it exists and is not the built-in folder."""
    folder = Path("conf").resolve()
    return folder if folder.is_dir() and folder != CONF else None


def adapted(arguments: Sequence[str]) -> list[str]:
    """Returns the arguments for Hydra. They name `./conf`, unless they name a config folder already."""
    flags = ("--config-dir", "-cd", "--config-path", "-cp")
    names_folder = any(argument.partition("=")[0] in flags for argument in arguments)
    found = [] if names_folder or not own_conf() else ["--config-dir", str(own_conf())]
    return [*found, *map(_adapted_override, arguments)]


def _adapted_override(argument: str) -> str:
    if argument == "loss=null":  # Hydra takes `group=null` in a file, but not on the command line.
        return "~loss"
    # Hydra would refuse new entries of a mapping. The config's check still refuses unknown keys.
    is_mapping = re.match(r"(?!hydra\.)\w[\w.-]*=\s*\{", argument)
    return f"++{argument}" if is_mapping else argument


def split_config_dir(arguments: Sequence[str]) -> tuple[Path | None, list[str]]:
    """Returns the folder that `--config-dir` names, and the overrides among the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", type=Path)
    flags, others = parser.parse_known_args(arguments)
    return flags.config_dir, [each for each in others if not each.startswith("-")]
