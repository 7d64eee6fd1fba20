"""Declares each option once, with its type, default, range and meaning, and checks values against it.

A custom `_target_` names its `Options` class in the attribute `options_class`. The options of a built-in
`runner.x.Name` are `runner.x.options.NameOptions`. That module imports neither torch nor NumPy, so that a
mistake in a config is reported at once.
"""

import copy
import dataclasses
import functools
import math
import re
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, Self

from runner.base.errors import InputError, suggest
from runner.base.secrets import MissingSecret, masked, masked_values, revealed

REQUIRED: Any = dataclasses.MISSING
"""The default of an option that the user must set."""
WHOLE_MODEL = ("*",)


class OptionError(InputError):
    """Raised for a value that an option does not allow. It is shown as `key=value: problem`.

    In `Options.check`, give the option's own name as `key`, since each enclosing section adds its name in
    front. Elsewhere, give the whole dotted key, such as `data.path`. `problem` should say how to fix it.
    """

    def __init__(self, key: str, value: object, problem: str) -> None:
        super().__init__(key, value, problem)
        self.key, self.value, self.problem = key, value, problem

    def within(self, section: str) -> "OptionError":
        """Returns the same error with the name of an enclosing `section` in front of its key."""
        return OptionError(f"{section}.{self.key}" if section else self.key, self.value, self.problem)

    def __str__(self) -> str:
        value = "null" if self.value is None else masked_values(self.value, self.key)
        return f"{self.key}={masked(str(value))}: {masked(self.problem)}"


@dataclasses.dataclass(frozen=True)
class Declaration:
    """Holds the description and the rules of one option. `option` explains the fields."""

    doc: str
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None
    below: float | None = None
    path: bool = False
    machine: bool = False
    part: bool = False
    binds: tuple[str, ...] = WHOLE_MODEL
    adapted: bool = False


def option(default: Any, doc: str, **rules: Any) -> Any:
    """Declares a field of an `Options` class. The field's annotation gives its type.

    Args:
        default: The default value, or "???" if the user must give one. For a nested `Options` class, use {}.
        doc: A sentence that describes the option, with its unit.
        **rules: Any of the keywords below.

    Keyword Args:
        minimum (float): The smallest valid number. In a list or mapping, it applies to each number.
        maximum (float): The largest valid number.
        above (float): An exclusive lower bound.
        below (float): An exclusive upper bound.
        path (bool): Whether the value is a path or a list of paths. The saved config has them absolute.
        machine (bool): Whether the option has no effect on the result, so that it may change on resume.
        part (bool): Whether the value is a mapping with a `_target_`, or a list or mapping of those. Each is
            then checked like a top-level part, such as `model`.
        binds (str | tuple): For a model's option, the paths of the modules whose weights depend on it. The
            default is the whole model, or nothing for a machine key. Use `()` for none, as for dropout, and
            `""` for the model's own `forward`. `*` matches one part of a path, and at the end, all inside it.
        adapted (bool): Whether the task can convert saved weights to another value, so that the model in
            `init_from` need not have the same value.
    """
    binds = rules.pop("binds", () if rules.get("machine") else WHOLE_MODEL)
    if isinstance(binds, str):
        binds = (binds,)
    metadata = {"declaration": Declaration(doc, binds=binds, **rules)}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@typing.dataclass_transform(kw_only_default=True, frozen_default=True)
