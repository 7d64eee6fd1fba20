"""Recognises the files of well-known collections of trajectories, by their arrays' names and attributes."""

from dataclasses import dataclass, field

import numpy as np

from runner.domains.pde.arrays import ArrayFile
from runner.domains.pde.variables import ALL, may_be_channels

_COMPRESSIBLE = ("density", "pressure", "Vx", "Vy", "Vz")
_TICKS = ("{}-coordinate", "grid/{}", "dimensions/{}")


@dataclass
class Convention:
    """The defaults for reading the files of one public collection. The user's options override them."""

    keys: dict[str, list[str]] = field(default_factory=dict)
    """The arrays for `input_key`, `target_key` and `parameter_key`."""
    axes: dict[str, str] = field(default_factory=dict)
    held_out: str = "last"
    vectors: list[list[str]] = field(default_factory=list)
    """Channels that turn with the axes. A group that is longer than a vector is a tensor."""
    is_doubtful: bool = False
    """Whether other `axes` would fit the shapes as well."""


def of_trajectories(file: ArrayFile, varying_scalars: bool) -> Convention:
    """Recognises the files of The Well, PDEBench, neuraloperator and the Navier–Stokes benchmark."""
    names = file.fields
    if "t0_fields" in file.attributes:
        return _the_well(file, varying_scalars)
    if file.mesh:
        return Convention()
    if states := [name for name in _COMPRESSIBLE if name in names and "density" in names]:
        axes = dict.fromkeys(states, _with_grid("nt", file, "density"))
        return Convention({"target_key": states}, axes, "first", [states[2:]] if states[2:] else [])
    if "tensor" in names:
        return _on_a_grid("nt", file, "tensor", held_out="first")
    if "data" in names and "grid/x" in names:
        return Convention({"target_key": ["data"]}, {"data": _with_grid("nt", file, "data", "c")}, "first")
    if {"x", "y"} <= set(names):
        return _neuraloperator(file)
    if "x" in names and not {"u", "y"} & set(names) and (rank := len(file.open("x").shape)) > 1:
        return _on_a_grid("n", file, "x") if rank == 2 else Convention({"target_key": ["x"]})
    if "u" in names and not (file.dimensions and len(names) > 1):
        return _time_first_or_last(file)
    return Convention()


def _with_grid(before: str, file: ArrayFile, name: str, after: str = "") -> str:
    """Returns an array's axes, given those `before` and `after` its grid."""
    return before + "xyz"[: max(len(file.open(name).shape) - len(before + after), 1)] + after


def _on_a_grid(before: str, file: ArrayFile, name: str, held_out: str = "last") -> Convention:
    """Takes the array `name` as the solution, and its axes after those `before` as a grid."""
    grid = file.open(name).shape[len(before) :]
    axes = {name: _with_grid(before, file, name)} if grid else {}
    return Convention({"target_key": [name]}, axes, held_out, is_doubtful=may_have_channels(grid))


def may_have_channels(shape: tuple[int, ...]) -> bool:
    """Tells whether the first or the last axis of one field may hold channels, and not points of a grid."""
    return bool(shape) and (may_be_channels(shape[0], shape[1:]) or may_be_channels(shape[-1], shape[:-1]))


def _neuraloperator(file: ArrayFile) -> Convention:
    """Takes `y` for the trajectories, of which `x` holds the first frames."""
    start, frames = file.open("x"), file.open("y")
    if frames.shape[:1] + frames.shape[2:] != start.shape:
        return Convention({"target_key": ["y"]})
    found = _on_a_grid("nt", file, "y")
    if frames.shape[:-1] == start.shape:  # The time could be the last axis too.
        grid = [ALL] * (len(start.shape) - 1)
        found.is_doubtful |= not np.array_equal(start[(0, *grid)], frames[(0, 0, *grid)], equal_nan=True)
    return found


def _time_first_or_last(file: ArrayFile) -> Convention:
    """Finds the time axis of the array `u`.

    The Navier–Stokes files have a square grid, and time last. An array of times settles a grid of one axis.
    """
    shape, found = file.open("u").shape[1:], Convention({"target_key": ["u"]})
    times = [int(np.prod(file.open(name).shape)) for name in ("t", "time") if name in file.names]
    is_square = len(shape) == 3 and shape[0] == shape[1]
    if file.path.suffix.lower() == ".mat" and is_square and times in ([], [shape[2]]):
        found.axes = {"u": "nxyt"}
        is_open = shape[2] == shape[0] or (not times and may_be_channels(shape[2], shape[:2]))
        found.is_doubtful = is_open and "a" not in file.names  # The collection's initial states.
    elif len(shape) == 2 and times and shape.count(times[0]) == 1:
        found.axes = {"u": "ntx" if shape[0] == times[0] else "nxt"}
        found.is_doubtful = file.open("u").shape[0] == times[0]
    return found


def _the_well(file: ArrayFile, varying_scalars: bool) -> Convention:
    found = Convention({"input_key": [], "target_key": [], "parameter_key": []})
    grid = "xyz"[: len(_texts(file, "dimensions", "spatial_dims"))]
    for group, rank in (("t0_fields", 0), ("t1_fields", 1), ("t2_fields", 2), ("scalars", None)):
        for stem in _texts(file, group, "field_names"):
            flags = file.attributes.get(name := f"{group}/{stem}", {})
            axes = ("n" if flags.get("sample_varying") else "") + ("t" if flags.get("time_varying") else "")
            key = "parameter_key"
            if rank is not None:
                key = "target_key" if "t" in axes else "input_key"
                axes += grid
            found.axes[name] = axes.ljust(len(file.open(name).shape), "c")
            if rank is not None or "t" not in axes or varying_scalars:
                found.keys[key].append(name)
            if rank:
                count = len(grid) ** rank
                found.vectors.append([f"{stem}_{n}" if count > 1 else stem for n in range(count)])
    return found


def _texts(file: ArrayFile, group: str, attribute: str) -> list[str]:
    values = np.ravel(file.attributes.get(group, {}).get(attribute, [])).tolist()
    return [each.decode() if isinstance(each, bytes) else str(each) for each in values]


def tick_names(file: ArrayFile, axis: str) -> list[str]:
    """Returns the names of the arrays that may hold the coordinates along x, y, z or t."""
    spatial = dict(zip("xyz", _texts(file, "dimensions", "spatial_dims"), strict=False))
    names = [pattern.format(spatial.get(axis, axis)) for pattern in _TICKS]
    if axis == "t":
        names += ["dimensions/time", "t", "time"]
    return [name for name in names if name in file.names]
