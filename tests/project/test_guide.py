"""The commands of docs/own-data.md, as they are written there, with flags that make them small."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from places import ROOT

from oneiro.core.files import fingerprint
from oneiro.data.dataset import Dataset

pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")

GUIDE = (ROOT / "docs/own-data.md").read_text()
STAGES = ("codec", "dynamics", "head")
SMALL = {
    "fit": " ".join(f"--{part}-fit.steps 2 --{part}-fit.batch 16" for part in STAGES)
    + " --videos 1",
    "audit": "--videos 1",
    "train": "--ignore-audit --iterations 2 --grpo.groups 2 --grpo.group-size 2 --eval.episodes 2",
    "eval": "--episodes 4 --videos 1",
    "improve": "--rounds 1 --budget 26",
}
SMALL_ROUNDS = """
dynamics_fit = { steps = 2, batch = 16 }
head_fit = { steps = 2, batch = 16 }
videos = 1

[audit]
videos = 1

[train]
ignore_audit = true
iterations = 2
grpo = { groups = 2, group_size = 2 }
eval = { episodes = 2 }

[eval]
episodes = 8
videos = 1
"""


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


@pytest.mark.slow
def test_the_guide_leads_from_a_lerobot_dataset_to_an_exported_policy(
    oneiro, starter, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(starter / "baseline", "policy")
    recording = "--policy", "policy", "--episodes", 20, "--cameras", "front", "--out", "episodes"
    oneiro("collect", "tabletop", *recording, "--workers", 1)
    Path("episodes/meta/oneiro.json").unlink()  # As another tool would have written it.
    Path("rounds.toml").write_text(blocks("toml")[0] + SMALL_ROUNDS)

    results = []
    for line in "".join(blocks("sh")).splitlines():
        program, command, *rest = shlex.split(line)
        assert program == "oneiro"
        results.append(oneiro(command, *rest, *SMALL.get(command, "").split()))

    assert fingerprint(Path("exported")) == fingerprint(Path("run/policy"))
    assert oneiro("inspect", "exported")["architecture"] == "mini"
    assert [found["verdict"] for found in results[-1]["rounds"]] == ["inconclusive"]
    assert len(Dataset(Path("rounds/rounds/1/episodes"))) == 10
