"""A round of `improve` does not train for more violations than the kept policy has."""

import json
from types import SimpleNamespace

import pytest
import torch

from oneiro.algorithms.grpo.settings import TrainSettings
from oneiro.core.files import write_document
from oneiro.core.records import to_plain
from oneiro.evaluation.results import BudgetCheck
from oneiro.evaluation.rounds import ImproveFolder, Round, RoundScore
from oneiro.pipeline.finetune import stages, tightening
from oneiro.pipeline.finetune.plan import FinetunePlan
from oneiro.pipeline.finetune.settings import FinetuneRecipe
from oneiro.pipeline.finetune.tightening import tightened
from oneiro.pipeline.simulator import SimulatorSource
from oneiro.pipeline.stage import RoundState
from oneiro.runs.folder import RUN_FILE, RunRecord

ASKED = TrainSettings(safety_budget=0.2, channel_budgets=("Bump=0.1",))


def measured(**rates):
    return {name: BudgetCheck("met", 1, rate, (0, 1), 50, None) for name, rate in rates.items()}


@pytest.mark.parametrize(
    ("kept", "least", "expected"),
    [
        ({}, {"any": 0.01}, (0.2, 0.1)),
        (measured(any=0.06, bump=0.3), {"any": 0.01, "bump": 0.01}, (0.06, 0.1)),
        (measured(any=0.06, bump=0), {"any": 0.08, "bump": 0.03}, (0.08, 0.03)),
        (measured(any=0.06, bump=0), {"any": 0.5}, (0.2, 0.02)),
    ],
)
def test_a_budget_falls_to_the_kept_rate_as_far_as_the_world_resolves(kept, least, expected):
    assert tuple(tightened(ASKED, kept, least).budgets.values()) == expected


def test_training_that_has_begun_keeps_its_budget(tmp_path, dot_world, monkeypatch):
    run, said, trained_for = ImproveFolder(tmp_path), [], []
    first = Round(
        number=1, recorded_episodes=1, real_episodes=1, measured=RoundScore(1, (0, 1), 50),
        safety_budgets=measured(any=0.15), safety_budgets_before=measured(any=0.06), reason="",
    )  # fmt: skip
    write_document(run.round(1).record, "round", first)
    old = json.loads(run.round(1).record.read_text())
    del old["training_budgets"]
    run.round(1).record.write_text(json.dumps(old))
    tables = SimpleNamespace(train=ASKED, demonstrations=None)
    plan = FinetunePlan(
        settings=FinetuneRecipe(), tables=tables, env=None, policy=tmp_path, policy_is_tiny=True,
        recorded=(1, 1), inputs={"policy": ""}, pretrained=None, safety=ASKED,
    )  # fmt: skip
    monkeypatch.setattr(stages, "checked_budgets", lambda *_: None)
    monkeypatch.setattr(tightening, "least_budgets", lambda *_: {"any": 0.01})
    monkeypatch.setattr(stages, "make_plan", lambda s, _: SimpleNamespace(given=s, warnings=()))
    monkeypatch.setattr(stages, "train", lambda p, *_, **__: trained_for.append(p.given.budgets))
    monitor = SimpleNamespace(info=said.append, stage=said.append, warn_each=said.extend)
    state = RoundState(plan, SimulatorSource(), run, torch.device("cpu"), 1, monitor, 2, dot_world)

    stages.train_policy(state)
    assert "at most 6 % of episodes with any violation" in said[0]
    begun = RunRecord(to_plain(ASKED), {}, "CPU", {})
    write_document(run.round(2).train.path / RUN_FILE, "run", begun)
    stages.train_policy(state)
    assert trained_for == [{"any": 0.06, "Bump": 0.1}, ASKED.budgets]
