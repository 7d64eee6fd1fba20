"""A name that was released stays. `public_names.json` has them all, so add new ones and remove none."""

import importlib
import json
import pkgutil
from pathlib import Path

from runner.base.options import section_class
from runner.base.recipes import built_in_targets
from runner.base.settings import ParameterGroup, Settings, TaskSettings
from runner.cli import presets
from runner.cli.verbs import VERBS

PACKAGES = ["runner", "runner.optim", "runner.data"]
PACKAGES += [f"runner.domains.{name}" for name in ("pde", "atomistic", "weather")]


def keys_of(options, prefix=""):
    for key, (annotation, _) in options.declared().items():
        section = section_class(annotation)
        yield from keys_of(section, f"{prefix}{key}.") if section else [prefix + key]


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
    return {title: " ".join(sorted(each)) for title, each in names.items()}


def test_the_public_names_are_the_listed_ones():
    assert public_names() == json.loads(Path(__file__).with_name("public_names.json").read_text())


def test_every_exported_name_imports():
    modules = map(importlib.import_module, PACKAGES)
    assert all(callable(getattr(module, name)) for module in modules for name in module.__all__)
