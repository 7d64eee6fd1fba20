"""Finds the files that a path or a shell pattern names, and puts them in the order of their numbers."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

PathT = TypeVar("PathT", str, Path)


def in_order(paths: Iterable[PathT], by_number: bool = True) -> list[PathT]:
    """Sorts paths or names so that `part-9` comes before `part-10`. Without `by_number`, it sorts as text."""
    return sorted(paths, key=_number_key if by_number else None)


def _number_key(path: str | Path) -> list[Any]:
    """Splits each part of a path into text and numbers. The text itself settles ties, such as 01 and 1."""
    key = []
    for part in str(path).split("/"):
        pieces = re.split(r"([0-9]+)", part)
        # The digit after a text keeps the usual order of a number and any other character.
        texts = [f"{text}0" for text in pieces[:-1:2]] + pieces[-1:]
        key.append((list(zip(texts, [*map(int, pieces[1::2]), -1], strict=True)), part))
    return key


def find_paths(pattern: str | Path, *, recursive: bool = True) -> list[Path]:
    """Returns the existing files and folders that a path or a shell pattern names, in no particular order.

    A part of the path is a pattern only if nothing has that very name. Its brackets are a set of characters
    only if no name matches with the brackets in it. So `exp[1]/*.nc` looks in the folder `exp[1]`, and
    `part-[0-4].nc` still finds five files. Patterns skip hidden names, as a shell does. If `recursive`, the
    part `**` stands for any number of folders.
    """
    path = Path(pattern).expanduser()
    found = [Path()]
    for number, part in enumerate(path.parts, 1):
        if part == "**" and recursive:
            is_last = number == len(path.parts)
            found = [below for folder in found for below in _tree(folder, with_files=is_last)]
        else:
            found = [match for folder in found for match in _matches(folder, part)]
    return found


def _matches(folder: Path, part: str) -> list[Path]:
    if os.path.exists(folder / part):  # noqa: PTH110  Unlike `Path.exists`, it accepts a name that is too long.
        return [folder / part]
    if not re.search(r"[*?[]", part):
        return []
    names = _names(folder, with_hidden=part.startswith("."))
    for each in dict.fromkeys([part.replace("[", "[[]"), part]):
        if matches := [folder / name for name in names if fnmatchcase(name, each)]:
            return matches
    return []


def _tree(folder: Path, with_files: bool, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yields a folder and those below it. A link to a folder on the way there is not followed again."""
    if not folder.is_dir():
        return
    if (place := folder.resolve()) not in above:
        yield folder
        for path in (folder / name for name in _names(folder, with_hidden=False)):
            if path.is_dir():
                yield from _tree(path, with_files, above | {place})
            elif with_files:
                yield path


def _names(folder: Path, with_hidden: bool) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return [name for name in os.listdir(folder) if with_hidden or name[0] != "."]  # noqa: PTH208
    return []
