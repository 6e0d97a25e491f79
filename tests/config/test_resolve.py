"""The order in which settings are resolved, and how bad ones are refused."""

from pathlib import Path

import numpy as np
import pytest

from oneiro.algorithms.fitting.settings import DistillSettings
from oneiro.algorithms.grpo.settings import GrpoSettings, TrainSettings
from oneiro.config import recipes
from oneiro.config.resolve import resolve_settings
from oneiro.core.errors import OneiroError


def test_each_layer_overrides_those_before_it(tmp_path):
    (recipe := tmp_path / "my.toml").write_text("[grpo]\nepochs = 30\nminibatches = 30")

    def defaults(table):
        assert (table["policy"], table["grpo"]["epochs"]) == ("mine", 30)
        return {"grpo": dict.fromkeys(["groups", "group_size", "epochs", "minibatches"], 10)}

    settings = resolve_settings(
        TrainSettings,
        "train",
        defaults=defaults,
        stored={"grpo": dict.fromkeys(["group_size", "epochs", "minibatches"], 20)},
        recipe=recipe,
        overrides={"policy": Path("mine"), "grpo.minibatches": 40},
    )
    assert settings.grpo == GrpoSettings(groups=10, group_size=20, epochs=30, minibatches=40)


def test_a_pinned_setting_overrides_a_shipped_recipe_but_not_the_users(tmp_path, monkeypatch):
    monkeypatch.setattr(recipes, "SHIPPED", tmp_path / "shipped")
    (tmp_path / "shipped/train").mkdir(parents=True)
    for name in ("shipped/train/ours.toml", "mine.toml"):
        (tmp_path / name).write_text("seed = 2")
    seeds = [
        resolve_settings(TrainSettings, "train", recipe=recipe, pinned={"seed": 1}).seed
        for recipe in ("ours", tmp_path / "mine.toml")
    ]
    assert seeds == [1, 2]


def test_overrides_may_be_given_as_python_values():
    given = {"grpo": {"rate": np.float32(0.5)}, "grpo.decay": (1, 2), "channel_budgets": "bump=0.1"}
    settings = resolve_settings(TrainSettings, "train", overrides=given)
    assert settings.grpo == GrpoSettings(rate=0.5, decay=(1, 2))
    assert settings.channel_budgets == ("bump=0.1",)
    assert resolve_settings(TrainSettings, "train", overrides=vars(settings)) == settings


def test_a_table_that_is_given_in_part_keeps_its_fields_default():
    stage = resolve_settings(DistillSettings, "distill", overrides={"dynamics_fit.steps": 3})
    assert vars(stage.dynamics_fit) == vars(DistillSettings().dynamics_fit) | {"steps": 3}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"sed": 1}, "unknown key 'sed'. Did you mean 'seed'?"),
        ({"seed": "one"}, "'seed' is 'one', but must be a whole number."),
        ({"grpo.rate": -1}, "grpo.rate is -1.0, but must be above 0."),
        (
            {"protocol.published": [0.5, 2]},
            "protocol.published holds 2.0, but must be from 0 to 1.",
        ),
    ],
)
def test_a_bad_override_names_its_key_and_does_not_blame_the_recipe(tmp_path, given, expected):
    (recipe := tmp_path / "my.toml").write_text("iterations = 3")
    with pytest.raises(OneiroError) as refusal:
        resolve_settings(TrainSettings, "train", recipe=recipe, overrides=given)
    assert str(refusal.value) == expected
