"""Tells whether two runs have defined a class or function alike, without importing their code."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from runner.base.errors import InputError
from runner.base.fingerprint import fingerprint
from runner.store.code_copy import CodeCopy
from runner.store.user_modules import Source, Sources, imports_of

_digests: dict[object, str | None] = {}
"""The results so far, by the target and the checksums of the code. A sweep's jobs share those."""


def definition_digest(copy: CodeCopy, target: str) -> str | None:
    """Returns a digest of the code behind a `_target_`, or None if that is not among a run's own modules.

    It covers the definition, the statements of its module that it refers to, and the user's modules that
    those import. Comments, and the rest of the module, do not count.
    """
    checksums = copy.checksums()
    key = target, *sorted(checksums.items())
    if key not in _digests:
        parts = target.replace(":", ".").split(".")
        modules = (".".join(parts[:count]) for count in range(len(parts) - 1, 0, -1))
        if module := next((name for name in modules if name in checksums), None):
            try:
                sources = copy.read()
                described = list(_described(sources[module], parts[module.count(".") + 1], sources))
            except (InputError, SyntaxError, ValueError):  # Without the text, only the whole file compares.
                described = [checksums[module]]
        _digests[key] = fingerprint(described)[:8] if module else None
    return _digests[key]


def _described(source: Source, name: str, sources: Sources) -> Iterator[str]:
    """Yields the top-level statements that make up `name`, and the checksums of the modules they import."""
    statements = defaultdict(list)
    for statement in ast.parse(source.content).body:
        for bound in _names_set_by(statement):
            statements[bound].append(statement)
    queue = [name]
    for each in queue:
        for statement in statements[each]:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                imported = imports_of(replace(source, content=ast.unparse(statement).encode()))
                yield from (sources[module].sha256 for module in sorted(imported & sources.keys()))
            else:
                yield ast.unparse(statement)
                used = (node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
                queue += [other for other in dict.fromkeys(used) if other not in queue]


def _names_set_by(statement: ast.stmt) -> list[str]:
    """Returns the names that a top-level statement binds, or whose attributes it may set."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [(alias.asname or alias.name).partition(".")[0] for alias in statement.names]
    targets = getattr(statement, "targets", None) or [getattr(statement, "target", ast.Pass())]
    return [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
