"""Kernel revisions: a hash of what source code does, blind to layout, comments and docstrings."""

import ast
import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from moetune.spec import Config, Shape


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


def source_revision(sources: Iterable[str]) -> str:
    text = "".join(_canonical(ast.parse(source)) for source in sources)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


@cache
def native_revision(shape: Shape | None = None, config: Config | None = None) -> str:
    """The revision of the device code in this installation. Needs neither torch nor Triton."""
    files = sorted((Path(__file__).parents[2] / "kernels" / "jit").glob("*.py"))
    return source_revision(file.read_text(encoding="utf-8") for file in files)
