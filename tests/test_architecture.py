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


PRIVATE_IMPORTS = {
    "hydra._internal.core_plugins",
    "hydra._internal.core_plugins.basic_sweeper",
    "hydra._internal.sources_registry",
    "torch._dynamo",
    "torch._dynamo.exc",
    "torch._functorch",
    "torch._inductor.compile_fx",
    "torch.fx.experimental._config",
    "torch.utils._python_dispatch",
    "torch.utils._pytree",
}
"""Any release of these libraries may move them, so each is a decision."""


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


def test_only_the_listed_private_modules_of_torch_and_hydra_are_imported():
    found = set()
    for node in (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {node.module, *(f"{node.module}.{a.name}" for a in node.names if a.name[0] == "_")}
    assert {name for name in found if re.match(r"(torch|hydra|omegaconf)\b.*\._", name)} == PRIVATE_IMPORTS
