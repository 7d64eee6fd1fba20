"""Examines code that is loaded already. Python keeps no module's text, so only its bytecode can tell."""

import dis
import hashlib
import inspect
import struct
import sys
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import psutil

from runner.config.live import live_recipes
from runner.store.user_modules import Source, file_of, is_library, modules_named

_CONSTANT = (int, float, complex, str, bytes, tuple)


def was_edited_since_import(module: ModuleType, source: Source) -> bool:
    """Tells whether a module's file, read as `source`, no longer fits its functions or its bytecode file."""
    status = Path(source.origin).stat()
    # The time at which a process began is known only to about a second.
    is_older = status.st_ctime < psutil.Process().create_time() - 2
    if is_older or type(vars(module).get("__loader__")) is not SourceFileLoader:
        return False
    with suppress(OSError, struct.error):
        flags, *stamp = struct.unpack_from("<3I", Path(vars(module).get("__cached__") or "").read_bytes(), 4)
        if not flags and not sys.dont_write_bytecode and stamp != [int(status.st_mtime), status.st_size]:
            return True
    try:
        compiled = set(_nested(compile(source.content, source.origin, "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return True
    own = (each.__code__ for value in list(vars(module).values()) for each in _functions_of(value))
    return any(code.co_filename == file_of(module) and code not in compiled for code in own)


def not_among(kept: Container[str], config: Any) -> list[str]:
    """Returns the `_target_`s of a config whose modules are neither installed nor among the `kept` ones.

    A live object always counts, since no config can build it.
    """
    found = [f"the live {recipe['key']}" for recipe in live_recipes(config)]
    for target in modules_named(config):
        name = target
        while name and name not in sys.modules:
            name = name.rpartition(".")[0]
        if name == "__main__" or (name and name not in kept and not _is_installed(name)):
            found.append(target)
    return found


def _is_installed(module: str) -> bool:
    """Tells whether the imported module of this name belongs to Python or to an installed package."""
    return module in sys.stdlib_module_names or is_library(module, file_of(sys.modules.get(module)))


def digests_of_main(config: Any) -> dict[str, str]:
    """Returns a digest of each class or function of a script or notebook that a config uses.

    Those that they refer to count too, and so do the global constants that they read.
    """
    known = vars(sys.modules["__main__"])
    names = [name.split(".")[1] for name in modules_named(config) if name.startswith("__main__.")]
    digests = {}
    for name in names:
        value = known.get(name)
        is_defined_there = inspect.isfunction(value) or inspect.isclass(value)
        if name not in digests and is_defined_there and value.__module__ == "__main__":
            functions = list(_functions_of(value))
            codes = [code for function in functions for code in _nested(function.__code__)]
            digests[name] = _digest_of(functions, _constants_of(functions))
            names += [base.__name__ for base in getattr(value, "__bases__", ())]
            names += [each for code in codes for each in code.co_names]
    return {f"__main__.{name}": digest for name, digest in digests.items()}


def describe_code(value: object) -> list[str]:
    """Returns the name of a function, or of an object's class, and digests of the user's code behind it."""
    functions = list(_user_functions(value))
    cells = [_literal(_cells_of(function)) for function in functions]
    return [_definition_of(value).__qualname__, _digest_of(functions, cells)]


def describe_constants(values: Iterable[object]) -> list[list[tuple[str, object]]]:
    """Returns the global constants that the user's code behind some functions or objects reads.

    Each class is examined once, since a model may have hundreds of layers of one class.
    """
    return [_constants_of(_user_functions(each)) for each in dict.fromkeys(map(_definition_of, values))]


def _definition_of(value: object) -> Any:
    value = value.__func__ if inspect.ismethod(value) else value
    return value if inspect.isroutine(value) or inspect.isclass(value) else type(value)


def _user_functions(value: object) -> Iterator[FunctionType]:
    """Yields the functions of `value`, of its base classes and of all that they name, except a library's."""
    queue = [_definition_of(value)]
    for each in queue:
        module = str(getattr(each, "__module__", None))
        if _is_installed(module) and module != "__main__":
            continue
        named = list(getattr(each, "__bases__", ()))
        for function in _functions_of(each):
            yield function
            names = (name for code in _nested(function.__code__) for name in code.co_names)
            named += [*map(function.__globals__.get, names), *_cells_of(function)]
        for other in named:
            if (inspect.isfunction(other) or inspect.isclass(other)) and other not in queue:
                queue.append(other)


def _cells_of(function: FunctionType) -> tuple[Any, ...]:
    with suppress(ValueError):  # A cell is empty until its variable is set.
        return tuple(cell.cell_contents for cell in function.__closure__ or ())
    return ()


def _constants_of(functions: Iterable[FunctionType]) -> list[tuple[str, object]]:
    """Returns the numbers and texts that functions read as `NAME`, `NAME.attribute` or `NAME["key"]`.

    A global that they assign to is their state, such as a counter, and is left out.
    """
    bodies = [
        (function.__globals__, [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"])
        for function in functions
        for code in _nested(function.__code__)
    ]
    assigned = {step.argval for _, steps in bodies for step in steps if step.opname == "STORE_GLOBAL"}
    return [
        (step.argval, _literal(value))
        for known, steps in bodies
        for index, step in enumerate(steps)
        if step.opname == "LOAD_GLOBAL" and step.argval not in assigned
        if isinstance(value := _followed(known.get(step.argval), steps[index + 1 :]), _CONSTANT)
    ]


def _followed(value: Any, steps: list[dis.Instruction]) -> Any:
    """Returns the attribute or item of `value` that the next `steps` read, without running any code."""
    if steps[0].opname == "LOAD_ATTR" and not isinstance(value, _CONSTANT):
        return _followed(inspect.getattr_static(value, steps[0].argval, None), steps[1:])
    if type(value) is dict and steps[0].opname == "LOAD_CONST" and steps[1].opname.startswith("BINARY_"):
        return _followed(value.get(steps[0].argval), steps[2:])
    return value


def _digest_of(functions: list[FunctionType], constants: object = None) -> str:
    codes = [code for function in functions for code in _nested(function.__code__)]
    parts = [(code.co_code, code.co_names, _literal(code.co_consts)) for code in codes]
    defaults = [_literal(function.__defaults__) for function in functions]
    return hashlib.sha256(repr((parts, defaults, constants)).encode()).hexdigest()


def _literal(value: object) -> object:
    """Describes a constant in the same way in every process."""
    if isinstance(value, tuple):
        return [_literal(item) for item in value]
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return value if isinstance(value, int | float | complex | str | bytes) else type(value).__name__


def _nested(code: CodeType) -> Iterator[CodeType]:
    """Yields `code`, and that of every function and class that is defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _functions_of(value: Any) -> Iterator[FunctionType]:
    """Yields a function itself, or the methods that a class defines, without their decorators."""
    for member in vars(value).values() if issubclass(type(value), type) else [value]:
        inner = member.fget if type(member) is property else member
        is_function = type(inner) in (FunctionType, staticmethod, classmethod)
        if is_function and isinstance(function := inspect.unwrap(inner), FunctionType):  # type: ignore[arg-type]
            yield function
