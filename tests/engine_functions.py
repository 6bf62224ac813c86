"""Runs single functions of the engines' sources, without importing the engines."""

import ast
import math
import os
import re
from functools import cache
from pathlib import Path
from unittest.mock import MagicMock

import pytest

SOURCES = Path(os.environ.get("ENGINE_SOURCES", ""))
needs_sources = pytest.mark.skipif(
    "ENGINE_SOURCES" not in os.environ,
    reason="set ENGINE_SOURCES to a folder holding the vllm 0.35.0 and sglang 1.0.1 packages",
)


@cache
def definitions(path):
    found = {}
    for node in ast.walk(ast.parse((SOURCES / path).read_text())):
        if isinstance(node, ast.FunctionDef):
            node.decorator_list = []
            node.body = [line for line in node.body if not isinstance(line, ast.ImportFrom)]
            found[node.name] = node  # of two with one name, the later
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            found[node.target.id] = node
    return found


@cache
def compiled(path, name):
    tree = ast.parse("from __future__ import annotations")
    tree.body.append(definitions(path)[name])
    return compile(tree, path, "exec")


def theirs(path, name, **scope):
    """What the name means in this file of an engine, where its globals are `scope`."""
    scope = {"re": re, "math": math, "torch": MagicMock(), "logger": MagicMock()} | scope
    exec(compiled(path, name), scope)
    return scope[name]
