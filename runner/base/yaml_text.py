"""Reads a YAML file that is safe to load: small, and small too once its aliases are written out."""

import math
from pathlib import Path

import yaml

from runner.base.errors import InputError

MAX_BYTES = 4 << 20
MAX_ALIASED_VALUES = 10_000
MAX_DEPTH = 40


def read_yaml_text(path: Path) -> str:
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
    """Counts the values that each alias stands for, without building any."""
    sizes: dict[str | None, float] = {}
    open_nodes: list[tuple[str | None, float]] = []
    total = aliased = 0.0
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.AliasEvent):
            size = sizes.get(event.anchor, 1)
            total, aliased = total + size, aliased + size
        elif isinstance(event, yaml.ScalarEvent):
            total, sizes[event.anchor] = total + 1, 1
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, total))
            # An alias to a node that is still open has no end.
            total, sizes[event.anchor] = total + 1, math.inf
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            sizes[anchor] = total - before
        if aliased > MAX_ALIASED_VALUES:
            raise InputError(f"{path}: its aliases stand for over {MAX_ALIASED_VALUES} values. Use fewer.")
        if len(open_nodes) > MAX_DEPTH:
            raise InputError(f"{path} is nested deeper than {MAX_DEPTH} levels. Flatten it.")
