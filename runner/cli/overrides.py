"""Parses the `key=value` arguments of the commands that do not run Hydra's own main function."""

from collections.abc import Sequence
from typing import Any, TypeVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from runner.base.errors import InputError
from runner.cli import presets
from runner.config.options import Options
from runner.config.overrides import GroupChoice

OptionsT = TypeVar("OptionsT", bound=Options)


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    """Returns the values by dotted key, read in Hydra's grammar. A group's option becomes a `GroupChoice`."""
    try:
        overrides = OverridesParser.create().parse_overrides(list(arguments))
    except HydraException as error:
        problem = str(error).partition("\n")[0]
        raise InputError(f"Expected key=value, with unusual values in quotes: {problem}") from error
    values = {}
    for override in overrides:
        if override.is_delete():
            raise InputError(f"{override.input_line}: this command cannot delete a key. Set it to null.")
        if override.is_sweep_override():
            raise InputError(f"{override.input_line}: give one value. A list is written [a,b].")
        values[override.key_or_group] = override.value()
    choices = {key: str(value) for key, value in values.items() if key in presets.groups()}
    return values | {
        key: GroupChoice(name, presets.compose_option(key, name)) for key, name in choices.items()
    }


def split_verbatim(keys: Sequence[str], arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Returns the values of these `keys` as they were typed, and the other arguments."""
    texts, others = {}, []
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not equals or (key := name.lstrip("+")) not in keys:
            others.append(argument)
        elif key in texts:
            raise InputError(f"{key} is given twice. Give one value. A list is written [a,b].")
        else:
            texts[key] = text
    return texts, others


def take_options(declared: type[OptionsT], keys: dict[str, Any]) -> OptionsT:
    """Removes a command's own options from the parsed `keys`, which leaves the config's, and returns them."""
    return declared.parse({key: keys.pop(key) for key in declared.declared() if key in keys})


def split_options(declared: type[OptionsT], arguments: Sequence[str]) -> tuple[OptionsT, list[str]]:
    """Returns a command's own options, and the other arguments unparsed, for Hydra to compose."""
    own = [argument for argument in arguments if argument.partition("=")[0] in declared.declared()]
    return declared.parse(parse(own)), [argument for argument in arguments if argument not in own]
