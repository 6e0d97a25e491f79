import signal
import subprocess
import sys
import time

import numpy as np
import pytest

pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")

from oneiro.data import layout
from oneiro.data.dataset import Dataset
from oneiro.rollout import collect

COLLECT = ("collect", "tabletop", "--frames", "png", "--cameras", "front", "--seed", 5)


def episodes(root):
    dataset = Dataset(root)
    return list(dataset.stream(range(len(dataset))))


def assert_same(first, second):
    assert len(first) == len(second)
    for a, b in zip(first, second, strict=True):
        assert (a.scene, a.replay) == (b.scene, b.replay)
        for field in ("frames", "actions", "states", "success", "violations"):
            np.testing.assert_array_equal(getattr(a, field), getattr(b, field))


@pytest.mark.slow
def test_by_default_both_cameras_are_recorded_as_video(oneiro, tmp_path):
    oneiro("collect", "tabletop", "--policy", "expert", "--episodes", 2, "--out", tmp_path / "d")
    found = oneiro("inspect", tmp_path / "d")
    assert (found["episodes"], found["action_dim"], found["success"]) == (2, 4, 1.0)
    assert found["cameras"] == ["observation.images.front", "observation.images.wrist"]
    assert len(list(tmp_path.glob("d/videos/*/*/*.mp4"))) == 2


@pytest.mark.slow
def test_an_episode_depends_on_neither_workers_nor_its_neighbours(oneiro, starter, tmp_path):
    flags = *COLLECT, "--policy", starter / "baseline", "--noise", 0.05, "--replays", 1
    oneiro(*flags, "--episodes", 9, "--workers", 1, "--out", tmp_path / "one")
    oneiro(*flags, "--episodes", 5, "--workers", 3, "--out", tmp_path / "three")
    fewer = episodes(tmp_path / "three")
    assert_same(episodes(tmp_path / "one")[: len(fewer)], fewer)


@pytest.mark.slow
def test_large_episodes_get_files_of_their_own_with_their_replays(oneiro, tmp_path, monkeypatch):
    flags = *COLLECT, "--policy", "expert", "--episodes", 3, "--replays", 1, "--workers", 2
    oneiro(*flags, "--out", tmp_path / "together")
    monkeypatch.setattr(collect, "PIXELS_PER_FILE", 1)
    oneiro(*flags, "--out", tmp_path / "apart")
    for name, files in (("together", 1), ("apart", 3)):
        assert len(list(tmp_path.glob(f"{name}/data/*/*.parquet"))) == files
    assert_same(episodes(tmp_path / "together"), episodes(tmp_path / "apart"))


@pytest.mark.slow
def test_videos_are_cut_into_the_same_files_by_any_workers(oneiro, tmp_path, monkeypatch):
    monkeypatch.setattr(collect, "PIXELS_PER_FILE", 2**20)
    flags = "collect", "tabletop", "--cameras", "front", "--policy", "expert", "--episodes", 24
    for workers in (1, 3):
        oneiro(*flags, "--workers", workers, "--out", tmp_path / str(workers))
    assert len(list(tmp_path.glob("1/videos/*/*/*.mp4"))) > 2
    assert_same(episodes(tmp_path / "1"), episodes(tmp_path / "3"))


@pytest.mark.slow
def test_replays_repeat_a_success_with_one_offset_for_each_chunk(oneiro, tmp_path):
    flags = "--policy", "expert", "--episodes", 6, "--replays", 2, "--replay-noise", 0.15
    oneiro(*COLLECT, *flags, "--out", tmp_path, "--workers", 1)
    found = episodes(tmp_path)
    assert [episode.replay for episode in found] == [False, True, True] * 6
    original, replay, other = found[:3]
    np.testing.assert_array_equal(original.frames[0], replay.frames[0])
    offsets = replay.actions[:8, 1] - original.actions[:8, 1]
    unclipped = offsets[np.abs(replay.actions[:8, 1]) < 1]
    assert np.ptp(unclipped) < 1e-6 < abs(unclipped[0])
    assert not np.array_equal(replay.actions[:8], other.actions[:8])
    assert {episode.succeeded for episode in found if episode.replay} == {True, False}


