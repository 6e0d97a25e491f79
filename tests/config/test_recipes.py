"""Settings: defaults, then a recipe, then flags."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oneiro import OneiroError
from oneiro.algorithms.grpo.settings import GrpoSettings, TrainSettings
from oneiro.core.records import from_plain, to_plain

RECIPE = 'policy = "baseline"\nworld = "world"\niterations = 7\nseed = 2\n[grpo]\ngroup_size = 4\n'


@pytest.fixture
def dry_run(starter, tmp_path):
    for name in ("baseline", "world"):
        shutil.copytree(starter / name, tmp_path / name)
    return "train", "--recipe", tmp_path / "my.toml", "--out", tmp_path / "run", "--dry-run"


@pytest.mark.parametrize(
    "content",
    [
        RECIPE.encode(),
        RECIPE.replace("\n", "\r\n").encode("utf-8-sig"),
        RECIPE.encode("utf-16"),
        RECIPE.replace("[grpo]\ngroup_size", "[GRPO]\nGroup-Size").encode(),
    ],
    ids=["clean", "windows", "utf-16", "case"],
)
def test_flags_beat_the_recipe_which_beats_the_defaults(oneiro, dry_run, tmp_path, content):
    (tmp_path / "my.toml").write_bytes(content)
    settings = oneiro(*dry_run, "--seed", 9)["settings"]
    assert (settings["seed"], settings["iterations"], settings["grpo"]["group_size"]) == (9, 7, 4)
    assert settings["grpo"]["groups"] == GrpoSettings().groups
    assert settings["starts"] == str(tmp_path / "world/starts")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("grops = 3", "unknown key 'grpo.grops'. Did you mean 'groups'?"),
        ('rate = "high"', "'grpo.rate' is 'high', but must be a number"),
        ("epochs = true", "must be a whole number"),
        ("rate = nan", "grpo.rate is nan"),
        ("decay = [9, 3]", "two rising iterations"),
        ("Group_Size = 8", "given twice"),
        ("rate = = 1", "line 7"),
    ],
)
def test_a_bad_recipe_names_its_file_and_key(oneiro, dry_run, tmp_path, line, expected):
    (tmp_path / "my.toml").write_text(RECIPE + line)
    message = oneiro.refuses(*dry_run)
    assert "my.toml" in message
    assert expected in message


@given(
    st.integers(0, 2**32 - 1), st.floats(1e-9, 1), st.integers(2, 64), st.text("ab/ é", min_size=1)
)
def test_settings_survive_being_stored(seed, rate, size, name):
    settings = TrainSettings(
        policy=Path(name), seed=seed, grpo=GrpoSettings(rate=rate, group_size=size)
    )
    assert from_plain(TrainSettings, to_plain(settings), "test") == settings


KEYS = st.sampled_from([*to_plain(TrainSettings()), *to_plain(GrpoSettings()), "ratio", "junk"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner))


@pytest.mark.slow
@given(st.dictionaries(KEYS, VALUES, max_size=2) | VALUES)
def test_any_table_gives_settings_or_an_error_that_names_the_file(table):
    try:
        outcome = type(from_plain(TrainSettings, table, "my.toml")).__name__
    except OneiroError as error:
        outcome = str(error)
    assert outcome.startswith(("TrainSettings", "my.toml: "))