class Options:
    """Base class for declaring the config keys of a model, loss, optimizer or data set.

    Every subclass is a frozen, keyword-only dataclass, whose values are checked on construction. A class
    that a config names by `_target_` points to its options with the attribute `options_class`, and gets
    them as keyword arguments, defaults included:

    ```python
    from runner.contracts import Data, Options, option


    class WavesOptions(Options):
        num_val: int = option(16, "Holds out this many trajectories.", minimum=1)


    class Waves(Data):
        options_class = WavesOptions

        def __init__(self, num_val): ...
    ```

    A field's type may be a number, `str`, `bool`, `Literal`, list, dict, union or another `Options` class.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    kinds: ClassVar[tuple[str, ...]] = ()
    """The kind of data that a data set gives, or the kinds that a model or loss accepts. Empty means any."""
    without_training: ClassVar[Mapping[str, Any] | None] = None
    """The option values that open a data set without its training split, or None if that is not possible.

    `evaluate` and `predict` use them to work without the training data. The task must implement `adopt`.
    """
    adjustable: ClassVar[tuple[str, ...]] = ()
    """The options of a model that `evaluate` and `predict` may change. See `check_adjusted`."""
    needs_loss: ClassVar[bool] = True
    """Whether a built-in data set refuses `loss=null`."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for name, (annotation, declaration) in self.declared().items():
            value = convert(name, getattr(self, name), annotation)
            _check_range(name, value, declaration)
            object.__setattr__(self, name, value)
        self.check()

    def check(self) -> None:
        """Raises an `OptionError` for an invalid combination of values. Override it to add such rules."""

    def check_adjusted(self, trained: Self) -> None:
        """Raises an `OptionError` if the `adjustable` options do not fit a model that was `trained` so."""

    def idle(self) -> dict[str, str]:
        """Returns the options that have no effect, given the other values, each with what it would need.

        Override it to have a run warn about them. For example, `{"norm_depth": "norms=true"}` gives
        "norm_depth=2 has no effect: it needs norms=true." An option at its default gives no warning.
        """
        return {}

    def idle_with_sections(self) -> dict[str, str]:
        """Returns `idle()` together with that of every nested `Options` object, by dotted key."""
        idle = dict(self.idle())
        for name, value in vars(self).items():
            if isinstance(value, Options):
                idle |= {f"{name}.{key}": need for key, need in value.idle_with_sections().items()}
        return idle

    def check_with(self, settings: Any) -> None:
        """Raises an `OptionError` if an optimizer's options conflict with the run's other `settings`."""

    @classmethod
    @functools.cache
    def declared(cls) -> dict[str, tuple[Any, Declaration]]:
        """Returns the type and the declaration of each option, by name."""
        hints = typing.get_type_hints(cls)
        return {
            field.name: (hints[field.name], field.metadata.get("declaration", Declaration("")))
            for field in dataclasses.fields(cls)
        }

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Returns the defaults as plain data, with Hydra's `???` where a value is required."""
        values = {}
        for field in dataclasses.fields(cls):
            if field.default_factory is not dataclasses.MISSING:
                values[field.name] = field.default_factory()
            else:
                values[field.name] = "???" if field.default is REQUIRED else field.default
            if section := section_class(cls.declared()[field.name][0]):
                values[field.name] = section.defaults() | values[field.name]
        return values

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Works like `cls(**values)`, but also raises an `OptionError` for an unknown or missing key."""
        for key, value in values.items():
            if key not in cls.declared():
                raise OptionError(key, value, f"unknown key. {suggest(key, cls.declared())}")
        for key, value in (cls.defaults() | dict(values)).items():
            if isinstance(value, str) and value == "???":
                raise OptionError(key, value, f"a value is required. {cls.declared()[key][1].doc}")
        return cls(**values)

    def as_dict(self) -> dict[str, Any]:
        """Returns a copy of the values as plain data."""
        return dataclasses.asdict(self)


def with_secrets(recipe: Mapping[str, Any], built_in: type[Options] | None) -> dict[str, Any]:
    """Returns a recipe with the secrets that it refers to, for building its object.

    A built-in part, whose options class is `built_in`, gets them only in its paths. The recipe in a model
    file from elsewhere can therefore send no secret to another host.
    """
    target, result = str(recipe["_target_"]), dict(recipe)
    paths = [key for key, (_, rules) in built_in.declared().items() if rules.path] if built_in else []
    for key in recipe.keys() & paths if target.startswith("runner.") else recipe:
        try:
            result[key] = revealed(recipe[key], key)
        except MissingSecret as error:
            raise InputError(f"{key}={recipe[key]}, for {target}: {error}") from None
    return result


def children(value: Any) -> Iterable[tuple[Any, Any]]:
    """Returns the (key, item) pairs of a mapping or the (index, item) pairs of a list, or else nothing."""
    if isinstance(value, Mapping):
        return value.items()
    return enumerate(value) if isinstance(value, list) else ()


def section_class(annotation: Any) -> type[Options] | None:
    """Returns `annotation` if it is an `Options` class, which makes its option a section, or else None."""
    is_class = isinstance(annotation, type) and not isinstance(annotation, types.GenericAlias)
    return annotation if is_class and issubclass(annotation, Options) else None


def describe(annotation: Any) -> str:
    """Describes a type for users who write config files, such as "an integer or null"."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(map(describe, arguments))
    if origin is Literal:
        return " or ".join(f"'{choice}'" if isinstance(choice, str) else str(choice) for choice in arguments)
    if origin is list:
        return f"[{describe(arguments[0])}, ...]"
    names = {int: "an integer", float: "a number", bool: "true or false", str: "text", type(None): "null"}
    return "anything" if annotation is Any else names.get(annotation, "a mapping")