@pytest.mark.slow
def test_a_late_replay_is_exact_until_a_chunk_before_the_success(oneiro, tmp_path):
    flags = "--policy", "expert", "--episodes", 1, "--replays", 16, "--late-replays"
    oneiro(*COLLECT, *flags, "--step-noise", 0.01, "--out", tmp_path, "--workers", 1)
    original, *replays = episodes(tmp_path)
    partings = set()
    for replay in replays:
        step = int((replay.actions[:24] != original.actions[:24]).any(axis=1).argmax())
        np.testing.assert_array_equal(replay.frames[: step + 1], original.frames[: step + 1])
        partings.add(step)
    assert partings == set(range(0, original.success.argmax() // 8 * 8, 8))


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_collection_keeps_its_episodes_and_resumes(oneiro, tmp_path, stop):
    flags = *COLLECT, "--policy", "expert", "--noise", 0.1, "--workers", 2
    out = tmp_path / "stopped"
    words = [sys.executable, "-m", "oneiro", *flags, "--episodes", 5000, "--out", out]
    line = list(map(str, words))
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        while not (out / layout.INFO).exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]  # Ends only when the workers have too.
    kept = oneiro("inspect", out)["episodes"]
    assert 0 < kept < 5000
    oneiro(*flags, "--episodes", kept + 3, "--out", out, "--resume")
    oneiro(*flags, "--episodes", kept + 3, "--out", tmp_path / "whole")
    assert_same(episodes(out), episodes(tmp_path / "whole"))


def test_existing_output_is_safe(oneiro, tmp_path):
    flags = *COLLECT, "--policy", "expert", "--episodes", 1, "--workers", 1
    oneiro(*flags, "--out", tmp_path / "data")
    assert "--overwrite" in oneiro.refuses(*flags, "--out", tmp_path / "data")
    message = oneiro.refuses(*flags, "--out", tmp_path / "data", "--resume", "--noise", 0.3)
    assert "noise: [0.0] against [0.3]" in message
    (tmp_path / "notes.txt").write_text("mine")
    assert "not this command's output" in oneiro.refuses(*flags, "--out", tmp_path, "--overwrite")
    assert (tmp_path / "notes.txt").exists()
    assert oneiro("inspect", tmp_path / "data")["episodes"] == 1


def test_overwriting_waits_for_new_episodes(oneiro, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    flags = *COLLECT, "--policy", "expert", "--workers", 1, "--out", tmp_path, "--overwrite"
    oneiro(*flags, "--episodes", 2)
    with monkeypatch.context() as patch:
        patch.setattr("oneiro.rollout.collect.play_families", interrupt)
        assert oneiro.call(*flags, "--episodes", 1) == 130
    assert oneiro("inspect", tmp_path)["episodes"] == 2
    assert oneiro(*flags, "--episodes", 1)["episodes"] == 1


@pytest.mark.slow
def test_a_limit_counts_replays_and_holds_across_a_resume(oneiro, tmp_path):
    flags = *COLLECT, "--policy", "expert", "--episodes", 50, "--replays", 2, "--workers", 1
    oneiro(*flags, "--limit", 7, "--out", tmp_path)
    assert [episode.replay for episode in episodes(tmp_path)] == [False, True, True] * 2 + [False]
    oneiro(*flags, "--limit", 7, "--out", tmp_path, "--resume")
    assert len(Dataset(tmp_path)) == 7
    oneiro(*flags, "--limit", 9, "--out", tmp_path, "--resume")
    assert len(Dataset(tmp_path)) == 9


def test_a_folder_with_only_a_killed_write_in_it_is_taken_as_empty(oneiro, tmp_path):
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta/.info.json.partial").write_text("{")
    oneiro(*COLLECT, "--policy", "expert", "--episodes", 1, "--workers", 1, "--out", tmp_path)
    assert len(Dataset(tmp_path)) == 1


@pytest.mark.slow
def test_a_detour_leaves_an_unsafe_episode_shortly_before_its_violation(oneiro, tmp_path):
    flags = "--policy", "expert", "--episodes", 8, "--noise", 0.2, 0.2, 0.7, 0, "--detours", 2
    oneiro(*COLLECT, *flags, "--detour-noise", 0.05, "--out", tmp_path, "--workers", 1)
    found, avoided = episodes(tmp_path), []
    for original in (episode for episode in found if not episode.replay):
        detours = [e for e in found if e.replay and e.scene == original.scene]
        unsafe = original.violations.any(axis=1)
        assert len(detours) == 2 * unsafe.any()
        parting = max(0, unsafe.argmax() // 8 - 1) * 8
        for detour in detours:
            np.testing.assert_array_equal(detour.frames[parting], original.frames[parting])
            assert (detour.actions[parting] != original.actions[parting]).any()
            avoided.append(not detour.violations.any())
    assert any(avoided)
