"""What OpenMP's threads do while they wait."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("given", "expected"), [({}, "PASSIVE"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE")]
)
def test_the_wait_is_passive_before_torch_loads_unless_the_user_chose(given, expected):
    code = "import os, sys, oneiro; print(os.environ['OMP_WAIT_POLICY'], 'torch' in sys.modules)"
    environ = {key: value for key, value in os.environ.items() if key != "OMP_WAIT_POLICY"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environ | given, text=True)
    assert printed.split() == [expected, "False"]
