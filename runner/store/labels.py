"""Changes a run's `tags` and `note`, which are the only keys of its saved config that ever change."""

from collections.abc import Collection, Mapping
from typing import Any

import yaml

from runner.base.secrets import masked_values
from runner.base.yaml_text import read_yaml_text
from runner.store.files import write_atomically
from runner.store.run_directory import RunDirectory, to_yaml

LABEL_KEYS = ("tags", "note")


def relabel(directory: RunDirectory, config: Mapping[str, Any], typed: Collection[str] = ()) -> None:
    """Stores the labels of a later command's checked `config`. The caller must hold the run's lock.

    A command without labels leaves the stored ones. An empty label counts if its key is among the `typed`.
    """
    given = masked_values({key: config[key] for key in LABEL_KEYS if config[key] or key in typed})
    saved = directory.config
    if any((saved.get(key) or None) != (value or None) for key, value in given.items()):
        # The file keeps its format, and so does the copy with which each checkpoint compares it.
        stored = yaml.safe_load(read_yaml_text(directory.config_file))
        write_atomically(directory.config_file, to_yaml(stored | given).encode())
