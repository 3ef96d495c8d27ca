"""Imports inside `llmc.ops` point one way, counting those made lazily or for type checking."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import llmc

ROOT = Path(llmc.__file__).parents[1]


def imports():
    paths = (ROOT / "llmc" / "ops").rglob("*.py")
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in paths
    }

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                submodules = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in files else node.module for name in submodules)
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)

    return {name: set(imported(path)) for name, path in files.items()}


def test_there_is_no_circle():
    graph = imports()
    TopologicalSorter(graph).prepare()
    graph["llmc.ops.attention.decode"].add("llmc.ops.attention")  # which imports it lazily
    with pytest.raises(CycleError):
        TopologicalSorter(graph).prepare()
