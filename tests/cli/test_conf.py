"""The files in conf/ say what they are, and the values that they show are true."""

import re

import pytest
from omegaconf import OmegaConf

import runner
from runner.config.recipes import options_class
from tests.support.folders import ROOT

ALL_FILES = sorted([*(ROOT / "conf").rglob("*.yaml"), *(ROOT / "multirun_sweeps").glob("*.yaml")])
PART_FILES = [
    path
    for group in ("model", "loss", "optimizer", "schedule", "data")
    for path in sorted((ROOT / "conf" / group).glob("*.yaml"))
]
# The keys above this line of a file repeat the defaults, and the keys below it replace them.
CHANGES_HEADING = "# Keys that this preset changes:\n"


def parse(text):
    return OmegaConf.to_container(OmegaConf.create(text))


def beside_defaults(values, defaults, prefix=""):
    """Yields the dotted key, the value and the default of each entry. As text, 1, 1.0 and true all differ."""
    for key, value in values.items():
        assert key in defaults, f"{prefix}{key} is not a declared option"
        if isinstance(value, dict) and value and isinstance(defaults[key], dict) and defaults[key]:
            yield from beside_defaults(value, defaults[key], f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", repr(value), repr(defaults[key])


def test_every_file_begins_with_a_comment():
    description = re.compile(r"(# @package \S+\n)?# [^@\s]\S* \S")
    assert [path for path in ALL_FILES if not description.match(path.read_text("utf-8"))] == []


@pytest.mark.parametrize("path", PART_FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_part_shows_its_target_and_true_defaults(path):
    above, _, below = path.read_text("utf-8").partition(CHANGES_HEADING)
    repeated, changed = parse(above), parse(below)
    target = repeated.pop("_target_")
    assert repeated.pop("defaults") == [f"/options/{target}@_here_", "_self_"]
    defaults = options_class(target).defaults()
    assert repeated or changed or not defaults, "list the keys that people change"
    for key, value, default in beside_defaults(repeated, defaults):
        assert value == default, f"{key}: give the default, or move the key below '{CHANGES_HEADING.strip()}'"
    for key, value, default in beside_defaults(changed, defaults):
        assert value != default, f"{key} has its default: move it above '{CHANGES_HEADING.strip()}'"


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ([], 600),
        (["training.epochs=2"], None),
        (["training.samples=8"], None),
        (["training.samples=null"], 600),
        (["training.epochs=2", "training.steps=5"], 5),
    ],
)
def test_a_length_on_the_command_line_replaces_the_experiments(keys, steps):
    assert runner.compose("experiment=weather", *keys)["training"]["steps"] == steps
