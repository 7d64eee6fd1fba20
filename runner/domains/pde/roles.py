"""Decides which arrays of a file are the input, the solution, the positions and so on."""

import re
from urllib.parse import unquote

from runner.base.errors import suggest
from runner.contracts import OptionError
from runner.domains.pde.arrays import ArrayFile
from runner.domains.pde.conventions import Convention
from runner.domains.pde.options import FilesOptions, TrajectoriesOptions
from runner.domains.pde.variables import ALL

ROLES = {
    "input_key": "input",
    "parameter_key": "parameters",
    "position_key": "positions",
    "time_key": "time",
    "mask_key": "mask",
    "target_key": "solution",
}
USUAL_NAMES = {
    "input_key": ("coeff", "x", "nu"),
    "target_key": ("sol", "y", "tensor"),
    "position_key": ("pos", "vertices", "points"),
    "mask_key": ("mask",),
}
_CHANNELS = re.compile(r"(.+?):(\d+)(?::(\d+))?")


class Roles:
    """The arrays that each of the options `…_key` selects in one file.

    With `needs_solution`, the file must hold a solution.
    """

    def __init__(
        self, file: ArrayFile, options: FilesOptions, convention: Convention, needs_solution: bool
    ) -> None:
        self._file, self._options, self._convention = file, options, convention
        self._evolves = isinstance(options, TrajectoriesOptions)
        self._needs_solution = needs_solution or self._evolves  # A roll-out starts from given frames.
        self.chosen: dict[str, list[tuple[str, slice]]] = {}
        """For each option, the names of its arrays, each with the channels to take."""
        for key in ("position_key", "target_key", "input_key", "parameter_key", "time_key", "mask_key"):
            self.chosen[key] = self._choose(key)
        self._refuse_missing()

    def names(self, *keys: str) -> list[str]:
        """Returns the names of the arrays that the options `keys` select."""
        return [name for key in keys for name, _ in self.chosen[key]]

    def find(self, name: str) -> str | None:
        """Returns the file's spelling of an array's name, or None if no single array matches.

        VTK files write a space as %20, and an array may be named without its group, or by its new name.
        """
        names, renamed = self._file.names, self._options.rename
        spellings = (
            {name, unquote(name)} & set(names),
            [each for each in names if name in (renamed.get(each), renamed.get(_stem(each)))],
            [each for each in names if name == _stem(each)],
        )
        return next((min(found) for found in spellings if len(found) == 1), None)

    def _choose(self, key: str) -> list[tuple[str, slice]]:
        given = getattr(self._options, key, None)
        if given is None:
            return [(name, ALL) for name in self._usual(key)]
        chosen = []
        for entry in [given] if isinstance(given, str) else given:
            name, channels = self.find(entry), ALL
            if name is None and (match := _CHANNELS.fullmatch(entry)):
                name = self.find(match[1])
                channels = slice(int(match[2]), int(match[3] or int(match[2]) + 1))
            if name is not None:
                chosen.append((name, channels))
            elif key != "target_key" or self._needs_solution:
                blocks = ", ".join(self._options.blocks) if self._file.mesh else ""
                where = f" in the blocks that data.blocks selects ({blocks})" if blocks else ""
                problem = f"{self._file.path} has no '{entry}'{where}. {suggest(entry, self._file.names)}"
                raise OptionError(f"data.{key}", given, problem)
        return chosen

    def _usual(self, key: str) -> list[str]:
        """Returns the arrays to read if the option `key` is not given."""
        file, taken = self._file, self.names(*self.chosen)
        others = [name for name in file.fields if name not in taken]
        if key == "target_key" and self._needs_solution and (file.mesh or self._evolves):
            # A mesh also offers the arrays of its other location, under a prefix.
            own = [name for name in others if not file.mesh or name == _stem(name)]
            if len(own) == 1:
                return own
        if self._evolves and key in ("input_key", "target_key", "parameter_key"):
            return [name for name in self._convention.keys.get(key, ()) if name not in taken]
        if key == "mask_key" and not self.chosen["position_key"]:
            return []
        usual = USUAL_NAMES.get(key, ())
        if key == "position_key" and file.number is None:
            usual = ("pos",)  # In a file that stacks its samples, any other name may be that of a field.
        names = file.names if key == "position_key" else file.fields
        return [name for each in usual for name in names if name.lower() == each][:1]

    def _refuse_missing(self) -> None:
        is_needed = {
            "input_key": not self._evolves and not self.names("position_key", "parameter_key"),
            "target_key": self._needs_solution,
        }
        for key in is_needed:
            if is_needed[key] and not self.chosen[key]:
                given = getattr(self._options, key)
                cause = f"{self._file.path} has no such array under a usual name."
                if given is not None and key == "input_key":
                    cause = f"{self._file.path} has no positions to learn from, so it needs an input."
                advice = f"Name the {ROLES[key]} in data.{key}. {suggest('', self._file.names)}"
                raise OptionError(f"data.{key}", given, f"{cause} {advice}")


def _stem(name: str) -> str:
    return name.rpartition("/")[2]
