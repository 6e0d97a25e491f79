"""The wheel, the extras and the Dockerfile."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from manual import PAGES, ROOT, shell_lines, text_of

from oneiro.core.errors import OneiroError, install_advice, needing_extra

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = set(PROJECT["optional-dependencies"])


@pytest.mark.slow
def test_a_wheel_holds_every_file_of_the_package(tmp_path):
    # An editable install's list of sources would make up for what pyproject.toml leaves out.
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info", ".*")
    source = shutil.copytree(ROOT / "src", tmp_path / "src", ignore=leftovers)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    files = {p.relative_to(source).as_posix() for p in source.rglob("*") if p.is_file()}
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    done = subprocess.run([sys.executable, "-c", build], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == files


def test_a_missing_extra_names_the_cause_and_this_interpreters_pip(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my robots/bin/python")
    with pytest.raises(OneiroError) as refusal, needing_extra("LoRA", "peft", "vla"):
        import a_package_that_peft_needs  # noqa: F401
    assert "a_package_that_peft_needs" in str(refusal.value)
    command = shlex.split(str(refusal.value).split("`")[1])
    assert command == ["/my robots/bin/python", "-m", "pip", "install", "oneiro[vla]"]


@pytest.mark.parametrize("extra", sorted(EXTRAS - {"dev"}))
@pytest.mark.parametrize("version", [(3, 11), (3, 12)])
def test_an_extra_is_offered_only_to_a_python_for_which_it_installs_something(
    monkeypatch, extra, version
):
    is_empty = version < (3, 12) and all(
        "python_version >= '3.12'" in line for line in PROJECT["optional-dependencies"][extra]
    )
    with monkeypatch.context() as patched:
        patched.setattr(sys, "version_info", version)
        advice = install_advice(extra)
    assert (sys.executable in advice, "Python 3.12" in advice) == (not is_empty, is_empty)


def test_the_errors_and_the_manual_name_the_extras_that_exist():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("src/**/*.py"))
    assert set(re.findall(r'with needing_extra\(.*"(\w+)"\):', source)) == EXTRAS - {"dev"}
    table = text_of("install.md").partition("## Extras")[2]
    assert set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == EXTRAS


def test_the_dockerfile_runs_the_readmes_commands():
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    steps = dict(line.split(" ", 1) for line in lines if line[:1].isupper())
    program, *targets = json.loads(steps["CMD"])
    assert [[program, target] for target in targets] == shell_lines(PAGES[0])[: len(targets)]
    assert steps["FROM"].startswith(f"python:{PROJECT['requires-python'].removeprefix('>=')}")
