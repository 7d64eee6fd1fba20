"""Checks that data has the fields and the time step that a model, or the other data, has."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from runner.contracts import InputError
from runner.domains.pde.roles import USUAL_NAMES
from runner.domains.pde.source import CHANNEL_NAMES, Form

_PLACEHOLDERS = {*USUAL_NAMES["input_key"], *USUAL_NAMES["target_key"], "data", "input", "output"}
"""Names that say nothing of the quantity, and so match any other."""


@dataclass(frozen=True)
class Matcher:
    """Compares forms. Channels are matched by name, so their order does not matter."""

    checks_names: bool = True
    time_tolerance: float | None = None
    """The fraction by which two time steps may differ, or None for any."""

    def check_all(self, forms: Sequence[tuple[str, Form]]) -> None:
        """Refuses the first form that is unlike the others. Each comes with the place where it was found."""
        timed = next((each for each in forms if each[1].time_step), forms[0])
        for each in forms:
            self.check(*forms[0], *each)
            self._check_step(*timed, *each)

    def check(self, owner: str, expected: Form, where: str, found: Form) -> None:
        """Raises an `InputError` if the form `found` in `where` is unlike the one that `owner` has."""
        self._check_step(owner, expected, where, found)
        if not self.checks_names:
            return
        reordered = expected.orders_in(found)
        for key, attribute in CHANNEL_NAMES.items():
            ours, theirs = getattr(expected, attribute), getattr(found, attribute)
            pairs = zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ()
            if key not in reordered and not all(_may_be_same(*pair, ours, theirs) for pair in pairs):
                data = where if where.startswith("data.sources.") else "data"
                raise InputError(
                    f"{where} has the fields {', '.join(theirs)}, but {owner} has {', '.join(ours)}. Name "
                    f"the arrays in {data}.{'target' if key == 'y' else 'input'}_key. If they only have "
                    f"other names, give '{data}.rename={{{_renaming(theirs, ours)}}}'."
                )
        _check_geometry(owner, expected, where, found)

    def _check_step(self, owner: str, expected: Form, where: str, found: Form) -> None:
        ours, theirs = expected.time_step, found.time_step
        if self.time_tolerance is None or not (ours and theirs):
            return
        if not math.isclose(ours, theirs, rel_tol=max(self.time_tolerance, 1e-5)):
            raise InputError(
                f"{where} has a time step of {theirs:g}, but {owner} has {ours:g}. A model learns one "
                "step. Use frames at that step, for example through data.time_subsample. If only the unit "
                "of time differs, give data.time_tolerance=null."
            )


def _check_geometry(owner: str, expected: Form, where: str, found: Form) -> None:
    """Refuses a grid that is transposed or reversed, and a volume in place of a surface."""
    ours, theirs = list(expected.axis_names), list(found.axis_names)
    if ours != theirs and {name.lstrip("-") for name in ours} == {name.lstrip("-") for name in theirs}:
        raise InputError(
            f"{where} has its grid along {', '.join(theirs)}, but {owner} has it along {', '.join(ours)}. A "
            "minus marks a descending axis. Transpose or reverse the file's arrays."
        )
    if expected.cell_dimension and found.cell_dimension not in (0, expected.cell_dimension):
        raise InputError(
            f"{where} has {found.cell_dimension}-D cells, but {owner} has {expected.cell_dimension}-D "
            "cells. Name the part to read in data.blocks. To take both, give data.refuse_ambiguous=false."
        )


def _may_be_same(first: str, second: str, firsts: Sequence[str], seconds: Sequence[str]) -> bool:
    """Tells whether two channels at the same place of their lists may hold the same quantity."""
    if first != second and (first in seconds or second in firsts):
        return False
    stems = {re.sub(r"(_\d+)?(_re|_im)?$", "", name).lower() for name in (first, second)}
    # Two parts of one array, such as y_0 and y_1, are different quantities whatever the array's name.
    are_parts_of_one = len(stems) == 1 and stems.isdisjoint((first.lower(), second.lower()))
    return first == second or not (are_parts_of_one or _PLACEHOLDERS.isdisjoint(stems))


def _renaming(found: Sequence[str], expected: Sequence[str]) -> str:
    """Returns the entries of `data.rename` that pair the names which only one side has, in their order."""
    pairs = zip(
        (n for n in found if n not in expected), (n for n in expected if n not in found), strict=False
    )
    return ",".join(f"{_as_key(old)}:{_as_value(new)}" for old, new in pairs)


def _as_key(name: str) -> str:
    """Escapes a name for the command line, where the key of a mapping cannot be in quotes."""
    return re.sub(r"[][(){}:=, \\]", r"\\\g<0>", name)


def _as_value(name: str) -> str:
    return name if name.isidentifier() else json.dumps(name, ensure_ascii=False)
