"""Real LIBERO and robosuite as `.ci/simulators` installs them, and stand-ins built on those."""

import os
import shlex
from pathlib import Path

import pytest

HOME = Path(os.environ.get("ONEIRO_TEST_HOME") or Path.home() / ".cache" / "oneiro-tests")
STAND_INS = Path(__file__).with_name("stand_ins")
LIBERO_PYTHON = HOME / "simulators/libero/venv/bin/python"
ROBOSUITE_PYTHON = HOME / "robosuite/bin/python"
GYMS_PYTHON = HOME / "gyms/bin/python"


def interpreter_with(python, packages, script):
    """`python`, with the folder `packages` ahead of its own."""
    words = shlex.join(["env", "PYTHONDONTWRITEBYTECODE=", f"PYTHONPATH={packages}", str(python)])
    script.write_text(f'#!/bin/sh\nexec {words} "$@"\n')
    script.chmod(0o755)
    return script


@pytest.fixture(scope="module")
def libero():
    """Makes `libero/…` work, in this process and in those that it starts. Gives its interpreter."""
    if not (HOME / "simulators/libero/simulator.json").is_file():
        pytest.skip("needs LIBERO, which .ci/simulators installs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONEIRO_HOME", str(HOME))
        yield LIBERO_PYTHON


@pytest.fixture(scope="module")
def metaworld():
    """Makes `metaworld/…` work, as `libero` does."""
    if not (HOME / "simulators/metaworld/simulator.json").is_file():
        pytest.skip("needs Meta-World, which .ci/simulators installs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONEIRO_HOME", str(HOME))
        yield HOME / "simulators/metaworld/venv/bin/python"


@pytest.fixture(scope="session")
def robocasa_stand_in(tmp_path_factory):
    """A --python in which robocasa/OpenDrawer and /CloseFridge run, on real robosuite."""
    if not (HOME / "robosuite/installed").is_file():
        pytest.skip("needs robosuite, which .ci/simulators installs")
    script = tmp_path_factory.mktemp("robocasa") / "python"
    return interpreter_with(ROBOSUITE_PYTHON, STAND_INS / "robocasa_tasks", script)
