"""What a policy is trained with is what it keeps: its chunk, and a begun run's safety budget."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from scenes import SPEC

from oneiro.api.train import TrainOptions, grpo_settings
from oneiro.core.files import write_document
from oneiro.core.vla import VlaOptions
from oneiro.policies.config import PolicyConfig
from oneiro.rollout.pairing import paced_options
from oneiro.runs.folder import RUN_FILE, RunRecord


@pytest.mark.parametrize(
    ("architecture", "own", "stride", "robot_chunk", "given", "expected"),
    [
        ("pi05", 8, 1, None, None, None),
        ("pi05", 10, 1, None, None, 8),
        ("smolvla", 50, 1, None, None, 8),
        ("pi05", 8, 3, None, None, 24),
        ("pi05", 8, 3, 50, None, 48),
        ("smolvla", 48, 3, 48, None, None),
        ("smolvla", 12, 3, 48, 12, 12),
    ],
)
def test_a_flow_policy_takes_the_chunk_that_the_world_runs(
    architecture, own, stride, robot_chunk, given, expected
):
    config = PolicyConfig(architecture, SPEC, vla=VlaOptions(chunk=own, horizon=50))
    world = SimpleNamespace(spec=replace(SPEC, frame_stride=stride), robot_chunk=robot_chunk)
    found = paced_options(SimpleNamespace(config=config), VlaOptions(chunk=given), world, "It")
    assert found.chunk == expected


def test_a_run_keeps_its_safety_budget_after_a_shipped_recipe_was_retuned(tmp_path):
    write_document(tmp_path / RUN_FILE, "run", RunRecord({"safety_budget": 0.375}, {}, "CPU", {}))
    resumed, new = (
        grpo_settings(TrainOptions(recipe="demo-safe", out=tmp_path, resume=resume), {})
        for resume in (True, False)
    )
    assert resumed.safety_budget == 0.375 > new.safety_budget
