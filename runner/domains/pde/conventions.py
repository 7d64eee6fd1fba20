"""Recognises the files of well-known collections of trajectories, by their arrays' names and attributes."""

from dataclasses import dataclass, field

import numpy as np

from runner.domains.pde.array_files import ArrayFile

_COMPRESSIBLE = ("density", "pressure", "Vx", "Vy", "Vz")
_TICKS = ("{}-coordinate", "grid/{}", "dimensions/{}")


@dataclass
class Convention:
    """What a collection says about its files, where the user's options say nothing."""

    keys: dict[str, list[str]] = field(default_factory=dict)
    """The arrays for `input_key`, `target_key` and `parameter_key`."""
    axes: dict[str, str] = field(default_factory=dict)
    held_out: str = "last"
    vectors: list[list[str]] = field(default_factory=list)
    """Channels that turn with the axes. A group that is longer than a vector is a tensor."""


def of_trajectories(file: ArrayFile) -> Convention:
    """Recognises the files of The Well, PDEBench, neuraloperator and the Navier–Stokes benchmark."""
    names = file.names
    if "t0_fields" in file.attributes:
        return _the_well(file)
    if states := [name for name in _COMPRESSIBLE if name in names and "density" in names]:
        axes = dict.fromkeys(states, _with_grid("nt", file, "density"))
        return Convention({"target_key": states}, axes, "first", [states[2:]] if states[2:] else [])
    if "tensor" in names:
        return Convention({"target_key": ["tensor"]}, _if_plainly_a_grid("nt", file, "tensor"), "first")
    if "data" in names and "grid/x" in names:
        return Convention({"target_key": ["data"]}, {"data": _with_grid("nt", file, "data", "c")}, "first")
    if {"x", "y"} <= set(names):
        start, shape = file.open("x").shape, file.open("y").shape
        return Convention(
            {"target_key": ["y"]},
            _if_plainly_a_grid("nt", file, "y") if shape[:1] + shape[2:] == start else {},
        )
    if "x" in names and not {"u", "y"} & set(names) and len(file.open("x").shape) > 1:
        return Convention(
            {"target_key": ["x"]},
            _if_plainly_a_grid("n", file, "x") if len(file.open("x").shape) == 2 else {},
        )
    if "u" in names:
        return Convention({"target_key": ["u"]}, _time_first_or_last(file))
    return Convention({"target_key": names} if len(names) == 1 else {})


def _with_grid(before: str, file: ArrayFile, name: str, after: str = "") -> str:
    """Returns an array's axes, given those `before` and `after` its grid."""
    return before + "xyz"[: max(len(file.open(name).shape) - len(before + after), 1)] + after


def _if_plainly_a_grid(before: str, file: ArrayFile, name: str) -> dict[str, str]:
    """Names the remaining axes as a grid, unless one has up to three entries and so may hold channels."""
    is_plain = min(file.open(name).shape[len(before) :], default=0) > 3
    return {name: _with_grid(before, file, name)} if is_plain else {}


def _time_first_or_last(file: ArrayFile) -> dict[str, str]:
    """Finds the time axis of the array `u`.

    The Navier–Stokes files have a square grid, and time last. An array of times settles other cases.
    """
    shape = file.open("u").shape[1:]
    times = [int(np.prod(file.open(name).shape)) for name in ("t", "time") if name in file.names]
    is_navier_stokes = file.path.suffix.lower() == ".mat" and len(shape) == 3 and shape[0] == shape[1]
    if is_navier_stokes and (shape[2] != shape[0] or "a" in file.names) and times in ([], [shape[2]]):
        return {"u": "nxyt"}
    if len(shape) == 2 and times and shape.count(times[0]) == 1:
        return {"u": "ntx" if shape[0] == times[0] else "nxt"}
    return {}


def _the_well(file: ArrayFile) -> Convention:
    found = Convention({"input_key": [], "target_key": [], "parameter_key": []})
    grid = "xyz"[: len(_texts(file, "dimensions", "spatial_dims"))]
    for group, rank in (("t0_fields", 0), ("t1_fields", 1), ("t2_fields", 2), ("scalars", None)):
        for stem in _texts(file, group, "field_names"):
            flags = file.attributes.get(name := f"{group}/{stem}", {})
            axes = "n" if flags.get("sample_varying") else ""
            if flags.get("time_varying"):
                axes += "t"
            if rank is not None:
                key = "target_key" if "t" in axes else "input_key"
                axes += grid
            elif "t" in axes:
                continue  # A parameter that changes in time is not read.
            else:
                key = "parameter_key"
            found.axes[name] = axes.ljust(len(file.open(name).shape), "c")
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