def convert(key: str, value: Any, annotation: Any) -> Any:
    """Converts `value` to the annotated type. If that would lose anything, raises an `OptionError`."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is Any:
        return value
    if origin in (types.UnionType, typing.Union):
        return _convert_union(key, value, annotation)
    if origin is Literal:
        if any(type(value) is type(choice) and value == choice for choice in arguments):
            return value
        raise OptionError(key, value, f"not a valid choice. {suggest(value, arguments)}")
    if origin is list and isinstance(value, list | tuple):
        return [convert(f"{key}.{index}", item, arguments[0]) for index, item in enumerate(value)]
    if origin is dict and isinstance(value, Mapping):
        return {
            convert(key, name, arguments[0]): convert(f"{key}.{name}", item, arguments[1])
            for name, item in value.items()
        }
    section = section_class(annotation)
    if section and isinstance(value, Mapping | section):
        try:
            return section.parse(value) if isinstance(value, Mapping) else value
        except OptionError as error:
            raise error.within(key) from None
    return _convert_scalar(key, value, annotation)


def _convert_scalar(key: str, value: Any, annotation: Any) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if is_number and not math.isfinite(value):
        raise OptionError(key, value, "must be finite.")
    if is_number and (annotation is float or (annotation is int and value == int(value))):
        return annotation(value)
    # YAML reads an unquoted name made of digits as an integer. As a float, it may have lost its spelling.
    if is_number and annotation is str and isinstance(value, int):
        return str(value)
    if type(value) is annotation:
        return value
    raise _wrong_type(key, value, annotation)


def _wrong_type(key: str, value: Any, annotation: Any) -> OptionError:
    """Returns the error for a value of the wrong type, with a hint if quotes are the likely cause."""
    is_quoted = isinstance(value, str) and re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?|true|false", value)
    hint = " This is text: remove its quotes." if is_quoted else ""
    if annotation is str and isinstance(value, bool | float):  # YAML reads the element No as false.
        hint = " Put it in quotes."
    return OptionError(key, value, f"expected {describe(annotation)}.{hint}")


def _convert_union(key: str, value: Any, annotation: Any) -> Any:
    """Converts `value` to its own type if the union has it, or else to the first member that accepts it."""
    members = typing.get_args(annotation)
    if type(value) in members:
        return convert(key, value, type(value))
    errors = []
    for member in members:
        try:
            return convert(key, value, member)
        except OptionError as error:
            errors.append(error)
    # An error about an entry inside the value is more precise than one about its type.
    for failure in errors:
        if failure.key != key:
            raise failure
    raise _wrong_type(key, value, annotation)


def _check_range(key: str, value: Any, rules: Declaration) -> None:
    """Checks a number, or each number in a list or mapping, against the declared bounds."""
    for name, item in children(value):
        _check_range(f"{key}.{name}", item, rules)
    if isinstance(value, int | float):
        if rules.minimum is not None and value < rules.minimum:
            raise OptionError(key, value, f"out of range. The smallest valid value is {rules.minimum}.")
        if rules.maximum is not None and value > rules.maximum:
            raise OptionError(key, value, f"out of range. The largest valid value is {rules.maximum}.")
        if rules.above is not None and value <= rules.above:
            raise OptionError(key, value, f"out of range. It must be above {rules.above}.")
        if rules.below is not None and value >= rules.below:
            raise OptionError(key, value, f"out of range. It must be below {rules.below}.")
