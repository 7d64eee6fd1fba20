"""Imports point one way."""

import ast
import graphlib
import re

import pytest

from tests.support.folders import ROOT

LAYERS = [
    ["base"],
    ["config"],
    ["contracts"],
    ["launch"],
    ["multitask"],
    ["parallel", "optim", "data", "store", "report"],
    ["engine"],
    ["jobs"],
    ["experiment"],
    ["cli", "testing"],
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
    "torch.utils._python_dispatch._get_current_dispatch_mode",
    "torch.utils._pytree",
    "torch.utils.data._utils",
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
                is_own = imported[:2] in (list(parts[:2]), ["domains", "precision"], ["domains", "constants"])
                assert imported[0] in ("base", "config", "contracts") or is_own, path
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


def test_no_import_cycle_at_run_time():
    """Imports inside functions count, and those under TYPE_CHECKING do not."""
    modules = {
        ".".join(("runner", *parts)).removesuffix(".__init__"): path for path, parts in SOURCES.items()
    }

    def imported(node):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            submodules = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in modules else node.module for name in submodules)
        is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
            yield from imported(child)

    graph = {name: set(imported(ast.parse(path.read_text()))) for name, path in modules.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= modules.keys()


def test_the_engine_does_no_arithmetic_on_ranks():
    for path in (ROOT / "runner" / "engine").glob("*.py"):
        assert not re.search(
            r"world\.(rank|size|axes\S*) *[-+*/%]|[-+*/%] *[\w.]*world\.(rank|size|axes)", path.read_text()
        ), path
