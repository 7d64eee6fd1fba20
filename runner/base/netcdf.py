"""Checks the length of a NetCDF file, and finds a variable's valid range. xarray does neither."""

from pathlib import Path
from typing import Any

import numpy as np

from runner.base.errors import InputError


def check_length(path: Path, dataset: Any) -> None:
    """Refuses a classic NetCDF file that is cut short. The library would read the lost end as zeros."""
    with path.open("rb") as file:
        if file.read(3) != b"CDF":
            return
    variables = dataset.variables.values()
    needed = sum(
        variable.size * variable.encoding.get("dtype", variable.dtype).itemsize for variable in variables
    )
    if (size := path.stat().st_size) < needed:
        dataset.close()
        raise InputError(
            f"{path} is cut short: it has {size} bytes, but its values need {needed}. Download or copy it "
            "again."
        )


def valid_range(variable: Any) -> tuple[float, ...]:
    """Returns the variable's valid range in unpacked units, or () if it has none.

    CF gives the range in packed units, but floats beside packed integers are unpacked values.
    """
    attrs, packing = variable.attrs, variable.encoding
    given: list[Any] = [*np.ravel(attrs.get("valid_range", [None, None])), None][:2]
    given = [attrs.get(key, bound) for key, bound in zip(("valid_min", "valid_max"), given, strict=True)]
    numbers = {
        side: np.ravel(bound)[0] for side, bound in enumerate(given) if np.asarray(bound).dtype.kind in "iuf"
    }
    if not numbers:
        return ()
    stored = np.dtype(packing.get("dtype", variable.dtype))
    scale, offset = float(packing.get("scale_factor", 1)), float(packing.get("add_offset", 0))
    bounds = np.array([-np.inf, np.inf])
    for side, number in numbers.items():
        is_unsigned = str(packing.get("_Unsigned")).lower() == "true" and number.dtype.kind == "i"
        bounds[side] = int(number) % 256**stored.itemsize if is_unsigned else number
    if stored.kind == "f":
        return tuple(sorted((bounds.astype(stored) * scale + offset).tolist()))
    if (scale, offset) != (1, 0) and any(number.dtype.kind == "f" for number in numbers.values()):
        bounds = np.sort((bounds - offset) / scale)
    # Half a count of room, since unpacking rounds.
    return tuple(sorted(((bounds + np.array([-0.5, 0.5])) * scale + offset).tolist()))
