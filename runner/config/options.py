"""Declares each option once, with its type, default, range and meaning, and checks values against it.

A `_target_` names its options in the attribute `options_class`. Those of a built-in `runner.x.Name` are
`runner.x.options.NameOptions`, which imports neither torch nor NumPy, so that a mistake is reported at once.
"""

import copy
import dataclasses
import functools
import math
import re
import types
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from runner.base.errors import InputError, suggest

REQUIRED: Any = dataclasses.MISSING
WHOLE_MODEL = ("*",)


class OptionError(InputError):
    """A value that its option does not allow. Each enclosing section adds its name to the key."""

    def __init__(self, key: str, value: object, problem: str) -> None:
        super().__init__(key, value, problem)
        self.key, self.value, self.problem = key, value, problem

    def within(self, section: str) -> "OptionError":
        return OptionError(f"{section}.{self.key}" if section else self.key, self.value, self.problem)

    def __str__(self) -> str:
        return f"{self.key}={'null' if self.value is None else self.value}: {self.problem}"


@dataclasses.dataclass(frozen=True)
class Declaration:
    """What `option` records. The bounds apply to a number, or to each number of a list or mapping."""

    doc: str
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None
    below: float | None = None
    path: bool = False
    """A path or a list of paths, made absolute before the config is saved."""
    machine: bool = False
    """Cannot change the result, so it may differ on resume."""
    part: bool = False
    """A mapping with a `_target_`, or a mapping of such; checked and built like a top-level part."""
    binds: tuple[str, ...] = WHOLE_MODEL
    """Paths of the modules whose weights depend on a model's option; `()` for none, as with dropout.

    `*` stands for one part of a path, and at its end for all that lies inside. "" is the model's own pass.
    """
    adapted: bool = False
    """The task carries saved weights over to another value, so `init_from` need not have the same."""


def option(default: Any, doc: str, **rules: Any) -> Any:
    """A field of an `Options` class. `doc` is one sentence, with the unit; `rules` are `Declaration`'s."""
    binds = rules.pop("binds", () if rules.get("machine") else WHOLE_MODEL)
    metadata = {"declaration": Declaration(doc, binds=(binds,) if isinstance(binds, str) else binds, **rules)}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@typing.dataclass_transform(kw_only_default=True, frozen_default=True)
class Options:
    """Base of frozen, keyword-only dataclasses whose values are checked on construction."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    kinds: ClassVar[tuple[str, ...]] = ()
    """The kind of data that a data part gives, or the kinds that a model or loss fits. Empty fits all."""
    without_training: ClassVar[Mapping[str, Any] | None] = None
    """The values with which a data part has no training split. Its task must then `adopt` a trained model."""
    needs_loss: ClassVar[bool] = True
    """Whether a built-in data part is refused with `loss=null`."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for name, (annotation, declaration) in self.declared().items():
            value = convert(name, getattr(self, name), annotation)
            _check_range(name, value, declaration)
            object.__setattr__(self, name, value)
        self.check()

    def check(self) -> None:
        """Override to refuse combinations of values, with an `OptionError`."""

    def idle(self) -> dict[str, str]:
        """Override to name the options that the others leave without effect, each with what it needs."""
        return {}

    def idle_within(self) -> dict[str, str]:
        """Those of its sections too, by dotted key."""
        sections = {key: value for key, value in vars(self).items() if isinstance(value, Options)}
        inner = {f"{key}.{k}": need for key, s in sections.items() for k, need in s.idle_within().items()}
        return self.idle() | inner

    def check_with(self, settings: Any) -> None:
        """Override, in an optimizer's options, to refuse what does not go with the run's other settings."""

    @classmethod
    @functools.cache
    def declared(cls) -> dict[str, tuple[Any, Declaration]]:
        """Each option's type and declaration."""
        hints, plain = typing.get_type_hints(cls), Declaration("")
        return {
            f.name: (hints[f.name], f.metadata.get("declaration", plain)) for f in dataclasses.fields(cls)
        }

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """The defaults as plain data, with Hydra's `???` where a value is required."""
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
        """Like the constructor, but an unknown or missing key is an `OptionError` too."""
        for key, value in values.items():
            if key not in cls.declared():
                raise OptionError(key, value, f"unknown key. {suggest(key, cls.declared())}")
        for key, value in (cls.defaults() | dict(values)).items():
            if isinstance(value, str) and value == "???":
                raise OptionError(key, value, f"a value is required. {cls.declared()[key][1].doc}")
        return cls(**values)

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def section_class(annotation: Any) -> type[Options] | None:
    """The annotation itself, if it is a nested `Options` class."""
    is_class = isinstance(annotation, type) and not isinstance(annotation, types.GenericAlias)
    return annotation if is_class and issubclass(annotation, Options) else None


def describe(annotation: Any) -> str:
    """A type in the words of a config file."""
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
    """`value` as the annotated type, without loss, or an `OptionError`."""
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
    if (section := section_class(annotation)) and isinstance(value, Mapping | section):
        try:
            return section.parse(value) if isinstance(value, Mapping) else value
        except OptionError as error:
            raise error.within(key) from None
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if is_number and not math.isfinite(value):
        raise OptionError(key, value, "must be finite.")
    if is_number and (annotation is float or (annotation in (int, str) and value == int(value))):
        # An unquoted name made of digits reaches us as an integer; one with a point has lost its spelling.
        if annotation is not str or isinstance(value, int):
            return annotation(value)
    elif type(value) is annotation:
        return value
    raise _wrong_type(key, value, annotation)


def _wrong_type(key: str, value: Any, annotation: Any) -> OptionError:
    is_quoted = isinstance(value, str) and re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?|true|false", value)
    hint = " This is text: remove its quotes." if is_quoted else ""
    if annotation is str and isinstance(value, bool | float):  # As YAML reads the element No.
        hint = " Put it in quotes."
    return OptionError(key, value, f"expected {describe(annotation)}.{hint}")


def _convert_union(key: str, value: Any, annotation: Any) -> Any:
    members = typing.get_args(annotation)
    if type(value) in members:
        return convert(key, value, type(value))
    errors = []
    for member in members:
        try:
            return convert(key, value, member)
        except OptionError as error:
            errors.append(error)
    for failure in errors:
        if failure.key != key:
            raise failure
    raise _wrong_type(key, value, annotation)


def _check_range(key: str, value: Any, rules: Declaration) -> None:
    if isinstance(value, list | dict):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_range(f"{key}.{name}", item, rules)
    elif isinstance(value, int | float):
        if rules.minimum is not None and value < rules.minimum:
            raise OptionError(key, value, f"out of range. The smallest valid value is {rules.minimum}.")
        if rules.maximum is not None and value > rules.maximum:
            raise OptionError(key, value, f"out of range. The largest valid value is {rules.maximum}.")
        if rules.above is not None and value <= rules.above:
            raise OptionError(key, value, f"out of range. It must be above {rules.above}.")
        if rules.below is not None and value >= rules.below:
            raise OptionError(key, value, f"out of range. It must be below {rules.below}.")
