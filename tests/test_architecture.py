"""Imports point one way."""

import ast
import re

import pytest

from tests.support.folders import ROOT

LAYERS = [
    ["base"],
    ["contracts", "config"],
    ["multitask"],
    ["parallel", "optim", "data", "store", "report"],
    ["engine"],
    ["jobs"],
    ["experiment"],
    ["cli"],
    ["__main__", "__init__"],
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}
SOURCES = {
    path: path.relative_to(ROOT / "runner").with_suffix("").parts for path in (ROOT / "runner").rglob("*.py")
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_no_module_imports_a_higher_layer_or_a_domain():
    for path, parts in SOURCES.items():
        for imported in (name.split(".")[1:] for name in imports_of(path) if name.startswith("runner.")):
            if parts[0] == "domains":
                is_own = imported[:2] in (list(parts[:2]), ["domains", "precision"])
                assert imported[0] in ("base", "contracts") or is_own, path
            else:
                assert HEIGHT[imported[0]] <= HEIGHT[parts[0]], path


@pytest.mark.parametrize(
    ("pattern", "home"),
    [(r"torch\.distributed|\bcuda\b(?!`)", "parallel"), (r"(import|from) (hydra|omegaconf)", "cli")],
)
def test_only_one_package_knows(pattern, home):
    assert {parts[0] for path, parts in SOURCES.items() if re.search(pattern, path.read_text())} - {
        "__main__"
    } == {home}
