"""A small run of the default method, with the real encoder and a real simulator."""

import pytest

pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")

SMALL = """
budget = 400
[eval]
episodes = 80
videos = 0
[residual]
fit = { steps = 600, batch = 128 }
train = { iterations = 400, batch = 128 }
"""


@pytest.mark.slow
@pytest.mark.usefixtures("dinov2")
def test_it_learns_on_tabletop(oneiro, starter, tmp_path):
    (recipe := tmp_path / "small.toml").write_text(SMALL)
    given = "--env", "tabletop", "--policy", starter / "baseline", "--workers", 1
    found = oneiro("improve", recipe, *given, "--out", tmp_path / "run")
    last = found["rounds"][-1]
    assert (found["promoted"], last["audit"]) == (True, "trusted")
    assert last["measured"]["success"] > last["measured_before"]["success"] + 0.15
    assert last["imagined"]["success"] < 0.97
