"""Decodes the cells of NOAA's Integrated Surface Database (ISD), as its global-hourly CSV files have them.

The forms, scales and codes are those of the mandatory data section in NOAA's ISD format document.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Element(NamedTuple):
    """One quantity in an ISD cell."""

    column: str
    pattern: str
    """A regular expression for the whole cell, with the groups `value` and `quality`."""
    example: str
    scale: int
    missing: int
    units: str


_TEMPERATURE = r"(?P<value>[-+]\d{4}),(?P<quality>\w)"
_PRESSURE = r"(?P<value>\d{5}),(?P<quality>\w)"
_DIRECTION = r"(?P<value>\d{3}),(?P<quality>\w),(?P<kind>\w),\d{4},\w"
_SPEED = r"\d{3},\w,\w,(?P<value>\d{4}),(?P<quality>\w)"
ELEMENTS = {
    "tmp": Element("TMP", _TEMPERATURE, "+0260,1", 10, 9999, "degC"),
    "dew": Element("DEW", _TEMPERATURE, "+0210,1", 10, 9999, "degC"),
    "slp": Element("SLP", _PRESSURE, "10132,1", 10, 99999, "hPa"),
    "wind_direction": Element("WND", _DIRECTION, "050,1,N,0010,1", 1, 999, "degree"),
    "wind_speed": Element("WND", _SPEED, "050,1,N,0010,1", 10, 9999, "m s-1"),
}
"""The quantities, by their names in `data.surf_vars` in lower case."""
HOW_TO_READ = (
    "Of NOAA's ISD cells, data.surf_vars can name TMP, DEW and SLP, and wind_direction and wind_speed from "
    "WND. Those columns must keep their names."
)
HISTORY_ELEVATION = "ELEV(M)"
"""The column with the elevation in isd-history.csv, the list of ISD's stations."""

_SUSPECT_OR_ERRONEOUS = list("2367")
_CALM = "C"
_ELEVATIONS_M = (-400, 8850)
# The ranges of ISD's temperatures and pressures keep this from matching most numbers with a decimal comma.
_CODED = r"([-+]0\d{3}|\+9999|0[89]\d{3}|10\d{3}|99999),\w|\w+(,[-+]?\w+){2,}"


def elements_named(names: Sequence[str]) -> list[Element]:
    """Returns the quantities that `names` stand for, in their order."""
    return [ELEMENTS[name.casefold()] for name in names if name.casefold() in ELEMENTS]


def is_coded(cells: Any) -> bool:
    """Tells whether most of these text cells have the form of ISD's, whatever their column is called."""
    return bool(cells.str.fullmatch(_CODED).mean() > 0.5)


def decode(cells: Any, element: Element) -> Any:
    """Returns the values in `element.units`, with NaN where they are missing, suspect or erroneous."""
    parts = cells.str.extract(f"^{element.pattern}$")
    values = parts["value"].astype(float)
    is_void = (values == element.missing) | parts["quality"].isin(_SUSPECT_OR_ERRONEOUS)
    if "kind" in parts:
        is_void |= parts["kind"] == _CALM
    return values.mask(is_void) / element.scale


def known_elevations(metres: Any) -> Any:
    """Returns the elevations with NaN outside ISD's range, since it writes an unknown one as 9999 or -999."""
    return metres.where(metres.between(*_ELEVATIONS_M))
