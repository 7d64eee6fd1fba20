"""Imports the user's modules from the texts that a run keeps, whatever their files hold today."""

import builtins
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from runner.store import user_modules
from runner.store.code_copy import CodeCopy
from runner.store.live_code import was_edited_since_import
from runner.store.user_modules import Source, file_of, is_library, ordinary_spec, read_source

_executed: WeakKeyDictionary[ModuleType, tuple[object, bytes]] = WeakKeyDictionary()
"""The text that each module is known to have run, with its `__spec__` then, which a reload replaces."""


class Code:
    """One version of the user's modules. Within `in_use`, imports give this version.

    If it is what an ordinary import would give, its modules are shared with the rest of the program.
    Otherwise they are private: they are in `sys.modules` only within `in_use`, so that several versions of
    a module can live in one process, beside the program's own.

    A module of the user's that it lacks is taken from today's files when it is first imported, and is added
    to `sources` and to the `copies`.
    """

    def __init__(self, sources: Mapping[str, Source], copies: Iterable[CodeCopy] = ()) -> None:
        self.sources = dict(sources)
        self.copies = list(copies)
        self.is_private = not all(_can_be_shared(each, code_in_use()) for each in self.sources.values())
        self._modules: dict[str, ModuleType] = {}

    def to_json(self) -> dict[str, Any]:
        """Returns this code as JSON data, for another process."""
        sources = [[s.name, s.origin, s.content.decode("latin-1"), s.copy] for s in self.sources.values()]
        return {"sources": sources, "copies": [str(copy.folder) for copy in self.copies]}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Code":
        sources = (Source(n, origin, text.encode("latin-1"), c) for n, origin, text, c in data["sources"])
        return cls({each.name: each for each in sources}, [CodeCopy(Path(each)) for each in data["copies"]])

    def include(self, names: Iterable[str]) -> None:
        """Adds today's version of those modules among `names` that it lacks, and of all that they import."""
        self._add(user_modules.with_imports(names, self.sources))

    def _add(self, sources: Mapping[str, Source]) -> None:
        for copy in self.copies:
            sources = copy.add(sources)
        self.sources |= sources

    @contextmanager
    def in_use(self) -> Iterator["Code"]:
        """Makes imports give this version, in this process and in those that are forked from it."""
        if code_in_use() is self:
            yield self
            return
        before = dict(sys.modules)
        self._exchange(self._modules)
        sys.meta_path.insert(0, self)
        try:
            yield self
        finally:
            sys.meta_path.remove(self)
            self._modules = self._exchange(before)

    def _exchange(self, modules: Mapping[str, ModuleType]) -> dict[str, ModuleType]:
        """If this code is private, replaces its packages in `sys.modules`, and returns those it took out."""
        if not self.is_private:
            return {}
        tops = self._top_names()
        taken = {name: sys.modules.pop(name) for name in list(sys.modules) if _top(name) in tops}
        sys.modules.update({name: module for name, module in modules.items() if _top(name) in tops})
        # torch.compile looks a function's module up by name, and would remember the first that it found.
        lookup = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "_import_module", None)
        if forget := getattr(lookup, "cache_clear", None):
            forget()
        return taken

    def _top_names(self) -> set[str]:
        return set(map(_top, self.sources))

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """Finds a module for Python's import system."""
        if name not in self.sources and not is_library(name):
            spec = ordinary_spec(name, path)
            if inner := [each for each in self.sources.values() if each.name.startswith(f"{name}.")]:
                return self._namespace(name, spec, inner[0])
            is_users = spec and type(spec.loader) is SourceFileLoader and not is_library(name, spec.origin)
            if spec and is_users and (source := read_source(name, spec.origin)):
                self._add({name: source})
                self.include([name, *user_modules.imports_of(self.sources[name])])
        if name not in self.sources:
            return None
        loader = _Loader(self.sources[name], self._builtins() if self.is_private else None)
        return importlib.util.spec_from_file_location(name, loader.path, loader=loader)

    @staticmethod
    def _namespace(name: str, found: ModuleSpec | None, inner: Source) -> ModuleSpec:
        """Returns the spec of a package that had no `__init__.py`. It may be gone, or have one now."""
        if found and not str(found.origin).endswith(".py"):
            return found
        spec = ModuleSpec(name, None, is_package=True)
        levels = inner.name.count(".") - name.count(".") + inner.is_package
        spec.submodule_search_locations = [str(Path(_location(inner)).parents[levels - 1])]
        return spec

    def _builtins(self) -> dict[str, Any]:
        """Returns built-ins with which a private module imports this version, even after `in_use` ends."""

        def within(function: Callable[..., Any], name: str, is_relative: bool, *arguments: Any) -> Any:
            if not is_relative and is_library(name) and _top(name) not in self._top_names():
                return function(name, *arguments)
            with self.in_use():
                return function(name, *arguments)

        def import_module(name: str, package: str | None = None) -> Any:
            return within(importlib.import_module, name, name.startswith("."), package)

        def import_(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            module = within(builtins.__import__, name, level > 0, globals, locals, fromlist, level)
            return own_importlib if module is importlib else module

        own_importlib = ModuleType("importlib")
        vars(own_importlib).update(import_module=import_module, __getattr__=importlib.__getattribute__)
        return vars(builtins) | {"__import__": import_}


def code_in_use() -> Code | None:
    """Returns the code of the innermost `Code.in_use`, if there is one."""
    return next((finder for finder in sys.meta_path if isinstance(finder, Code)), None)


def code_with(sources: Mapping[str, Source]) -> Code:
    """Returns code with these `sources`. If that in use has them all, no module is imported a second time."""
    outer = code_in_use()
    has_all = outer and all(
        n in outer.sources and outer.sources[n].content == s.content for n, s in sources.items()
    )
    return outer if outer and has_all else Code(sources)


def sources_of(recipe: Any) -> dict[str, Source]:
    """Returns the user's modules that a recipe imports, in the version that is in use, or else today's."""
    in_use = code.sources if (code := code_in_use()) else {}
    names = user_modules.modules_named(recipe)
    return user_modules.with_imports(names, (), lambda n: in_use.get(n) or user_modules.importable(n))


def _top(name: str) -> str:
    return name.partition(".")[0]


class _Loader(SourceFileLoader):
    """Runs a source's text, and neither reads nor writes cached bytecode."""

    def __init__(self, source: Source, own_builtins: dict[str, Any] | None) -> None:
        super().__init__(source.name, _location(source))
        self._source, self._builtins = source, own_builtins

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(self._source.content)

    def get_code(self, fullname: str) -> CodeType:
        source, today = self._source, read_source(self.name, self.path)
        # Tracebacks and `inspect` read the lines from the file that is named here.
        file = self.path if today and today.content == source.content else source.copy or self.path
        return compile(source.content, file, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        if self._builtins:
            vars(module)["__builtins__"] = self._builtins
        _executed[module] = module.__spec__, self._source.content
        super().exec_module(module)


def _location(source: Source) -> str:
    """Returns a module's `__file__`. It is the user's own file, since data beside that is not copied."""
    if Path(source.origin).exists():
        return source.origin
    moved = user_modules.importable(source.name)
    if moved and moved.is_package == source.is_package:
        return moved.origin
    return source.origin if Path(source.origin).parent.exists() else source.copy or source.origin


def _can_be_shared(source: Source, outer: Code | None) -> bool:
    """Tells whether the rest of the program has this very text as the module, or would get it by `import`."""
    if outer and (outer.is_private or outer.sources.get(source.name, source).content != source.content):
        return False
    module = sys.modules.get(source.name)
    spec, content = (None, None) if module is None else _executed.get(module, (None, None))
    if module is not None and content is not None and spec is module.__spec__:
        return content == source.content and file_of(module) == _location(source)
    today = user_modules.importable(source.name)
    if not today or today.content != source.content or today.origin != _location(source):
        return False
    if module is not None:
        if was_edited_since_import(module, today):
            return False
        _executed[module] = module.__spec__, today.content
    return True
