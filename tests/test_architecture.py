"""Imports point one way."""

import ast
import functools
import graphlib
import re

import pytest

from tests.support.folders import ROOT

ORDER = [
    *("base", "config", "contracts", "launch", "parallel", "store", "optim", "data", "report"),
    *("multitask", "engine", "jobs", "experiment", "testing", "cli", "__main__", "__init__"),
]
"""Each package may import only those before it."""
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


@functools.cache
def parsed(path):
    return ast.parse(path.read_text())


def imports_of(path):
    for node in ast.walk(parsed(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_no_module_imports_a_later_package_or_a_domain():
    for path, parts in SOURCES.items():
        for imported in (name.split(".")[1:] for name in imports_of(path) if name.startswith("runner.")):
            if parts[0] == "domains":
                is_own = imported[:2] in (list(parts[:2]), ["domains", "precision"], ["domains", "constants"])
                assert imported[0] in ("base", "config", "contracts") or is_own, path
            else:
                assert imported[0] in ORDER[: ORDER.index(parts[0]) + 1], path


@pytest.mark.parametrize(
    ("pattern", "home"),
    [(r"torch\.distributed|\bcuda\b(?!`)", "parallel"), (r"(import|from) (hydra|omegaconf)", "cli")],
)
def test_only_one_package_knows(pattern, home):
    assert {parts[0] for path, parts in SOURCES.items() if re.search(pattern, path.read_text())} - {
        "__main__"
    } == {home}


def test_the_architecture_page_lists_the_packages_in_their_order():
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    table = page.partition("## The packages")[2].partition("##")[0]
    assert re.findall(r"^\| `(\w+)(?:/|\.py)` \|", table, re.MULTILINE) == ORDER[-3::-1]


def test_only_the_listed_private_modules_of_torch_and_hydra_are_imported():
    found = set()
    for node in (node for path in SOURCES for node in ast.walk(parsed(path))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {node.module, *(f"{node.module}.{a.name}" for a in node.names if a.name[0] == "_")}
    assert {name for name in found if re.match(r"(torch|hydra|omegaconf)\b.*\._", name)} == PRIVATE_IMPORTS


def test_no_import_cycle():
    """Imports inside functions count, and so do those under TYPE_CHECKING.

    `contracts` is the one exception to the latter: data makes a task, whose methods take that data's types.
    """
    modules = {
        ".".join(("runner", *parts)).removesuffix(".__init__"): path for path, parts in SOURCES.items()
    }

    def imported(node, with_types):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            submodules = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in modules else node.module for name in submodules)
        is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        for child in node.orelse if is_for_types and not with_types else ast.iter_child_nodes(node):
            yield from imported(child, with_types)

    graph = {
        name: set(imported(parsed(path), not name.startswith("runner.contracts")))
        for name, path in modules.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= modules.keys()


def test_the_engine_does_no_arithmetic_on_ranks():
    for path in (ROOT / "runner" / "engine").glob("*.py"):
        assert not re.search(
            r"world\.(rank|size|axes\S*) *[-+*/%]|[-+*/%] *[\w.]*world\.(rank|size|axes)", path.read_text()
        ), path


def test_the_folders_of_the_atomistic_domain_import_in_one_direction():
    """Every import counts, also under TYPE_CHECKING or in a function, except those of `FrameData.task`."""
    order = ["config", "data", "graph", "model", "fused", "families", "convert", "training", "export"]
    # Exported files name `lammps`. The package and `options` only list the exported names.
    heights = {name: height for height, name in enumerate(order)} | {"lammps": 8, "options": 9, "": 9}
    package, root = "runner.domains.atomistic", ROOT / "runner" / "domains" / "atomistic"
    modules = {
        ".".join((package, *path.relative_to(root).with_suffix("").parts)).removesuffix(".__init__"): path
        for path in root.rglob("*.py")
    }

    def imported(node, scope=()):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            submodules = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in modules else node.module for name in submodules)
        elif isinstance(node, ast.ClassDef | ast.FunctionDef):
            scope = (*scope, node.name)
        if scope != ("FrameData", "task"):
            for child in ast.iter_child_nodes(node):
                yield from imported(child, scope)

    def folders(name):
        return [*name.split(".")[3:], "", ""][:2]

    graph = {name: modules.keys() & imported(parsed(path)) for name, path in modules.items()}
    graphlib.TopologicalSorter(graph).prepare()
    for name, path in modules.items():
        top, inner = folders(name)
        for other in graph[name]:
            other_top, other_inner = folders(other)
            assert heights[other_top] <= heights[top], f"{name} imports {other}"
            if other_top == top == "families":
                assert other_inner in (inner, "deepmd", "own"), f"{name} imports {other}"
            elif other_top == "families" and top != "options":
                # A network that names no family gets this one.
                assert other == f"{package}.families.own.family", f"{name} imports {other}"
        if top not in ("families", "options", ""):
            assert not re.search(r"Dpa[13]|SeA|Mace|SlotRules|EdgeRules|tabulate", path.read_text()), name
