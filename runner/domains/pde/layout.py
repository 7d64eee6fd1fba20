"""Joins the roles and the axes of a file's arrays, and refuses a reading that is likely to be a mistake."""

from collections import Counter

from runner.base.errors import suggest
from runner.contracts import InputError, OptionError
from runner.domains.pde import conventions
from runner.domains.pde.arrays import ArrayFile
from runner.domains.pde.axes import Axes
from runner.domains.pde.options import FilesOptions, TrajectoriesOptions
from runner.domains.pde.roles import ROLES, Roles
from runner.domains.pde.variables import ALL, Variable

_OWN_POSITIONS = ("positions", "points")
"""The role and the name of a mesh's own positions, which go without saying."""


class ArrayLayout:
    """The roles of the arrays in one file, and the names of their axes.

    With `needs_solution`, the file must hold a solution, or a time axis if it holds trajectories.
    With `is_strict`, `data.axes` may name only arrays that are read. That is not asked without the training
    files, since the keys were written for those.
    """

    def __init__(
        self, file: ArrayFile, options: FilesOptions, *, needs_solution: bool, is_strict: bool
    ) -> None:
        self.file, self.path, self.options = file, file.path, options
        self.needs_solution = needs_solution
        self.evolves = isinstance(options, TrajectoriesOptions)
        self.convention = conventions.Convention()
        if isinstance(options, TrajectoriesOptions):
            self.convention = conventions.of_trajectories(file, options.varying_scalars)
        roles = Roles(file, options, self.convention, needs_solution)
        self._axes = Axes(
            file, options, self.convention, roles, needs_solution=needs_solution, is_strict=is_strict
        )
        self.sizes = self._axes.sizes
        """The length of each axis, except the channels."""
        self.points = self._axes.points
        """The axes along which the points lie: x, xy, xyz or p."""
        if self.points != "p" and options.mask_key is None:
            roles.chosen["mask_key"] = []  # On a grid, an array of that name may as well mark the obstacle.
        self.variables = {
            key: [self._variable(key, *each) for each in chosen] for key, chosen in roles.chosen.items()
        }
        self._refuse_misuse()
        self._refuse_idle_options(is_strict)
        if options.refuse_ambiguous:
            self._refuse_ambiguous_xy()

    @property
    def unread(self) -> list[str]:
        """The names of the file's fields that have no role."""
        read = {variable.name for variables in self.variables.values() for variable in variables}
        return [name for name in self.file.fields if name not in read]

    def dimensions(self) -> dict[str, str]:
        """Returns the file's own name for each axis, in a format that has such names."""
        variables = [*self.variables["input_key"], *self.variables["target_key"]]
        return {
            axis: dimension
            for each in variables
            for axis, dimension in zip(each.axes, self.file.dimensions.get(each.name, ()), strict=False)
        }

    def __str__(self) -> str:
        mesh = self.file.mesh
        parts, point = [f"at the {mesh.location}"] if mesh else [], mesh.location[:-1] if mesh else "point"
        for key, role in ROLES.items():
            if read := [
                each for each in self.variables[key] if not mesh or (role, each.name) != _OWN_POSITIONS
            ]:
                parts.append(f"{role}: {', '.join(each.describe(point) for each in read)}")
        if not self.variables["target_key"]:
            parts.append("no solution")
        if unread := self.unread:
            shown = unread if len(unread) <= 12 else [*unread[:12], "…"]
            parts.append(f"not read: {', '.join(shown)}")
        return "; ".join(parts)

    def _variable(self, key: str, name: str, channels: slice) -> Variable:
        array, axes = self._axes.arrays[name], self._axes.of(key, name)
        variable = Variable(name, array, axes, channels, self.options.rename)
        if channels != ALL and variable.width < max(channels.stop - channels.start, 1):
            raise OptionError(f"data.{key}", getattr(self.options, key), f"{variable} lacks those channels.")
        return variable

    def _refuse_misuse(self) -> None:
        """Refuses roles that contradict each other."""
        options, by_role = self.options, self.variables
        read = {
            key: {(v.name, c) for v in by_role[key] for c in v.channel_names}
            for key in ("input_key", "target_key")
        }
        if both := read["input_key"] & read["target_key"]:
            problem = f"'{min(both)[1]}' is the solution too. For a series in time, use data=trajectories."
            raise OptionError("data.input_key", options.input_key, problem)
        if self.points == "p" and not by_role["position_key"]:
            raise OptionError(
                "data.position_key", None, f"a mesh needs positions. {suggest('pos', self.file.names)}"
            )
        for key in ("time_key", "mask_key"):
            if any(len(variable.channel_names) > 1 for variable in by_role[key]):
                raise InputError(
                    f"{self.path}: {by_role[key][0]} has several channels, but the {ROLES[key]} must have "
                    f"one. Check data.{key}."
                )

    def _refuse_idle_options(self, is_strict: bool) -> None:
        options, fields = self.options, [*self.variables["input_key"], *self.variables["target_key"]]
        choice = getattr(options, "channel_axis", None)
        if choice and not any("c" in each.axes for each in fields) and self.variables["target_key"]:
            problem = f"the samples of {self.path} would be read as a grid without channels. Give data.axes."
            raise OptionError("data.channel_axis", choice, problem)
        # A stored run may have values for these, whatever its files are.
        for key in ("location", "blocks", "as_mesh") if is_strict and options.refuse_ambiguous else ():
            if getattr(options, key) and not self.file.mesh:
                problem = (
                    f"this key applies only to mesh formats such as VTK, and {self.path} has another "
                    "format. Leave it out."
                )
                raise OptionError(f"data.{key}", getattr(options, key), problem)
        if options.area_weights and not (self.file.mesh and "areas" in self.file.names):
            problem = f"{self.path} is not a mesh of 2-D cells, so it has no areas. Leave this out."
            raise OptionError("data.area_weights", "true", problem)

    def _refuse_ambiguous_xy(self) -> None:
        """Refuses to take X and Y for input and solution by default, if another field would go unread."""
        names = [variable.name for key in ("input_key", "target_key") for variable in self.variables[key]]
        are_coordinates = names == ["X", "Y"] or (self.file.mesh and names == ["x", "y"])
        if self.options.input_key or self.options.target_key or not are_coordinates:
            return
        for name in filter(self._is_a_field, self.unread):
            x, y = names
            raise InputError(
                f"{self.path}: {x} and {y} would be the input and the solution, but they may be "
                f"coordinates, as {name} would go unread. If they are, give 'data.position_key=[{x},{y}]' "
                f"data.target_key={name}. If not, give data.input_key={x}."
            )

    def _is_a_field(self, name: str) -> bool:
        """Tells whether the array has an axis of each of the known sizes."""
        try:
            return not Counter(self.sizes.values()) - Counter(self.file.open(name).shape)
        except InputError:
            return False

    def refuse_missed_input(self) -> None:
        """Refuses to train on positions alone, if the user has not said so and some fields are unread."""
        names = {key: [variable.name for variable in self.variables[key]] for key in ROLES}
        has_input = names["parameter_key"] or names["input_key"] not in ([], names["position_key"])
        if has_input or self.evolves or self.options.input_key is not None:
            return
        # A mesh may hold the solution at its points and in its cells.
        if unread := [name for name in self.unread if name.rpartition("/")[2] not in names["target_key"]]:
            problem = (
                f"{self.path} has no input of a usual name, and {', '.join(unread)} would go unread. Name "
                f"the input, as in data.input_key={unread[0]}, or give 'data.input_key=[]' to learn from the "
                "positions alone."
            )
            raise OptionError("data.input_key", None, problem)
