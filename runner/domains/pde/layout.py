"""Decides which of a file's arrays is what, and what their axes mean. It refuses to guess."""

import logging
import re
from collections import Counter
from typing import Any
from urllib.parse import unquote

from runner.base.errors import suggest
from runner.contracts import InputError, OptionError
from runner.domains.pde import conventions
from runner.domains.pde.array_files import MESH_SUFFIXES, ArrayFile
from runner.domains.pde.options import FilesOptions, TrajectoriesOptions
from runner.domains.pde.variables import ALL, Variable

log = logging.getLogger(__name__)

ROLES = {
    "input_key": "input",
    "parameter_key": "parameters",
    "position_key": "positions",
    "time_key": "time",
    "mask_key": "mask",
    "target_key": "solution",
}
_USUAL_NAMES = {
    "input_key": ("coeff", "x", "nu"),
    "target_key": ("sol", "y", "tensor"),
    "position_key": ("pos", "vertices", "points"),
    "mask_key": ("mask",),
}
_CHANNELS = re.compile(r"(.+?):(\d+)(?::(\d+))?")
_NAME_THE_AXES = (
    "Name its axes, as in 'data.axes={{{}:{}}}': n samples, t time, x y z a grid, p points, c channels."
)


class Layout:
    sizes: dict[str, int]
    """Of each named axis but the channels."""
    points: str
    """x, xy, xyz or p."""

    def __init__(self, file: ArrayFile, options: FilesOptions, needs_solution: bool) -> None:
        self.file, self.path, self._options = file, file.path, options
        self.evolves = isinstance(options, TrajectoriesOptions)
        self.convention = conventions.of_trajectories(file) if self.evolves else conventions.Convention()
        self._chosen: dict[str, list[tuple[str, slice]]] = {}
        for key in ("position_key", "target_key", "input_key", "parameter_key", "time_key", "mask_key"):
            self._chosen[key] = self._choose(key)
        self._refuse_missing(needs_solution)
        self._arrays = {name: file.open(name) for chosen in self._chosen.values() for name, _ in chosen}
        self._given = self._given_axes()
        self._settle_sizes()
        self.variables = {
            key: [self._variable(key, *each) for each in own] for key, own in self._chosen.items()
        }
        self._refuse_misuse()

    @property
    def unread(self) -> list[str]:
        return [name for name in self.file.names if name not in self._arrays]

    def __str__(self) -> str:
        parts = [f"{ROLES[k]} {', '.join(map(str, self.variables[k]))}" for k in ROLES if self.variables[k]]
        unread = ", ".join(self.unread[:12]) + ", …" * (len(self.unread) > 12)
        return "; ".join(parts + [f"not read: {unread}"] * bool(unread))

    def _find(self, name: str) -> str | None:
        """VTK files write a space as %20, and a field of The Well is known without its group."""
        spellings = (
            {name} & set(self.file.names),
            [n for n in self.file.names if name in (unquote(n), n.rpartition("/")[2])],
        )
        return next((min(found) for found in spellings if len(found) == 1), None)

    def _choose(self, key: str) -> list[tuple[str, slice]]:
        given, names = getattr(self._options, key, None), self.file.names
        if given is None:
            return [(name, ALL) for name in self._usual(key)]
        chosen = []
        for entry in [given] if isinstance(given, str) else given:
            name, channels = self._find(entry), ALL
            if name is None and (match := _CHANNELS.fullmatch(entry)):
                name = self._find(match[1])
                channels = slice(int(match[2]), int(match[3] or int(match[2]) + 1))
            if name is not None:
                chosen.append((name, channels))
            elif key != "target_key" or self._options.train is not None or self.evolves:
                raise OptionError(
                    f"data.{key}", given, f"{self.path} has no '{entry}'. {suggest(entry, names)}"
                )
        return chosen

    def _usual(self, key: str) -> list[str]:
        names, taken = self.file.names, [name for chosen in self._chosen.values() for name, _ in chosen]
        if self.evolves and key in ("input_key", "target_key", "parameter_key"):
            return [name for name in self.convention.keys.get(key, ()) if name not in taken]
        if key == "mask_key" and not self._chosen["position_key"]:
            return []
        # In a file that stacks its samples, only `pos` marks a mesh. Any other name may be a field there.
        usual = _USUAL_NAMES.get(key, ())[: 1 if key == "position_key" and self.file.number is None else None]
        found = [name for each in usual for name in names if name.lower() == each][:1]
        others = [name for name in names if name not in taken]
        is_only = key == "target_key" and self.path.suffix.lower() in MESH_SUFFIXES and len(others) == 1
        return others if is_only and self._options.train is not None else found

    def _refuse_missing(self, needs_solution: bool) -> None:
        chosen = {key for key, names in self._chosen.items() if names}
        is_wanted = {"target_key": needs_solution or self.evolves}
        is_wanted["input_key"] = not self.evolves and not chosen & {"position_key", "parameter_key"}
        for key in ("input_key", "target_key"):
            if is_wanted[key] and key not in chosen:
                given = getattr(self._options, key)
                raise OptionError(
                    f"data.{key}", given, f"{self.path} has no such array. {suggest('', self.file.names)}"
                )

    def _given_axes(self) -> dict[str, str]:
        given, own = self._options.axes, {}
        if isinstance(given, str):
            inputs = [
                each for each in self._chosen["input_key"] if len(self._arrays[each[0]].shape) == len(given)
            ]
            own = {name: given for name, _ in self._chosen["target_key"] or inputs}
        for name, axes in () if isinstance(given, str) else given.items():
            if (found := self._find(name)) in self._arrays:
                own[found] = axes
            elif self._options.train is not None:
                raise OptionError(
                    f"data.axes.{name}", axes, f"no such array is read. {suggest(name, self._arrays)}"
                )
        named = {name: axes for name, axes in (self.convention.axes | own).items() if name in self._arrays}
        for name, axes in named.items():
            if len(axes) != len(shape := self._arrays[name].shape):
                raise InputError(
                    f"{self.path}: '{name}' is {shape}, so its axes are not {axes}. Give data.axes."
                )
        return named

    def _settle_sizes(self) -> None:
        self.sizes, first_with = {}, dict[str, str]()
        for name, axes in self._given.items():
            for axis, size in zip(axes, self._arrays[name].shape, strict=True):
                known = self.sizes.get(axis, size)
                if axis != "c" and size != known and (axis not in "xyz" or 1 not in (size, known)):
                    sizes = f"{size} in '{name}', but {known} in '{first_with[axis]}'"
                    raise InputError(f"{self.path}: the axis {axis} has {sizes}. Check data.axes.")
                if axis != "c":
                    self.sizes[axis], first_with[axis] = max(size, known), name
        if self.evolves and self._options.train is None and self._chosen["target_key"][0][0] in self._given:
            self.sizes.setdefault("t", 1)  # The start of a roll-out.
        if self.evolves and "t" not in self.sizes:
            shape = self._arrays[name := self._chosen["target_key"][0][0]].shape
            example = _NAME_THE_AXES.format(name, ("nt" + "xyzc")[: len(shape)])
            raise InputError(f"{self.path}: '{name}' is {shape}, and its time axis is not known. {example}")
        if not self.sizes.keys() & set("xyzp"):
            self.sizes |= self._guessed_sizes()
        self.points = "".join(axis for axis in "xyzp" if axis in self.sizes)
        if self.points not in ("x", "xy", "xyz", "p"):
            raise OptionError("data.axes", self._options.axes, "the points lie along x, xy, xyz or p.")

    def _shapes(self, *keys: str) -> list[tuple[int, ...]]:
        return [self._arrays[name].shape for key in keys for name, _ in self._chosen[key]]

    def _guessed_sizes(self) -> dict[str, int]:
        positions, fields = self._shapes("position_key"), self._shapes("target_key", "input_key")
        grid_axes, channel_axis = (getattr(self._options, key, None) for key in ("grid_axes", "channel_axis"))
        if self.file.number is not None and len(positions) == 1 and len(positions[0]) == 2:
            return {"p": max(positions[0])}
        if self.file.number is not None or not (fields or positions) or len((fields or positions)[0]) < 2:
            name = next(iter(self._arrays))
            example = _NAME_THE_AXES.format(name, "pc")
            raise InputError(
                f"{self.path}: '{name}' is {self._arrays[name].shape}, not (samples, points...). {example}"
            )
        count = (fields or positions)[0][0] if fields or len(positions[0]) > 2 else 1
        if positions:
            shape = positions[0] if len(positions) > 1 else positions[0][:-1]
            is_shared = len(shape) == 1 or shape[0] != count
            points = shape if is_shared else shape[1:]
            if len(points) == 1 and not grid_axes:
                return {"n": count, "p": points[0]}
        else:
            points = self._grid(min((shape[1:] for shape in fields[::-1]), key=len), grid_axes, channel_axis)
        if not (points or positions):
            name = min(self._arrays, key=lambda name: len(self._arrays[name].shape))
            raise InputError(
                f"{self.path}: '{name}' is no field of each sample. Name the input in data.input_key."
            )
        if not 0 < len(points) == (grid_axes or len(points)) <= 3:
            raise InputError(
                f"{self.path}: the positions are {positions[0]}. {_NAME_THE_AXES.format('pos', 'npc')}"
            )
        return {"n": count} | dict(zip("xyz", points, strict=False))

    def _grid(
        self, simplest: tuple[int, ...], grid_axes: int | None, channel_axis: str | None
    ) -> tuple[int, ...]:
        axes = grid_axes or (len(simplest) - (channel_axis is not None and len(simplest) > 2))
        if len(simplest) == axes and (grid_axes or (axes <= 2 and 1 not in simplest)):
            return simplest
        if len(simplest) == axes + 1 and channel_axis:
            return simplest[1:] if channel_axis == "first" else simplest[:-1]
        raise InputError(
            f"{self.path}: samples of shape {simplest} may or may not have channels. Say which: "
            "data.grid_axes=1, 2 or 3, and data.channel_axis=first or last if there are channels."
        )

    def _variable(self, key: str, name: str, channels: slice) -> Variable:
        array: Any = self._arrays[name]
        variable = Variable(
            name, array, self._given[name] if name in self._given else self._axes(key, name), channels
        )
        if channels != ALL and len(variable.channel_names) < max(channels.stop - channels.start, 1):
            raise OptionError(f"data.{key}", getattr(self._options, key), f"{variable} lacks those channels.")
        return variable

    def _axes(self, key: str, name: str) -> str:
        """The one reading that fits the sizes. One without the sample axis counts only if no other does."""
        shape, lead = self._arrays[name].shape, "n" * ("n" in self.sizes)
        choice = "last" if key == "position_key" else getattr(self._options, "channel_axis", None)
        points = "t" * (key == "target_key" and "t" in self.sizes) + self.points
        if key in ("parameter_key", "time_key"):
            is_alone = key == "parameter_key" and len(shape) == 1 and self.sizes.get("n", 1) == 1
            groups = [["nt"]] if key == "time_key" and "t" in self.sizes else []
            groups += [
                [lead, lead + "c"],
                ["c" * len(shape)] * (is_alone or all(size == 1 for size in shape)),
            ]
            groups += [["t", "ct"]] if key == "time_key" and "t" in self.sizes else []
        else:
            last, first = [points + "c"] * (choice != "first"), ["c" + points] * (choice != "last")
            groups = [[lead + each for each in (points, *last, *first)]]
            groups += [[points, *last]] if key != "target_key" else []
            groups += [[lead + "c" + points]] if key == "position_key" else []
        for group in groups:
            fitting = [axes for axes in group if self._fits(axes, shape)]
            if len(fitting) == 1:
                return fitting[0]
            if fitting:
                raise InputError(
                    f"{self.path}: the {ROLES[key]} is {shape}. Give data.channel_axis=first or last."
                )
        known = ", ".join(f"{axis}={size}" for axis, size in self.sizes.items())
        example = _NAME_THE_AXES.format(name, lead + self.points)
        raise InputError(
            f"{self.path}: the {ROLES[key]} '{name}' is {shape}, which does not fit {known}. {example}"
        )

    def _fits(self, axes: str, shape: tuple[int, ...]) -> bool:
        return len(axes) == len(shape) and all(
            a == "c" or self.sizes.get(a) == n for a, n in zip(axes, shape, strict=True)
        )

    def _refuse_misuse(self) -> None:
        options, own = self._options, self.variables
        read = {
            key: {(v.name, c) for v in own[key] for c in v.channel_names}
            for key in ("input_key", "target_key")
        }
        if both := read["input_key"] & read["target_key"]:
            problem = f"'{min(both)[1]}' is the solution too. For a series in time, use data=trajectories."
            raise OptionError("data.input_key", options.input_key, problem)
        if own["mask_key"] and self.points != "p":
            raise OptionError(
                "data.mask_key", options.mask_key, "masks are for meshes: give data.position_key."
            )
        if self.points == "p" and not own["position_key"]:
            raise OptionError(
                "data.position_key", None, f"a mesh needs positions. {suggest('pos', self.file.names)}"
            )
        has_channels = any("c" in v.axes for key in ("input_key", "target_key") for v in own[key])
        if (choice := getattr(options, "channel_axis", None)) and not has_channels and own["target_key"]:
            problem = (
                f"the samples of {self.path} would be read as a grid without channels. Give data.grid_axes."
            )
            raise OptionError("data.channel_axis", choice, problem)
        if own["time_key"] and len(own["time_key"][0].channel_names) > 1:
            raise InputError(f"{self.path}: {own['time_key'][0]} is not one time for each sample.")
        for key in ("input_key", "parameter_key", "position_key") if self.evolves else ():
            for variable in own[key]:
                if "t" in variable.axes:
                    raise OptionError(
                        f"data.{key}", variable.name, "it changes in time. Add it to data.target_key."
                    )
        is_guess = options.refuse_ambiguous_xy and not (options.input_key or options.target_key)
        is_guess = is_guess and [v.name for key in read for v in own[key]] == ["X", "Y"]
        for name in filter(self._is_a_field, self.unread if is_guess else ()):
            raise InputError(
                f"{self.path}: X and Y may be coordinates, as {name} would go unread. "
                f"Give 'data.position_key=[X,Y]' data.target_key={name}, or data.input_key=X."
            )

    def _is_a_field(self, name: str) -> bool:
        try:
            return not Counter(self.sizes.values()) - Counter(self.file.open(name).shape)
        except InputError:
            return False

    def warn_of_missed_input(self) -> None:
        """A mesh needs no input but its coordinates, so an input under an unusual name is no error."""
        inputs, positions = ([v.name for v in self.variables[key]] for key in ("input_key", "position_key"))
        if self.unread and self._options.input_key is None and inputs in ([], positions) and not self.evolves:
            log.warning(
                "%s: no input field was found, so the model sees none. The file holds %s. If one of them is "
                "the input, select it, as in data.input_key=%s. Otherwise give 'data.input_key=[]'.",
                *(self.path, ", ".join(self.file.names), self.unread[0]),
            )
