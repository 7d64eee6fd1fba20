"""Notices a `config.yaml` that was edited or damaged, by the copy of it that each checkpoint holds."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from runner.base.errors import InputError
from runner.base.secrets import masked_values
from runner.base.yaml_text import read_yaml_text
from runner.config.check import check_config, differences_of_experiments
from runner.store.stored_run import StoredRun
from runner.store.upgrade import upgraded


def copy_of_config(run: Path) -> str | None:
    """Returns the config of the run directory `run` as YAML text without secrets, or None if it has none."""
    with suppress(InputError):
        stored = yaml.safe_load(read_yaml_text(StoredRun(run).config_file))
        return yaml.safe_dump(masked_values(stored), sort_keys=False)
    return None


def refuse_edited_config(run: Path, copy: str | None) -> None:
    """Raises an `InputError` if a run's config differs from a checkpoint's `copy` in an experiment key."""
    if copy is None or (current := copy_of_config(run)) in (None, copy):
        return
    then, now = yaml.safe_load(copy), yaml.safe_load(str(current))
    # A config that someone has converted to another format may give its keys other meanings.
    if then.get("format") != now.get("format"):
        return
    file = StoredRun(run).config_file
    if changes := differences_of_experiments(_checked(then, file), _checked(now, file)):
        raise InputError(
            "\n".join([f"{file} has been edited or damaged since the run was saved:", *changes])
            + "\nRestore these values. To train longer, give resume.extend_to=STEPS. For other values, start "
            f"a new run with init_from={run}."
        )


def _checked(stored: dict[str, Any], file: Path) -> dict[str, Any]:
    return check_config(upgraded("config", stored, file)).as_dict()
