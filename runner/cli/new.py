"""Implements the command `new`, which writes a copy of the project in `template/`."""

import os
import re
import shlex
from pathlib import Path
from typing import Any

from runner.base.errors import InputError
from runner.cli.sources import CONF, PRESETS, SWEEPS
from runner.experiment.launcher import Launcher

_TEMPLATE = Path(__file__).parent / "template"
_READ_AS_VALUES = ("null", "true", "false", "yes", "no", "on", "off", "inf", "nan")
"""Hydra or YAML would not take these words for names."""


def new(folder: Path, keys: dict[str, Any], launcher: Launcher) -> int:
    """Writes a small project into a folder, whose name the experiment and the sweep get too."""
    if keys:
        raise InputError(f"new takes no keys, such as {next(iter(keys))}. Usage: python -m runner new NAME")
    name = folder.name
    _check_name(name)
    files = {folder / ".gitignore": "outputs/\n__pycache__/\n"} if not folder.exists() else {}
    for path in sorted(path for path in _TEMPLATE.rglob("*") if path.suffix in (".py", ".yaml", ".md")):
        target = folder / str(path.relative_to(_TEMPLATE)).replace("NAME", name)
        files[target] = path.read_text("utf-8").replace("NAME", name)
    if taken := [str(path) for path in files if path.exists() or path.is_symlink()]:
        raise InputError(f"{', '.join(taken)} would be overwritten. Choose another folder.")
    try:
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
    except OSError as error:
        raise InputError(f"{folder} cannot be written ({error}). Choose another folder.") from error
    print(f"Wrote {len(files)} files to {folder}. To run its sweep and rank the results:\n")
    print(f"  cd {shlex.quote(os.path.relpath(folder))}")
    print(f"  python -m runner {SWEEPS}={name}")
    print("  python -m runner compare outputs")
    return 0


def _check_name(name: str) -> None:
    """Refuses a name that cannot be that of an experiment and a sweep."""
    if not re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII) or name.lower() in _READ_AS_VALUES:
        raise InputError(
            f"'{name}' cannot name an experiment. Use a word that begins with a letter, and has only "
            "letters, digits, _ and -, such as my_project."
        )
    if any((group / f"{name}.yaml").exists() for group in (CONF / "experiment", PRESETS / SWEEPS)):
        raise InputError(f"'{name}' is the name of a built-in experiment or sweep. Try my_{name}.")
