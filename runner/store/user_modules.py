"""Finds the user's own Python modules: those that belong to no installed distribution and not to Python."""

import functools
import hashlib
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any

from runner.config.recipes import targets_in

_NEVER_THE_USERS = {
    # The job itself runs on these, so they cannot be imported a second time, even from a checkout.
    *("runner", "torch", "numpy"),
    *("__main__", "__mp_main__", "sitecustomize", "usercustomize"),
    "_remote_module_non_scriptable",  # torch generates it in a temporary folder.
}
_IMPORT = re.compile(
    r"(?:^|[:;])[ \t]*(?:from[ \t]+([.\w]+)[ \t]+)?import\b[ \t]*(\([^)]*\)|(?:\\\n|[^\n;])*)", re.MULTILINE
)
_IMPORT_CALL = re.compile(r"""(?:import_module|__import__)\(\s*["']([.\w]+)["']""")


@dataclass(frozen=True)
class Source:
    """The text of one module."""

    name: str
    origin: str
    """The user's file that it was read from."""
    content: bytes = field(repr=False)
    copy: str | None = None
    """Its file in a run's `code/`, if it was read from there."""

    @property
    def is_package(self) -> bool:
        return Path(self.origin).name == "__init__.py"

    @property
    def file(self) -> str:
        """Its path relative to a folder of `sys.path`."""
        return self.name.replace(".", "/") + ("/__init__.py" if self.is_package else ".py")

    @functools.cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


Sources = dict[str, Source]
"""Sources by the names of their modules."""


def _lineage(name: str) -> list[str]:
    """Returns the names of a module's packages, outermost first, and then its own."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _attribute(module: object, name: str) -> Any:
    """Returns an attribute of a module or None, without waking a module that is loaded lazily."""
    with suppress(AttributeError):
        return object.__getattribute__(module, "__dict__").get(name)
    return None


def file_of(module: object) -> str | None:
    """Returns a module's `__file__`, if it has one."""
    return file if isinstance(file := _attribute(module, "__file__"), str) else None


