"""Lays out columns of text so that they fit a terminal."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from runner.base.secrets import masked

_GAP = "  "
_INDENT = "    "


def printable(text: str) -> str:
    """Returns a user's text without secrets, and with escape codes and line breaks written out."""
    text = masked(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


@dataclass(eq=False)
class Column:
    """Holds one column of a table: its heading, and a cell for each row."""

    heading: str
    cells: Sequence[str]
    if_too_wide: Literal["keep", "fold", "drop"] = "keep"
    """A folded column has its cells on lines of their own, below each row."""

    def __post_init__(self) -> None:
        self.heading, self.cells = printable(self.heading), [printable(cell) for cell in self.cells]
        self.width = max(map(len, [self.heading, *self.cells]))


def laid_out(columns: Sequence[Column], remarks: Sequence[str], width: int) -> Iterator[str]:
    """Yields the lines of a table. Each row is followed by its remark, on a new line if there is no room."""
    shown = [column for column in columns if column.if_too_wide == "keep"]

    def room() -> int:
        return width - sum(column.width + len(_GAP) for column in shown)

    folded: list[Column] = []
    # The columns that tell most rows apart get the free room first.
    by_priority = sorted(columns, key=lambda column: -min(len(set(column.cells)), 3))
    for column in by_priority:
        if column.if_too_wide == "fold":
            (shown if column.width <= room() else folded).append(column)
    for column in by_priority:
        if column.if_too_wide == "drop" and column.width + len(_GAP) + max(map(len, remarks)) <= room():
            shown.append(column)
    shown.sort(key=columns.index)
    yield _GAP.join(column.heading.ljust(column.width) for column in shown).rstrip()
    for row, remark in enumerate(map(printable, remarks)):
        line = _GAP.join(column.cells[row].ljust(column.width) for column in shown)
        below = [
            f"{column.heading}={column.cells[row]}"
            for column in columns
            if column in folded and column.cells[row] != "-"
        ]
        if len(remark) <= room():
            line += _GAP + remark
        elif remark:
            below.append(remark)
        yield line.rstrip()
        yield from wrapped(_GAP.join(below), width, _INDENT)


def wrapped(text: str, width: int, indent: str = "") -> list[str]:
    """Breaks text into lines, but keeps a path whole so that it can be copied."""
    options = {"initial_indent": indent, "subsequent_indent": indent or _GAP}
    return textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False, **options)  # type: ignore[arg-type]
