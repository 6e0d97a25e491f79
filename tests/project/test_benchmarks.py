"""No test runs the benchmarks whole, so a renamed import would go unseen."""

import ast
from importlib import import_module

import pytest
from places import ROOT


@pytest.mark.parametrize("script", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda path: path.stem)
def test_what_a_benchmark_imports_from_oneiro_exists(script):
    for node in ast.walk(ast.parse(script.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("oneiro"):
            __import__(node.module, fromlist=[alias.name for alias in node.names])
            module = import_module(node.module)
            assert [alias.name for alias in node.names if not hasattr(module, alias.name)] == []
