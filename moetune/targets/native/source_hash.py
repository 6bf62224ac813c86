"""Hashes of what source code does: blind to its layout, its comments and the file that it is in."""

import ast
import hashlib
from collections.abc import Collection, Iterable
from pathlib import Path


def _canonical(node: object) -> str:
    # ast.dump is not used because its text changes between Python versions.
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if isinstance(node, ast.Import | ast.ImportFrom):
        return ""
    if isinstance(node, ast.AST):
        children = [child for _, child in ast.iter_fields(node) if child not in (None, [])]
        return f"{type(node).__name__}({_canonical(children)})"
    if isinstance(node, list):
        return ",".join(filter(None, map(_canonical, node)))
    return repr(node)


def short_hash(texts: Iterable[str]) -> str:
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:12]


def source_revision(sources: Iterable[str]) -> str:
    return short_hash(_canonical(ast.parse(source)) for source in sources)


class PackageSource:
    """A package's functions and constants, read without importing it.

    Its modules must reach each other by `from package.module import name`.
    """

    def __init__(self, package: str, folder: Path) -> None:
        # Both are keyed by module and name.
        self._definitions: dict[tuple[str, str], ast.stmt] = {}
        self._imports: dict[tuple[str, str], tuple[str, str]] = {}
        for file in sorted(folder.rglob("*.py")):
            parts = file.relative_to(folder).with_suffix("").parts
            module = ".".join([package, *parts]).removesuffix(".__init__")
            for statement in ast.parse(file.read_text(encoding="utf-8")).body:
                self._add(module, statement)

    def _add(self, module: str, statement: ast.stmt) -> None:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            self._definitions[module, statement.name] = statement
        elif isinstance(statement, ast.ImportFrom):
            for one in statement.names:
                self._imports[module, one.asname or one.name] = statement.module or "", one.name
        else:
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    self._definitions[module, node.id] = statement

    def closure_hash(self, function: str, without: Collection[str] = ()) -> str:
        """The hash of a function and of all that it reaches, except through the names `without`."""
        pending = [place for place in self._definitions if place[1] == function]
        if not pending:
            raise LookupError(f"no function is named {function}")
        reached: dict[tuple[str, str], ast.stmt] = {}
        while pending:
            place = pending.pop()
            if place in self._imports:
                pending.append(self._imports[place])
            elif place in self._definitions and place not in reached:
                reached[place] = self._definitions[place]
                used = {node.id for node in ast.walk(reached[place]) if isinstance(node, ast.Name)}
                pending += [(place[0], name) for name in used if name not in without]
        return short_hash(sorted(map(_canonical, reached.values())))
