"""`audit`, on the starter world and on spoilt copies of it."""

import json
import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scenes import SPOILERS, dot_episode, spoil, write_dataset

from oneiro.evaluation.audits.criteria import FrameError, find_faults
from oneiro.evaluation.audits.evidence import stored_audit

SHARP = [FrameError(8, imagined=5.0, frozen=20.0)]


def flags(true, false):
    return [True] * true + [False] * false


@pytest.mark.parametrize(
    ("false", "missed", "follows", "errors", "faults", "gaps"),
    [
        (flags(15, 85), flags(7, 13), flags(80, 20), SHARP, 0, 0),
        (flags(16, 84), flags(0, 20), flags(100, 0), SHARP, 1, 0),
        (flags(0, 100), flags(8, 12), flags(79, 21), SHARP, 2, 0),
        (flags(0, 100), flags(0, 20), flags(100, 0), [FrameError(8, 20.0, 20.0)], 1, 0),
        (flags(0, 29), flags(0, 19), flags(48, 0), SHARP, 0, 2),
        (flags(2, 4), flags(0, 20), flags(30, 0), SHARP, 0, 1),
        (flags(6, 0), flags(0, 20), flags(30, 0), SHARP, 1, 0),
        ([], [], [], [], 0, 3),
    ],
)
def test_what_earns_trust(false, missed, follows, errors, faults, gaps):
    assert tuple(map(len, find_faults(false, missed, follows, errors))) == (faults, gaps)


@given(*[st.lists(st.booleans(), max_size=24)] * 3)
def test_a_few_episodes_never_earn_trust(false, missed, follows):
    assert any(find_faults(false, missed, follows, SHARP))


def test_the_shipped_audit_is_of_the_shipped_weights(starter):
    assert stored_audit(starter / "world").trusted


@pytest.fixture(scope="module")
def fresh(oneiro, starter, tmp_path_factory):
    pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")
    out = tmp_path_factory.mktemp("fresh") / "episodes"
    flags = "--episodes", 90, "--seed", 77, "--cameras", "front", "--frames", "png", "--workers", 1
    oneiro("collect", "tabletop", "--policy", starter / "baseline", "--out", out, *flags)
    return out


@pytest.fixture
def world(starter, tmp_path):
    return shutil.copytree(starter / "world", tmp_path / "world", ignore=lambda *_: ["audit.json"])


def dry_run(starter, world):
    inputs = "--policy", starter / "baseline", "--world", world
    return "train", *inputs, "--out", world.with_name("run"), "--dry-run"


@pytest.mark.slow
def test_the_starter_world_is_trusted_and_train_stops_warning(
    oneiro, starter, world, fresh, tmp_path
):
    oneiro(*dry_run(starter, world))
    assert "has not been audited" in oneiro.err
    found = oneiro(
        "audit", world, fresh, "--out", tmp_path / "audit", "--videos", 2, "--workers", 1
    )
    assert (found["trusted"], found["episodes"]) == (True, 90)
    low, high = found["false_success_interval"]
    assert low <= found["false_success"] <= min(high, 0.15)
    assert [error["steps"] for error in found["picture_error"]] == [8, 16, 32, 64]
    assert found["videos"] == [str(path) for path in sorted(tmp_path.glob("audit/videos/*"))]
    assert len(found["videos"]) == 4  # Two of them are of violations.
    oneiro(*dry_run(starter, world))
    assert oneiro.err == ""

    few = oneiro("audit", world, fresh, "--episodes", 8, "--workers", 1)
    assert (few["trusted"], few["episodes"]) == (True, 90)
    assert oneiro("inspect", world)["audit"]["trusted"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("ignores actions", "another's actions"),
        ("pays for failures", "imagines success in"),
        ("never pays", "imagines failure in"),
    ],
)
def test_a_spoilt_world_fails_and_train_refuses_it(oneiro, starter, world, fresh, fault, reason):
    file, change = SPOILERS[fault]
    spoil(world / file, change)
    found = oneiro("audit", world, fresh, "--episodes", 40, "--workers", 1)
    assert (found["trusted"], found["failed"]) == (False, True)
    assert reason in oneiro.refuses(*dry_run(starter, world))
    oneiro(*dry_run(starter, world), "--ignore-audit")
    assert "failed its audit" in oneiro.err
    shutil.copyfile(starter / "world" / file, world / file)
    oneiro(*dry_run(starter, world))
    assert "has not been audited" in oneiro.err


@pytest.mark.slow
def test_the_scenes_that_a_world_was_fitted_to_do_not_count(oneiro, starter, world, tmp_path):
    pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")
    flags = "--episodes", 10, "--seed", 930_000, "--out", tmp_path / "own", "--workers", 1
    oneiro("collect", "tabletop", "--policy", starter / "baseline", *flags)
    found = oneiro("audit", world, tmp_path / "own", "--workers", 1)
    assert (found["trusted"], found["episodes"], found["episodes_trained_on"]) == (False, 0, 10)


def test_training_episodes_are_known_again_in_another_dataset(oneiro, dot_world, tmp_path):
    world = shutil.copytree(dot_world, tmp_path / "world")
    seen, new = dot_episode(3, 24), dot_episode(3, 24, push_at=9)
    mixed = write_dataset(
        tmp_path / "mixed", [new, seen, replace(new, actions=new.actions / 2)], video=True
    )
    found = oneiro("audit", world, mixed, "--workers", 1)
    assert (found["episodes"], found["episodes_trained_on"]) == (2, 1)

    config = json.loads((world / "world.json").read_text())
    del config["seen_episodes"]  # A world that kept no record.
    (world / "world.json").write_text(json.dumps(config))
    (world / "evidence.json").unlink()
    found = oneiro("audit", world, mixed, "--workers", 1)
    assert (found["trusted"], found["episodes"], found["false_success"]) == (False, 0, None)
    assert "left out" in found["reasons"][-1]
