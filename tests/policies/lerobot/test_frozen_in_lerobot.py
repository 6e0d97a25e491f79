"""ACT, Diffusion Policy and VQ-BeT in the real lerobot, which one process runs for all of these."""

import json
import os
import subprocess

import numpy as np
import pytest
from places import SUPPORT

pytestmark = pytest.mark.slow

CAMERAS = {"act": ["wrist", "front"], "diffusion": ["front", "wrist"], "vqbet": ["wrist"]}


@pytest.fixture(scope="module")
def lerobot(lerobot_python, tmp_path_factory):
    home = tmp_path_factory.mktemp("lerobot_home")
    with (
        (home / "log").open("w") as log,
        subprocess.Popen(
            [lerobot_python, SUPPORT / "frozen_user.py"],
            env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(home)},
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True,
        ) as process,
    ):  # fmt: skip

        def call(name, **arguments):
            print(json.dumps([name, arguments], default=str), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline() or "{}")
            assert "result" in answer, answer.get("error") or (home / "log").read_text()
            return answer["result"]

        yield call


@pytest.fixture(scope="module")
def folders(lerobot, tmp_path_factory):
    root = tmp_path_factory.mktemp("policies")
    for kind, cameras in CAMERAS.items():
        lerobot("create", folder=root / kind, kind=kind, cameras=cameras, settings={})
    return root


@pytest.fixture(scope="module")
def run(lerobot):
    def run(*words):
        answer = lerobot("oneiro", words=words)
        assert "refused" not in answer, answer["refused"]
        return answer

    return run


@pytest.mark.parametrize(
    ("kind", "chunk"),
    [("act", None), ("act", 10), ("diffusion", None), ("diffusion", 1), ("vqbet", None)],
)
def test_a_batch_of_chunks_is_what_select_action_gives_each_episode(lerobot, folders, kind, chunk):
    seen = lerobot("both_sides", folder=folders / kind, chunk=chunk)
    ours = np.array(seen["ours"])
    np.testing.assert_allclose(ours, seen["theirs"], atol=1e-4)
    assert abs(ours[0] - ours[1]).max() > 1e-3
    assert (abs(ours - seen["without_history"]).max() > 2e-4) == (kind != "act")
    assert seen["batched"] == (kind != "vqbet")


def test_eval_and_inspect_take_an_act(run, folders):
    facts = run("inspect", folders / "act")
    assert (facts["type"], facts["chunk"], facts["cameras"]) == ("act", 8, CAMERAS["act"])
    assert (
        run("eval", "tabletop", "--policy", folders / "act", "--episodes", 2, "--workers", 1)[
            "episodes"
        ]
        == 2
    )
