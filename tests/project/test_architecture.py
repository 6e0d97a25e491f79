"""The architecture page, the import contract and the code say the same."""

import ast
import re
import sys
import tomllib

from places import ROOT

PACKAGE = ROOT / "src/oneiro"
PAGE = (ROOT / "docs/architecture.md").read_text("utf-8")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
CONTRACTS = {one["type"]: one for one in PROJECT["tool"]["importlinter"]["contracts"]}
SIMULATORS = {"mujoco", "OpenGL", "metaworld", "libero", "robosuite", "robocasa"}


def test_the_page_lists_the_layers_of_the_contract():
    (table,) = (block for block in PAGE.split("\n\n") if block.startswith("| Packages |"))
    rows = [re.findall(r"`(\w+)`", line.split("|")[1]) for line in table.splitlines()[2:]]
    assert [" | ".join(row) for row in rows] == CONTRACTS["layers"]["layers"]


def test_the_page_names_only_files_that_exist():
    named = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", PAGE)
    assert named
    assert [name for name in named if not (PACKAGE / name).exists()] == []


def test_every_library_is_kept_out_of_a_simulators_interpreter():
    imported = set()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    libraries = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    allowed = {"oneiro", "numpy", *SIMULATORS}
    assert libraries - allowed == set(CONTRACTS["forbidden"]["forbidden_modules"])
