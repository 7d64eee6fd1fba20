"""Reads YAML files, and refuses those that would exhaust the memory or the stack when loaded."""

import math
from pathlib import Path

import yaml

from runner.base.errors import InputError

MAX_BYTES = 4 << 20
MAX_ALIASED_VALUES = 10_000
MAX_DEPTH = 40


def read_yaml_text(path: Path) -> str:
    """Returns the text of a YAML file. Raises an `InputError` if it is unreadable, invalid or too large."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the {MAX_BYTES >> 20} MiB that a config may have.")
        text = path.read_text(encoding="utf-8-sig")
        _check_structure(path, text)
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error}).") from error
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())[:400]}") from error
    return text


def _check_structure(path: Path, text: str) -> None:
    """Checks the nesting depth and the number of values that aliases expand to, without loading them."""
    sizes: dict[str | None, float] = {}
    open_nodes: list[tuple[str | None, float]] = []
    total = aliased = 0.0
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.AliasEvent):
            size = sizes.get(event.anchor, 1)
            total += size
            aliased += size
        elif isinstance(event, yaml.ScalarEvent):
            total += 1
            sizes[event.anchor] = 1
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, total))
            total += 1
            sizes[event.anchor] = math.inf  # An alias to a node that is still open would expand forever.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            sizes[anchor] = total - before
        if aliased > MAX_ALIASED_VALUES:
            raise InputError(
                f"{path}: its aliases stand for over {MAX_ALIASED_VALUES} values. Use fewer YAML aliases."
            )
        if len(open_nodes) > MAX_DEPTH:
            raise InputError(f"{path} is nested deeper than {MAX_DEPTH} levels. Flatten it.")
