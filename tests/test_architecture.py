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


def test_the_folders_of_the_atomistic_domain_import_in_one_direction():
    """Every import counts, also under TYPE_CHECKING or in a function, except those of `FrameData.task`."""
    order = ["config", "data", "graph", "model", "families", "convert", "training", "export"]
    # Exported files name `lammps`. The package and `options` only list the exported names.
    heights = {name: height for height, name in enumerate(order)} | {"lammps": 7, "options": 8, "": 8}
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

    graph = {name: modules.keys() & imported(ast.parse(path.read_text())) for name, path in modules.items()}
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
