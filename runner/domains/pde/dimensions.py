"""Finds the axes of NetCDF variables from the names of their dimensions."""

import re
from collections.abc import Mapping

from runner.domains.pde.arrays import ArrayFile
from runner.domains.pde.variables import may_be_channels

_GRID = "g"
_GRID_NAMES = (
    r"n?[ijk]|rows?|cols?|height|altitude|(model_|pressure_)?level|[ip]?lev",
    # Solvers mark a staggered axis with a letter or a word, as in xh, xt_ocean, eta_rho and west_east_stag.
    r"(grid_)?(n?[xyz][cfghqtuvw]?|[nrs]?(lat|lon)[cghq]?|latitude|longitude|depth[tuvw]?)(_.+)?",
    r"(xi|eta|s)_(rho|psi|[uvw])|(south_north|west_east|bottom_top)(_stag)?",
)
_NAMES = {
    "n": r"n|batch|(.+_)?(sample|case|run|member|simulation|realization)s?|sim|ensemble|trajectory|number",
    "t": r"n?t|(.+_)?times?(_.+)?|(time)?steps?|frames?",
    "c": r"c|(channel|comp|component|var|variable|field|dim)s?",
    "p": r"p|n?(node|point|cell)s?|vertex|vertices",
    _GRID: "|".join(_GRID_NAMES),
}
_KINDS = {"n": "samples", "t": "time", "c": "channels", "p": "points", _GRID: "points of a grid"}


def _letter(file: ArrayFile, dimension: str) -> str | None:
    """Returns the kind of axis that a dimension is by its CF attributes or its name, if they tell."""
    attributes = file.attributes.get(dimension, {})
    units = str(attributes.get("units"))
    if " since " in units or attributes.get("axis") == "T":
        return "t"
    if (
        attributes.get("axis") in ("X", "Y", "Z")
        or "positive" in attributes
        or re.match("degrees?_[NEne]", units)
    ):
        return _GRID
    return next((axis for axis, names in _NAMES.items() if re.fullmatch(names, dimension.lower())), None)


def axes_by_name(file: ArrayFile, name: str, *, evolves: bool, has_positions: bool) -> str | None:
    """Returns the axes of a field, or None if the names of its dimensions leave them open.

    An unknown first dimension holds the samples. The axes of a grid are x, y and z in their stored order.
    """
    if not (dimensions := file.dimensions.get(name)):
        return None
    letters, shape = [_letter(file, each) for each in dimensions], file.open(name).shape
    starts_with_samples = letters[:2] == [None, "t"] if evolves else letters[0] in (None, "t")
    if starts_with_samples and "n" not in letters:
        letters[0] = "n"
    space = [place for place, letter in enumerate(letters) if letter in (None, _GRID, "p")]
    for place in space:
        others = tuple(shape[other] for other in space if other != place)
        if letters[place] is None and (place == 0 or may_be_channels(shape[place], others)):
            return None
    if has_positions and len(space) == 1:
        letters[space[0]] = "p"
    elif "p" in letters or not 0 < len(space) <= 3:
        return None
    else:
        for place, letter in zip(space, "xyz", strict=False):
            letters[place] = letter
    axes = "".join(map(str, letters))
    is_known = "t" in axes or not evolves
    return axes if is_known and axes.count("n") < 2 and axes.count("t") < 2 else None


def axes_by_neighbours(
    dimensions: tuple[str, ...], letters: Mapping[str, str], *, is_field: bool
) -> str | None:
    """Returns an array's axes from the `letters` of the dimensions that it shares with other arrays.

    Any further dimension holds channels. The result is None if such a dimension of a field may be another
    name for an axis that the field lacks, as on a staggered grid.
    """
    axes = "".join(letters.get(each, "c") for each in dimensions)
    needed = set(letters.values()) & set("nxyzp" if is_field else "n")
    return axes if all(each in letters for each in dimensions) or needed <= set(axes) else None


def contradiction(file: ArrayFile, name: str, axes: str, *, evolves: bool) -> str | None:
    """Says which dimension of an array would be taken for something else than its name says, if any."""
    wrong = {"n": (_GRID, "p", "c"), "c": ("n", "t") if evolves else ("n",)} | dict.fromkeys("xyz", ("n",))
    for dimension, axis in zip(file.dimensions.get(name, ()), axes, strict=False):
        if (kind := _letter(file, dimension)) and kind in wrong.get(axis, ()):
            taken_for = _KINDS.get(axis, _KINDS[_GRID])
            return (
                f"by its name, the dimension {dimension} of '{name}' holds {_KINDS[kind]}, but it would be "
                f"read as {taken_for}"
            )
    return None
