"""Decides what each axis of a file's arrays means. A file that could be read in two ways is refused."""

from collections.abc import Mapping
from typing import Any

from runner.base.errors import suggest
from runner.contracts import InputError, OptionError
from runner.domains.pde.arrays import ArrayFile
from runner.domains.pde.conventions import Convention, may_have_channels
from runner.domains.pde.dimensions import axes_by_name, axes_by_neighbours, contradiction
from runner.domains.pde.options import FilesOptions, TrajectoriesOptions
from runner.domains.pde.roles import ROLES, Roles
from runner.domains.pde.variables import MOST_CHANNELS

_LETTERS = "n for samples, t for time, x, y and z for a grid, p for points, and c for channels"


class Axes:
    """The letters of the axes of the arrays that `roles` selects.

    They come from `data.axes`, the file's format, its collection, or else the shapes. With `needs_solution`,
    trajectories must have a time axis. With `is_strict`, `data.axes` may name only arrays that are read.
    """

    sizes: dict[str, int]
    """The length of each axis, except the channels."""
    points: str
    """The axes along which the points lie: x, xy, xyz or p."""

    def __init__(
        self,
        file: ArrayFile,
        options: FilesOptions,
        convention: Convention,
        roles: Roles,
        *,
        needs_solution: bool,
        is_strict: bool,
    ) -> None:
        self._file, self._path, self._options, self._roles = file, file.path, options, roles
        self._evolves, self._needs_solution = isinstance(options, TrajectoriesOptions), needs_solution
        self._grid_axes = getattr(options, "grid_axes", None)
        self._channel_axis = getattr(options, "channel_axis", None)
        self.arrays = {name: file.open(name) for name in roles.names(*ROLES)}
        self._given = self._users_axes(is_strict)
        self._named = self._named_axes(self._given, convention)
        self._settle_sizes()

    def of(self, key: str, name: str) -> str:
        """Returns the axes of the array `name`, which the option `key` selects."""
        axes = self._named[name] if name in self._named else self._infer(key, name)
        dimensions = self._file.dimensions
        described = {each for given in self._given for each in dimensions.get(given, ())}
        is_chosen = described.issuperset(dimensions.get(name, ())) or self._grid_axes or self._channel_axis
        problem = contradiction(self._file, name, axes, evolves=self._evolves)
        if problem and self._options.refuse_ambiguous and not is_chosen:
            raise self._error(problem, name, axes)
        return axes

    def _error(self, problem: str, name: str, *examples: str) -> InputError:
        keys = " or ".join(f"'data.axes={{{name}:{axes}}}'" for axes in examples)
        return InputError(
            f"{self._path}: {problem}. Name its axes, as in {keys}. The letters are {_LETTERS}."
        )

    def _refuse_two_readings(self, name: str, *readings: str) -> None:
        if self._options.refuse_ambiguous:
            problem = f"'{name}' has the shape {self.arrays[name].shape}, which could be read in two ways"
            raise self._error(problem, name, *readings)

    def _users_axes(self, is_strict: bool) -> dict[str, str]:
        given, roles, named = self._options.axes, self._roles, {}
        if isinstance(given, str):
            inputs = [name for name in roles.names("input_key") if len(self.arrays[name].shape) == len(given)]
            return dict.fromkeys(roles.names("target_key") or inputs, given)
        for name, axes in given.items():
            if (found := roles.find(name)) in self.arrays:
                named[found] = axes
            elif is_strict:
                problem = f"no such array is read. {suggest(name, self.arrays)}"
                raise OptionError(f"data.axes.{name}", axes, problem)
        return named

    def _named_axes(self, given: dict[str, str], convention: Convention) -> dict[str, str]:
        """Returns the axes of each array for which they need not be inferred from the shapes."""
        stated = {name: self._file.axes[name] for name in self.arrays if name in self._file.axes}
        for name in given.keys() & stated.keys():
            if given[name].rstrip("c") != stated[name].rstrip("c"):
                problem = f"{self._path} states the axes {stated[name]} for '{name}'. Leave it out."
                raise OptionError("data.axes", self._options.axes, problem)
        named = given | stated
        named |= self._from_dimensions(named)
        for name in convention.axes.keys() & self.arrays.keys() - named.keys():
            named[name] = convention.axes[name]
            if convention.is_doubtful:
                self._refuse_two_readings(name, named[name])
        for name, axes in named.items():
            if len(axes) != len(shape := self.arrays[name].shape):
                raise InputError(
                    f"{self._path}: '{name}' has the shape {shape}, which does not fit the axes {axes}. "
                    "Give data.axes, with one letter for each axis."
                )
        return named

    def _from_dimensions(self, named: Mapping[str, str]) -> dict[str, str]:
        """Returns the axes of the arrays that are not `named`, as far as their dimensions show them."""
        file, roles, found = self._file, self._roles, {}
        fields = roles.names("target_key", "input_key")
        if fields and not (named.keys() & fields or self._grid_axes or self._channel_axis):
            has_positions = bool(roles.names("position_key"))
            if axes := axes_by_name(file, fields[0], evolves=self._evolves, has_positions=has_positions):
                found[fields[0]] = axes
        letters: dict[str, str] = {}
        for name, axes in (*named.items(), *found.items()):
            letters |= dict(zip(file.dimensions.get(name, ()), axes, strict=False))
        for name in self.arrays.keys() - named.keys() - found.keys():
            if (dimensions := file.dimensions.get(name)) and set(letters.values()) & set("xyzp"):
                is_field = name not in roles.names("parameter_key", "time_key")
                if axes := axes_by_neighbours(dimensions, letters, is_field=is_field):
                    found[name] = axes
        return found

    def _settle_sizes(self) -> None:
        """Sets `sizes` and `points`: from the named axes, or else from the shapes of the arrays."""
        self.sizes, first_with, targets = {}, dict[str, str](), self._roles.names("target_key")
        for name in sorted(self._named, key=lambda name: (name in targets, name)):
            for axis, size in zip(self._named[name], self.arrays[name].shape, strict=True):
                if axis == "c":
                    continue
                known = self.sizes.get(axis, size)
                # For a prediction, the inputs may go on in time after the given frames.
                ends_early = axis == "t" and name in targets and size < known and not self._needs_solution
                if size != known and not ends_early and (axis not in "xyz" or 1 not in (size, known)):
                    sizes = f"{size} in '{name}', but {known} in '{first_with[axis]}'"
                    raise InputError(f"{self._path}: the axis {axis} has {sizes}. Check data.axes.")
                self.sizes[axis], first_with[axis] = max(size, known), name
        if self._evolves and not any("t" in self._named.get(name, "") for name in targets):
            self._refuse_unknown_time(targets[0])
            self.sizes.setdefault("t", 1)  # The file holds only the first frame of a roll-out.
        if not self.sizes.keys() & set("xyzp"):
            self.sizes |= self._sizes_from_shapes()
        self.points = "".join(axis for axis in "xyzp" if axis in self.sizes)
        if self.points not in ("x", "xy", "xyz", "p"):
            raise OptionError(
                "data.axes",
                self._options.axes,
                "the spatial axes must be x, xy or xyz for a grid, or p for a mesh.",
            )

    def _refuse_unknown_time(self, name: str) -> None:
        if self._needs_solution and self._file.mesh:
            raise InputError(
                f"{self._path} holds one time only. Name a series, such as a .pvd file or a folder of "
                "numbered files, or use data=fields."
            )
        if self._needs_solution or name not in self._named:
            rank = len(shape := self.arrays[name].shape)
            problem = f"'{name}' has the shape {shape}, and its time axis is not known"
            raise self._error(problem, name, "ntxyzc"[:rank], "txyzcc"[:rank])

    def _shapes(self, *keys: str) -> list[tuple[int, ...]]:
        return [self.arrays[name].shape for name in self._roles.names(*keys)]

    def _sizes_from_shapes(self) -> dict[str, int]:
        """Infers the sizes of the axes where none is named: the samples come first, then the points."""
        positions, fields = self._shapes("position_key"), self._shapes("target_key", "input_key")
        if self._file.number is not None and len(positions) == 1 and len(positions[0]) == 2:
            return {"p": max(positions[0])}
        if self._file.number is not None or not (fields or positions) or len((fields or positions)[0]) < 2:
            name = next(iter(self.arrays))
            raise self._error(
                f"'{name}' has the shape {self.arrays[name].shape}, which is not (samples, points...)",
                name,
                "pc",
            )
        count = (fields or positions)[0][0] if fields or len(positions[0]) > 2 else 1
        if positions:
            shape = positions[0] if len(positions) > 1 else positions[0][:-1]
            is_shared = len(shape) == 1 or shape[0] != count
            points = shape if is_shared else shape[1:]
            if len(points) == 1 and not self._grid_axes:
                return {"n": count, "p": points[0]}
            if not 0 < len(points) == (self._grid_axes or len(points)) <= 3:
                raise self._error(
                    f"the positions have the shape {positions[0]}, which fits no grid or mesh", "pos", "npc"
                )
        else:
            names = self._roles.names("target_key", "input_key")[::-1]
            points = self._grid(min(names, key=lambda name: len(self.arrays[name].shape)))
        return {"n": count} | dict(zip("xyz", points, strict=False))

    def _grid(self, name: str) -> tuple[int, ...]:
        """Returns the grid's shape, given the field with the fewest axes."""
        shape, channel_axis = self.arrays[name].shape[1:], self._channel_axis
        if not shape:
            raise InputError(
                f"{self._path}: '{name}' has only one value for each sample, so it is not a field. Name the "
                "input in data.input_key."
            )
        axes = self._grid_axes or len(shape) - (channel_axis is not None and len(shape) > 2)
        if len(shape) == axes + 1 <= 4 and channel_axis:
            return shape[1:] if channel_axis == "first" else shape[:-1]
        fewer = "xyz"[: len(shape) - 1]
        readings = [each for each in (f"n{fewer}c", f"nc{fewer}", "nxyz"[: len(shape) + 1]) if each != "nc"]
        if len(shape) != axes or not (self._grid_axes or (axes <= 2 and 1 not in shape)):
            raise self._error(
                f"'{name}' has the shape {self.arrays[name].shape}, and may have channels", name, *readings
            )
        # Another field with one more axis, for its channels, shows that these axes are the grid.
        is_settled = self._grid_axes or any(
            len(each) > axes + 1 for each in self._shapes("target_key", "input_key")
        )
        if not is_settled and may_have_channels(shape):
            self._refuse_two_readings(name, *readings)
        return shape

    def _candidates(self, key: str, shape: tuple[int, ...]) -> list[list[str]]:
        """Returns the axes that an array with this role may have, in groups. Earlier groups are preferred."""
        lead, has_times = "n" if "n" in self.sizes else "", "t" in self.sizes
        if key in ("parameter_key", "time_key"):
            groups = self._with_time([[lead, lead + "c"]], [lead + "t", lead + "tc"])
            is_alone = key == "parameter_key" and len(shape) == 1 and self.sizes.get("n", 1) == 1
            if is_alone or all(size == 1 for size in shape):
                groups.append(["c" * len(shape)])
            return [["nt"], *groups, ["t", "ct"]] if key == "time_key" and has_times else groups
        choice = "last" if key == "position_key" else self._channel_axis

        def with_channels(points: str, lead: str) -> list[str]:
            sides = {"last": points + "c", "first": "c" + points}
            return [lead + points, *(lead + axes for side, axes in sides.items() if choice in (None, side))]

        if key == "target_key":
            return [with_channels("t" * has_times + self.points, lead)]
        groups = [with_channels(self.points, lead), [self.points, *[self.points + "c"] * (choice != "first")]]
        groups = self._with_time(groups, with_channels("t" + self.points, lead))
        return [*groups, [lead + "c" + self.points]] if key == "position_key" else groups

    def _with_time(self, groups: list[list[str]], varying: list[str]) -> list[list[str]]:
        """Adds the candidates for an input that varies in time. A few frames may also be channels."""
        if not self._evolves or self.sizes["t"] == 1:
            return groups
        if not self._options.refuse_ambiguous:
            return [*groups, varying]
        return [varying, *groups] if self.sizes["t"] > MOST_CHANNELS else [varying + groups[0], *groups[1:]]

    def _infer(self, key: str, name: str) -> str:
        """Returns the only axes that fit the array's shape, in the first group of candidates that has any."""
        shape = self.arrays[name].shape
        for group in self._candidates(key, shape):
            fitting = [axes for axes in group if self._fits(axes, shape)]
            if len(fitting) == 1:
                return fitting[0]
            if fitting:
                raise self._error(
                    f"'{name}' has the shape {shape}, which could be read in two ways", name, *fitting
                )
        known = ", ".join(f"{axis}={size}" for axis, size in self.sizes.items())
        example = "n" + self.points if "n" in self.sizes else self.points
        raise self._error(
            f"the {ROLES[key]} '{name}' has the shape {shape}, which does not fit {known}", name, example
        )

    def _fits(self, axes: str, shape: tuple[Any, ...]) -> bool:
        return len(axes) == len(shape) and all(
            a == "c" or self.sizes.get(a) == n for a, n in zip(axes, shape, strict=True)
        )
