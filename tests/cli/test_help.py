"""`--help` lists all that a user can choose, fits a terminal, and shows only keys that exist."""

import importlib
import re
import shlex

import pytest

import runner
from runner.cli import help_text, presets
from runner.cli.commands import COMMANDS


def test_the_program_lists_each_command_and_group(printed):
    text = printed("--help")
    assert max(map(len, text.splitlines())) <= help_text.WIDTH
    for name, command in COMMANDS.items():
        assert re.search(rf"\n  {name} +{re.escape(command.summary)}\n", text)
    for group, options in presets.groups().items():
        assert f" {group}: {', '.join(options)} " in " ".join(text.split())


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_lists_its_options_and_has_valid_examples(printed, name):
    text, command = printed(name, "--help"), COMMANDS[name]
    assert text.startswith(f"Usage: python -m runner {name}")
    assert max(map(len, text.splitlines())) <= help_text.WIDTH
    module = importlib.import_module(f"runner.cli.{command.module}")
    options = getattr(module, command.options).declared() if command.options else {}
    assert re.findall(r"^  (\w+)=", text, re.MULTILINE) == list(options)
    for example in text.partition("Examples:\n")[2].splitlines():
        keys = [word for word in shlex.split(example) if "=" in word]
        if config_keys := [key for key in keys if key.partition("=")[0] not in options]:
            # Only data from files has the key data.val.
            runner.compose(*["data=fields"] * ("data.val" in example), *config_keys)


def test_defaults_are_shown_as_they_are_typed(printed):
    text = printed("generate", "--help")
    assert all(f"\n  {each}\n" in text for each in ("prompt=... (required)", "chat=null", "trust=false"))
