"""A small run of the default method, with the real encoder."""

import pytest
from reaching import write_base, write_recipe


@pytest.mark.slow
@pytest.mark.usefixtures("dinov2", "reach")
def test_it_learns_from_the_default_encoders_features(oneiro, tmp_path):
    recipe = write_recipe(tmp_path / "small.toml", budget=180, scenes=40, steps=150)
    given = "--env", "reach/open", "--policy", write_base(tmp_path / "base"), "--cameras", "top"
    found = oneiro(
        "improve", recipe, *given, "--rounds", 2, "--out", tmp_path / "run", "--workers", 1
    )
    last = found["rounds"][-1]
    assert (found["promoted"], last["audit"]) == (True, "trusted")
    assert last["measured"]["success"] > last["measured_before"]["success"] + 0.25
    assert last["imagined"]["success"] < 0.97
