"""A name that was released stays. `public_names.json` has them all, so add new ones and remove none."""

import importlib
import inspect
import json
import pkgutil
import re
from dataclasses import is_dataclass
from pathlib import Path
from types import GenericAlias
from typing import Any

from runner import contracts
from runner.base.options import section_class
from runner.base.recipes import built_in_targets
from runner.base.settings import Settings, TaskSettings
from runner.base.training import ParameterGroup
from runner.cli import presets
from runner.cli.verbs import VERBS

PACKAGES = ["runner", "runner.optim", "runner.data", "runner.testing"]
PACKAGES += [f"runner.domains.{name}" for name in ("pde", "atomistic", "weather", "language")]


def keys_of(options, prefix=""):
    for key, (annotation, _) in options.declared().items():
        section = section_class(annotation)
        yield from keys_of(section, f"{prefix}{key}.") if section else [prefix + key]


def signature_of(function):
    """Without annotations, which a caller does not depend on."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters]
    return re.sub(r"<function (\S+) at \w+>", r"\1", str(inspect.Signature(bare)))


def contract_signatures():
    """A dataclass shows its fields in its own, and any class its methods and attributes in theirs."""
    for name in contracts.__all__:
        value = getattr(contracts, name)
        is_class = type(value) is not GenericAlias and inspect.isclass(value) and value is not Any
        yield name, signature_of(value) if inspect.isfunction(value) or is_dataclass(value) else ""
        for key, member in inspect.getmembers(value) if is_class and not is_dataclass(value) else ():
            if not key.startswith("_") and not hasattr(Exception, key):
                yield f"{name}.{key}", signature_of(member) if inspect.isroutine(member) else repr(member)


def public_names():
    declared = {"keys": Settings, "tasks": TaskSettings, "parameter_groups": ParameterGroup}
    names = {title: keys_of(options) for title, options in (declared | dict(built_in_targets())).items()}
    for name, verb in VERBS.items():
        module = f"runner.cli.{verb.function.partition(':')[0]}"
        names[f"verb {name}"] = (
            keys_of(pkgutil.resolve_name(f"{module}:{verb.options}")) if verb.options else []
        )
    names |= {f"group {group}": choices for group, choices in presets.groups().items()}
    names |= {package: importlib.import_module(package).__all__ for package in PACKAGES}
    listed = {title: " ".join(sorted(each)) for title, each in names.items()}
    return listed | {f"runner.contracts.{name}": text for name, text in sorted(contract_signatures())}


def test_the_public_names_are_the_listed_ones():
    assert public_names() == json.loads(Path(__file__).with_name("public_names.json").read_text())


def test_every_exported_name_imports():
    modules = map(importlib.import_module, PACKAGES)
    assert all(callable(getattr(module, name)) for module in modules for name in module.__all__)