@functools.cache
def _is_library_folder(folder: str) -> bool:
    standard = {sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib")}
    places = {Path(folder), Path(folder).resolve()}
    return any(
        each.name in ("site-packages", "dist-packages") or str(each) in standard
        for place in places
        for each in (place, *place.parents)
    )


@functools.cache
def _installed_in(folder: Path) -> str:
    """Returns the lists of files of the distributions in a folder, such as `pip install --target` fills."""
    with suppress(OSError):
        return "".join(f"\n{path.read_text(errors='replace')}" for path in folder.glob("*.dist-info/RECORD"))
    return ""


def is_library(name: str, file: str | None = None) -> bool:
    """Tells whether a module is part of Python, of this package or of an installed distribution.

    Without its `file`, it is judged by its outermost package, if that is imported. The files of an editable
    install lie outside the installation, so they are the user's.
    """
    top = name.partition(".")[0]
    if top in _NEVER_THE_USERS:
        return True
    for each, path in ((top, file_of(sys.modules.get(top))), (name, file)):
        if path and _is_installed(each, path):
            return True
    return False


@functools.cache
def _is_installed(name: str, file: str) -> bool:
    path = Path(file)
    if _is_library_folder(str(path.parent)):
        return True
    depth = name.count(".") + (path.stem == "__init__")
    if depth >= len(path.parents):
        return False
    root = path.parents[depth]
    return f"\n{path.relative_to(root).as_posix()}," in _installed_in(root)


def ordinary_spec(name: str, path: Sequence[str] | None = None) -> ModuleSpec | None:
    """Returns what an import would find if no run's code were in use."""
    for finder in sys.meta_path:
        is_ordinary = hasattr(finder, "find_spec") and not hasattr(finder, "sources")
        if is_ordinary and (spec := finder.find_spec(name, path)):
            return spec
    return None


def _place(name: str) -> tuple[str | None, list[str]]:
    """Returns a module's file and the folders of its submodules. No package is imported for that."""
    if (module := sys.modules.get(name)) is not None:
        return file_of(module), list(_attribute(module, "__path__") or ())
    package, _, last = name.rpartition(".")
    if not package:
        spec = ordinary_spec(name)
        if spec is None:
            return None, []
        return spec.origin if spec.has_location else None, list(spec.submodule_search_locations or ())
    paths = [Path(folder, last) for folder in _place(package)[1]]
    for path in paths:
        if (path / "__init__.py").is_file():
            return str(path / "__init__.py"), [str(path)]
        if path.with_suffix(".py").is_file():
            return str(path.with_suffix(".py")), []
    return None, [str(path) for path in paths if path.is_dir()]


def read_source(name: str, file: str | None) -> Source | None:
    """Reads a module's file. Returns None if that is no Python source, or cannot be read."""
    if file and file.endswith(".py") and re.fullmatch(r"[\w-]+(\.[\w-]+)*", name):
        with suppress(OSError):
            return Source(name, str(Path(file).absolute()), Path(file).read_bytes())
    return None


def importable(name: str) -> Source | None:
    """Reads the file that `import name` stands for today, if it is the user's."""
    if is_library(name):
        return None
    file = _place(name)[0]
    return None if is_library(name, file) else read_source(name, file)


def todays(name: str, origin: str | None = None) -> Source | None:
    """Reads the current file of a module. If it cannot be imported, it reads the file at `origin`."""
    return read_source(name, _place(name)[0]) or read_source(name, origin)


@functools.lru_cache(maxsize=4096)
def _imports_in(content: bytes, package: str) -> frozenset[str]:
    """Returns the names that a source may import, also inside its functions.

    Patterns find them far faster than a parser would. A false match at worst adds a file that is not needed.
    """
    text = re.sub(r"(?m)#[^\n\"']*$", "", content.decode(errors="replace").replace("\r\n", "\n"))
    names = _IMPORT_CALL.findall(text)
    for base, listed in _IMPORT.findall(text):
        prefix = base if base.endswith(".") or not base else f"{base}."
        names += [prefix + name for name in re.findall(r"(?:^|,)[\s(\\]*([\w.]+)", listed)]
        names.append(base)
    found = set()
    for name in filter(None, names):
        level = len(name) - len(name.lstrip("."))
        start = package.rsplit(".", level - 1)[0] if level else ""
        found.add(f"{start}.{name[level:]}".strip("."))
    return frozenset(found)


def imports_of(source: Source) -> frozenset[str]:
    """Returns the names that `source` may import. Some may be those of functions or classes."""
    return _imports_in(source.content, source.name if source.is_package else source.name.rpartition(".")[0])


def with_imports(
    names: Iterable[str], known: Iterable[str], read: Callable[[str], Source | None] = importable
) -> Sources:
    """Reads the user's modules among `names`, their packages, and all that they import, early or late.

    The `known` modules are left out.
    """
    found: Sources = {}
    queue, seen = list(names), set(known)
    for wanted in queue:
        for name in _lineage(wanted):
            if name not in seen and all(name.split(".")):
                seen.add(name)
                if source := read(name):
                    found[name] = source
                    queue += sorted(imports_of(source))
    return found


def modules_named(config: Any) -> list[str]:
    """Returns the dotted names of a config's `_target_`s, except those of this package and of torch."""
    names = (target.replace(":", ".") for target in targets_in(config))
    return [name for name in dict.fromkeys(names) if not name.startswith(("runner.", "torch."))]


def _imported() -> Iterator[str]:
    """Yields the user's modules that are imported already. Those that a test runner has loaded are not."""
    for name, module in list(sys.modules.items()):
        if (file := file_of(module)) and not is_library(name, file):
            spec = _attribute(module, "__spec__")
            if spec and spec.name == name and isinstance(spec.loader, SourceFileLoader):
                yield name


def sources_for(config: Any, known: Mapping[str, Source] | None = None) -> Sources:
    """Reads the user's modules that a config may run, beyond the `known` ones. Built-in parts run none."""
    known, names = known or {}, modules_named(config)
    imported = [name for source in known.values() for name in imports_of(source)]
    return with_imports([*names, *imported, *(_imported() if names else ())], known)
