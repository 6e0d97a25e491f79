"""Small policies of five types in the real lerobot, which one process runs for all of these."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
from places import SUPPORT
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.slow

CAMERAS = {"act": ["wrist", "front"], "diffusion": ["front", "wrist"], "vqbet": ["wrist"]}
VLAS, ONE = ("pi05", "smolvla"), ("--workers", 1)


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
    for kind in VLAS:
        lerobot("create_vla", folder=root / kind, kind=kind)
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
    [("act", 10), ("diffusion", 1), *((kind, None) for kind in (*CAMERAS, *VLAS))],
)
def test_a_batch_of_chunks_is_what_select_action_gives_each_episode(lerobot, folders, kind, chunk):
    seen = lerobot("both_sides", folder=folders / kind, chunk=chunk)
    ours = np.array(seen["ours"])
    np.testing.assert_allclose(ours, seen["theirs"], atol=1e-4, rtol=0)
    assert abs(ours[0] - ours[1]).max() > 1e-3
    assert (abs(ours - seen["without_history"]).max() > 2e-4) == (kind in ("diffusion", "vqbet"))
    assert seen["batched"] == (kind != "vqbet")


def test_temporal_ensembling_averages_the_plans_of_each_episode_alone(lerobot, tmp_path):
    settings = {"temporal_ensemble_coeff": 0.3, "n_action_steps": 1}
    lerobot("create", folder=tmp_path, kind="act", cameras=["front"], settings=settings)
    seen = lerobot("ensembled", folder=tmp_path)
    for way, lengths in (("local", (5, 13)), ("served", (13, 5))):
        for ours, theirs, length in zip(seen[way], seen["theirs"], lengths, strict=True):
            np.testing.assert_allclose(ours, theirs[:length], atol=1e-4, rtol=0)
    assert "within a session" in seen["without_session"]


def test_a_caller_who_leaves_out_the_history_is_told(lerobot, folders):
    assert "3 consecutive steps" in lerobot("without_earlier", folder=folders / "diffusion")


@pytest.mark.parametrize(
    ("kind", "name", "value", "words"),
    [
        ("act", "model.action_head.bias", None, "model.action_head.bias"),
        ("act", "model.action_head.bias", torch.full((4,), torch.nan), "bias holds NaN"),
        # LeRobot's loader of pi0.5 prints its error, and returns what it has.
        ("pi05", "model.action_out_proj.bias", None, "action_out_proj.bias is missing"),
        ("pi05", "model.action_out_proj.bias", torch.ones(3), "bias was not loaded"),
        ("pi05", "model.other", torch.ones(3), "other is surplus"),
    ],
)
def test_weights_that_do_not_fit_are_refused(lerobot, folders, tmp_path, kind, name, value, words):
    folder = shutil.copytree(folders / kind, tmp_path / kind)
    tensors = load_file(folders / kind / "model.safetensors") | {name: value}
    save_file({n: t for n, t in tensors.items() if t is not None}, folder / "model.safetensors")
    answer = lerobot("oneiro", words=["eval", "tabletop", "--policy", folder, *ONE])
    assert words in answer["refused"]


def test_an_unknown_type_is_named(lerobot, folders, tmp_path):
    path = shutil.copytree(folders / "act", tmp_path / "other") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"type": "mine"}))
    answer = lerobot("oneiro", words=["eval", "tabletop", "--policy", path.parent, *ONE])
    assert "'mine', which this LeRobot does not know" in answer["refused"]
