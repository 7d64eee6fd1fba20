"""Decides which role each array of a file has, and what its axes mean. An ambiguous file is refused."""

import logging
import re
from collections import Counter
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


class ArrayLayout:
    """The roles of the arrays in one file, and the names of their axes.

    With `needs_solution`, the file must hold a solution, or a time axis if it holds trajectories.
    With `is_strict`, `data.axes` may name only arrays that are read. That is not asked without the training
    files, since the keys were written for those.
    """

    sizes: dict[str, int]
    """The length of each named axis, except the channels."""
    points: str
    """The axes along which the points lie: x, xy, xyz or p."""

    def __init__(
        self, file: ArrayFile, options: FilesOptions, *, needs_solution: bool, is_strict: bool
    ) -> None:
        self.file, self.path, self._options = file, file.path, options
        self._needs_solution = needs_solution
        self.evolves = isinstance(options, TrajectoriesOptions)
        self.convention = conventions.of_trajectories(file) if self.evolves else conventions.Convention()
        self._chosen: dict[str, list[tuple[str, slice]]] = {}
        for key in ("position_key", "target_key", "input_key", "parameter_key", "time_key", "mask_key"):
            self._chosen[key] = self._choose(key)
        self._refuse_missing()
        self._arrays = {name: file.open(name) for chosen in self._chosen.values() for name, _ in chosen}
        self._given = self._given_axes(is_strict)
        self._settle_sizes()
        self.variables = {
            key: [self._variable(key, *each) for each in chosen] for key, chosen in self._chosen.items()
        }
        self._refuse_misuse()
        if options.refuse_ambiguous_xy:
            self._refuse_ambiguous_xy()

    @property
    def unread(self) -> list[str]:
        """The names of the file's arrays that have no role."""
        return [name for name in self.file.names if name not in self._arrays]

    def __str__(self) -> str:
        parts = [f"{ROLES[k]} {', '.join(map(str, self.variables[k]))}" for k in ROLES if self.variables[k]]
        if unread := self.unread:
            shown = unread if len(unread) <= 12 else [*unread[:12], "…"]
            parts.append(f"not read: {', '.join(shown)}")
        return "; ".join(parts)

    def _find(self, name: str) -> str | None:
        """Returns the file's spelling of an array's name, or None if no single array matches.

        VTK files write a space as %20, and a field of The Well may be named without its group.
        """
        spellings = (
            {name} & set(self.file.names),
            [n for n in self.file.names if name in (unquote(n), n.rpartition("/")[2])],
        )
        return next((min(found) for found in spellings if len(found) == 1), None)

    def _choose(self, key: str) -> list[tuple[str, slice]]:
        """Returns the arrays that the option `key` selects, each with the channels to take."""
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
            elif key != "target_key" or self._needs_solution or self.evolves:
                raise OptionError(
                    f"data.{key}", given, f"{self.path} has no '{entry}'. {suggest(entry, names)}"
                )
        return chosen

    def _usual(self, key: str) -> list[str]:
        """Returns the arrays to read if the option `key` is not given."""
        names, taken = self.file.names, [name for chosen in self._chosen.values() for name, _ in chosen]
        if self.evolves and key in ("input_key", "target_key", "parameter_key"):
            return [name for name in self.convention.keys.get(key, ()) if name not in taken]
        if key == "mask_key" and not self._chosen["position_key"]:
            return []
        usual = _USUAL_NAMES.get(key, ())
        if key == "position_key" and self.file.number is None:
            usual = ("pos",)  # In a file that stacks its samples, any other name may be that of a field.
        others = [name for name in names if name not in taken]
        is_mesh = self.path.suffix.lower() in MESH_SUFFIXES
        if key == "target_key" and self._needs_solution and is_mesh and len(others) == 1:
            return others
        return [name for each in usual for name in names if name.lower() == each][:1]

    def _refuse_missing(self) -> None:
        chosen = {key for key, names in self._chosen.items() if names}
        is_needed = {
            "input_key": not self.evolves and not chosen & {"position_key", "parameter_key"},
            "target_key": self._needs_solution or self.evolves,
        }
        for key in is_needed:
            if is_needed[key] and key not in chosen:
                problem = f"{self.path} has no such array. {suggest('', self.file.names)}"
                raise OptionError(f"data.{key}", getattr(self._options, key), problem)

    def _given_axes(self, is_strict: bool) -> dict[str, str]:
        """Returns the axes of each array for which `data.axes` or the file's convention names them."""
        given = self._options.axes
        named = {name: axes for name, axes in self.convention.axes.items() if name in self._arrays}
        if isinstance(given, str):
            inputs = [
                each for each in self._chosen["input_key"] if len(self._arrays[each[0]].shape) == len(given)
            ]
            named |= {name: given for name, _ in self._chosen["target_key"] or inputs}
        else:
            for name, axes in given.items():
                if (found := self._find(name)) in self._arrays:
                    named[found] = axes
                elif is_strict:
                    problem = f"no such array is read. {suggest(name, self._arrays)}"
                    raise OptionError(f"data.axes.{name}", axes, problem)
        for name, axes in named.items():
            if len(axes) != len(shape := self._arrays[name].shape):
                raise InputError(
                    f"{self.path}: '{name}' is {shape}, so its axes are not {axes}. Give data.axes."
                )
        return named

    def _settle_sizes(self) -> None:
        """Sets `sizes` and `points`: from the named axes, or else from the shapes of the arrays."""
        self.sizes, first_with = {}, dict[str, str]()
        for name, axes in self._given.items():
            for axis, size in zip(axes, self._arrays[name].shape, strict=True):
                if axis == "c":
                    continue
                known = self.sizes.get(axis, size)
                if size != known and (axis not in "xyz" or 1 not in (size, known)):
                    sizes = f"{size} in '{name}', but {known} in '{first_with[axis]}'"
                    raise InputError(f"{self.path}: the axis {axis} has {sizes}. Check data.axes.")
                self.sizes[axis], first_with[axis] = max(size, known), name
        if self.evolves and "t" not in self.sizes:
            name = self._chosen["target_key"][0][0]
            if self._needs_solution or name not in self._given:
                shape = self._arrays[name].shape
                problem = f"'{name}' is {shape}, and its time axis is not known"
                example = _NAME_THE_AXES.format(name, "ntxyzc"[: len(shape)])
                raise InputError(f"{self.path}: {problem}. {example}")
            self.sizes["t"] = 1  # The file holds only the first frame of a roll-out.
        if not self.sizes.keys() & set("xyzp"):
            self.sizes |= self._sizes_from_shapes()
        self.points = "".join(axis for axis in "xyzp" if axis in self.sizes)
        if self.points not in ("x", "xy", "xyz", "p"):
            raise OptionError("data.axes", self._options.axes, "the points lie along x, xy, xyz or p.")

    def _shapes(self, *keys: str) -> list[tuple[int, ...]]:
        return [self._arrays[name].shape for key in keys for name, _ in self._chosen[key]]

    def _sizes_from_shapes(self) -> dict[str, int]:
        """Infers the sizes of the axes where none is named: the samples come first, then the points."""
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
        """Returns the grid's shape, given the shape of one sample of the field with the fewest axes."""
        has_channels = channel_axis is not None and len(simplest) > 2
        axes = grid_axes or (len(simplest) - 1 if has_channels else len(simplest))
        if len(simplest) == axes and (grid_axes or (axes <= 2 and 1 not in simplest)):
            return simplest
        if len(simplest) == axes + 1 and channel_axis:
            return simplest[1:] if channel_axis == "first" else simplest[:-1]
        raise InputError(
            f"{self.path}: samples of shape {simplest} may or may not have channels. Say which: "
            "data.grid_axes=1, 2 or 3, and data.channel_axis=first or last if there are channels."
        )

    def _variable(self, key: str, name: str, channels: slice) -> Variable:
        axes = self._given[name] if name in self._given else self._infer_axes(key, name)
        variable = Variable(name, self._arrays[name], axes, channels)
        if channels != ALL and len(variable.channel_names) < max(channels.stop - channels.start, 1):
            raise OptionError(f"data.{key}", getattr(self._options, key), f"{variable} lacks those channels.")
        return variable

    def _candidate_axes(self, key: str, shape: tuple[int, ...]) -> list[list[str]]:
        """Returns the axes that an array with this role may have, in groups. Earlier groups are preferred."""
        lead, has_times = "n" if "n" in self.sizes else "", "t" in self.sizes
        if key in ("parameter_key", "time_key"):
            groups = [[lead, lead + "c"]]
            is_alone = key == "parameter_key" and len(shape) == 1 and self.sizes.get("n", 1) == 1
            if is_alone or all(size == 1 for size in shape):
                groups.append(["c" * len(shape)])
            return [["nt"], *groups, ["t", "ct"]] if key == "time_key" and has_times else groups
        choice = "last" if key == "position_key" else getattr(self._options, "channel_axis", None)
        points = "t" + self.points if key == "target_key" and has_times else self.points
        last = [] if choice == "first" else [points + "c"]
        first = [] if choice == "last" else ["c" + points]
        groups = [[lead + each for each in (points, *last, *first)]]
        if key != "target_key":
            groups.append([points, *last])
        if key == "position_key":
            groups.append([lead + "c" + points])
        return groups

    def _infer_axes(self, key: str, name: str) -> str:
        """Returns the only axes that fit the array's shape, in the first group of candidates that has any."""
        shape = self._arrays[name].shape
        for group in self._candidate_axes(key, shape):
            fitting = [axes for axes in group if self._fits(axes, shape)]
            if len(fitting) == 1:
                return fitting[0]
            if fitting:
                raise InputError(
                    f"{self.path}: the {ROLES[key]} is {shape}. Give data.channel_axis=first or last."
                )
        known = ", ".join(f"{axis}={size}" for axis, size in self.sizes.items())
        example = _NAME_THE_AXES.format(name, "n" + self.points if "n" in self.sizes else self.points)
        raise InputError(
            f"{self.path}: the {ROLES[key]} '{name}' is {shape}, which does not fit {known}. {example}"
        )

    def _fits(self, axes: str, shape: tuple[int, ...]) -> bool:
        return len(axes) == len(shape) and all(
            a == "c" or self.sizes.get(a) == n for a, n in zip(axes, shape, strict=True)
        )

    def _refuse_misuse(self) -> None:
        """Refuses roles that contradict each other, and options that would have no effect."""
        options, by_role = self._options, self.variables
        read = {
            key: {(v.name, c) for v in by_role[key] for c in v.channel_names}
            for key in ("input_key", "target_key")
        }
        if both := read["input_key"] & read["target_key"]:
            problem = f"'{min(both)[1]}' is the solution too. For a series in time, use data=trajectories."
            raise OptionError("data.input_key", options.input_key, problem)
        if by_role["mask_key"] and self.points != "p":
            raise OptionError(
                "data.mask_key", options.mask_key, "masks are for meshes: give data.position_key."
            )
        if self.points == "p" and not by_role["position_key"]:
            raise OptionError(
                "data.position_key", None, f"a mesh needs positions. {suggest('pos', self.file.names)}"
            )
        has_channels = any("c" in v.axes for key in ("input_key", "target_key") for v in by_role[key])
        if (choice := getattr(options, "channel_axis", None)) and not has_channels and by_role["target_key"]:
            problem = (
                f"the samples of {self.path} would be read as a grid without channels. Give data.grid_axes."
            )
            raise OptionError("data.channel_axis", choice, problem)
        if by_role["time_key"] and len(by_role["time_key"][0].channel_names) > 1:
            raise InputError(f"{self.path}: {by_role['time_key'][0]} is not one time for each sample.")
        for key in ("input_key", "parameter_key", "position_key"):
            for variable in by_role[key]:
                if self.evolves and "t" in variable.axes:
                    raise OptionError(
                        f"data.{key}", variable.name, "it changes in time. Add it to data.target_key."
                    )

    def _refuse_ambiguous_xy(self) -> None:
        """Refuses to take X and Y for input and solution by default, if another field would go unread."""
        names = [variable.name for key in ("input_key", "target_key") for variable in self.variables[key]]
        if self._options.input_key or self._options.target_key or names != ["X", "Y"]:
            return
        for name in self.unread:
            if self._is_a_field(name):
                raise InputError(
                    f"{self.path}: X and Y may be coordinates, as {name} would go unread. "
                    f"Give 'data.position_key=[X,Y]' data.target_key={name}, or data.input_key=X."
                )

    def _is_a_field(self, name: str) -> bool:
        """Tells whether the array has an axis of each of the known sizes."""
        try:
            return not Counter(self.sizes.values()) - Counter(self.file.open(name).shape)
        except InputError:
            return False

    def warn_of_missed_input(self) -> None:
        """Warns if no input field was found, although some arrays are unread.

        A mesh needs no input but its coordinates, so an input under an unusual name cannot be an error.
        """
        inputs, positions = ([v.name for v in self.variables[key]] for key in ("input_key", "position_key"))
        if self.unread and self._options.input_key is None and inputs in ([], positions) and not self.evolves:
            log.warning(
                "%s: no input field was found, so the model sees none. The file holds %s. If one of them is "
                "the input, select it, as in data.input_key=%s. Otherwise give 'data.input_key=[]'.",
                *(self.path, ", ".join(self.file.names), self.unread[0]),
            )
