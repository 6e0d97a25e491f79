"""The rehearsal of docs/real-arm.md, at a size that shows only that its steps fit together."""

import json
import os
import subprocess

import pytest
from places import ROOT

from oneiro.data.dataset import Dataset
from oneiro.data.recorded_proposals import has_proposals
from oneiro.world_model.latent.config import read_latent_config

TINY = """
--budget 22 --rounds 1 --eval.episodes 6 --robot.episode-seconds 0.8 --workers 1
--residual.fit.steps 3 --residual.fit.critic-steps 3 --residual.train.iterations 3
"""


@pytest.mark.slow
def test_the_guide_leads_from_demonstrations_to_a_verdict(lerobot_python, tiny_encoder, tmp_path):
    sizes = "--seeds", "1", "--demonstrations", "4", "--steps", "2", "--scenes", "2", "--no-cloning"
    command = lerobot_python, ROOT / "benchmarks/rehearsal.py", "--out", tmp_path, *sizes
    variables = os.environ | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    flags = f"--flags={TINY} --encoder {tiny_encoder}"
    ran = subprocess.run([*command, flags], env=variables, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr + (tmp_path / "log").read_text()[-3000:]

    folder = tmp_path / "act/seed-1"
    result = json.loads((folder / "result.json").read_text())
    assert (result["improve"]["status"], result["improve"]["promoted"]) == ("finished", False)
    assert list(result["measured"]) == ["base", "unpromoted"]
    assert "Missed: the base is not 25 to 60 %; it gained under 20 points." in ran.stdout
    rollouts = Dataset(folder / "run/recordings/1/rollouts")
    assert (len(rollouts), len(rollouts.tasks), has_proposals(rollouts)) == (10, 2, True)
    assert len(list(rollouts.root.glob("videos/*/*/*.mp4"))) >= 2
    size = read_latent_config(folder / "run/rounds/1/world").size
    assert size.filmed
