"""Step records: what is written, what a failure leaves, and their limits."""

import errno
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from scenes import DOT_ENV, DotSimulator, begin_record, counters, dot_frames, has_marked_corner

from oneiro import OneiroError
from oneiro.core.monitor import Monitor
from oneiro.data import media
from oneiro.data.steps import episode as episode_module
from oneiro.data.steps import recorder as recorder_module
from oneiro.data.steps.folder import RecordsFolder, unfinished_records
from oneiro.data.steps.recorder import Recorder
from oneiro.evaluation.real.evaluate import evaluate
from oneiro.evaluation.settings import EvalSettings


class Warnings(Monitor, list):
    warn = list.append


@pytest.fixture
def recorder(tmp_path):
    return Recorder(tmp_path / "records", "served")


def steps_shown(video):
    """The step counter in each frame's first camera, which the video has enlarged eightfold."""
    with av.open(str(video)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return [counters(frame[::8, ::8])[1] for frame in frames]


def test_a_command_leaves_its_actions_state_frames_and_video(recorder):
    writer = begin_record(recorder)
    writer.add("chunk", frames=dot_frames(1, 2, 3), state=[np.nan], actions=np.ones((3, 2)))
    writer.add(
        "step", frames=dot_frames(4), actions=[0.5, -1], success=np.True_, violations=["bump"]
    )
    writer.add("step", actions=[0, 0])
    writer.finish("success")
    writer.finish("lost")

    folder, record = recorder.folder.episode(1), recorder.folder.read_episode(1)
    reset, chunk, step, blind = recorder.folder.read_steps(1)[0]
    assert [line["step"] for line in (reset, chunk, step, blind)] == [0, 3, 4, 5]
    assert (chunk["state"], step["actions"]) == ([None], [[0.5, -1]])
    assert (step["success"], step["violations"]) == (True, ["bump"])
    for view, name in enumerate(chunk["frames"]):
        assert np.array_equal(Image.open(folder / name), dot_frames(3)[0, view])
    assert (step["video"], blind["frames"]) == (None, [])
    assert steps_shown(folder / chunk["video"]) == [1, 2, 3]
    assert steps_shown(folder / record.video) == [0, 1, 2, 3, 4]
    assert (record.outcome, record.steps) == ("success", 5)


def test_large_frames_of_odd_sides_stay_upright(recorder):
    writer = recorder.begin(env="e", label="l", instruction="\ud800", cameras=["a"], fps=20)
    writer.add("chunk", frames=dot_frames(0, 1).repeat(9, 2).repeat(9, 3)[:, :1, 1:, 1:])
    writer.finish("failure")
    (step,), _ = recorder.folder.read_steps(1)
    with Image.open(recorder.folder.episode(1) / step["frames"][0]) as picture:
        assert (picture.format, picture.size) == ("JPEG", (143, 143))
        assert has_marked_corner(picture)


def test_without_pyav_videos_are_webp(recorder, monkeypatch):
    monkeypatch.setattr(media, "has_video_support", lambda: False)
    writer = begin_record(recorder)
    writer.add("chunk", frames=dot_frames(1, 2))
    writer.finish("failure")
    names = recorder.folder.read_steps(1)[0][1]["video"], recorder.folder.read_episode(1).video
    assert [Image.open(recorder.folder.episode(1) / name).n_frames for name in names] == [2, 3]


def test_a_record_that_fails_midway_is_dropped_and_the_episode_goes_on(tmp_path, monkeypatch):
    recorder, write = Recorder(tmp_path, "served", warnings := Warnings()), Path.write_bytes
    writer, folder = begin_record(recorder), recorder.folder.episode(1)
    before = set(folder.iterdir())

    def fills_the_disk(path, content):
        write(path, content)
        if path.suffix == ".mp4":
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fills_the_disk)
        for _ in range(2):
            writer.add("dropped", frames=dot_frames(1, 2))
    assert set(folder.iterdir()) == before
    assert ["No space left" in warning for warning in warnings] == [True]

    with (folder / "steps.jsonl").open("a") as log:
        log.write('{"half a li')
    first, offset = recorder.folder.read_steps(1)
    writer.add("kept")
    later, _ = recorder.folder.read_steps(1, offset)
    assert [step["command"] for step in first + later] == ["reset", "kept"]


def test_an_encoder_that_fails_costs_only_the_record(recorder, monkeypatch):
    writer = begin_record(recorder)
    monkeypatch.setattr(media.VideoEncoder, "close", lambda _: av.Codec("missing"))
    writer.add("chunk", frames=dot_frames(1, 2))
    writer.finish("success")
    record, (steps, _) = recorder.folder.read_episode(1), recorder.folder.read_steps(1)
    assert (record.outcome, record.video, len(steps)) == ("success", None, 1)


def test_a_long_episode_loses_its_pictures_and_then_its_lines(recorder, monkeypatch):
    monkeypatch.setattr(episode_module, "MAX_MEDIA_BYTES", 30_000)
    monkeypatch.setattr(episode_module, "MAX_LOG_BYTES", 3_000)
    writer = begin_record(recorder)
    for step in range(40):
        writer.add("step", frames=dot_frames(step), actions=[0, 0])
    writer.finish("failure")
    steps, size = recorder.folder.read_steps(1)
    assert 1 < sum(bool(step["frames"]) for step in steps) <= 4 < len(steps)
    assert size < 3_300
    assert recorder.folder.read_episode(1).steps == 40


@pytest.mark.parametrize("limit", ["MAX_EPISODES", "MAX_BYTES"])
def test_at_a_limit_the_oldest_finished_episodes_go(recorder, monkeypatch, limit):
    begin_record(recorder).finish("failure")
    room = {"MAX_EPISODES": 2, "MAX_BYTES": 2.5 * recorder.folder.read_episode(1).size}
    monkeypatch.setattr(recorder_module, limit, room[limit])
    restarted = Recorder(recorder.folder.path, "served")
    running = begin_record(restarted)
    for _ in range(3):
        begin_record(restarted).finish("failure")
    assert recorder.folder.numbers() == [2, 4, 5]
    running.finish("abandoned")


def test_threads_and_servers_that_share_a_folder_never_share_an_episode(recorder):
    both = recorder, Recorder(recorder.folder.path, "served")
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(lambda n: begin_record(both[n % 2], label=str(n)).finish("failure"), range(12))
        )
    labels = [recorder.folder.read_episode(number).label for number in recorder.folder.numbers()]
    assert sorted(map(int, labels)) == list(range(12))


def test_other_folders_and_later_versions_are_refused(recorder, tmp_path):
    with pytest.raises(OneiroError, match="something other than served records"):
        Recorder(tmp_path, "served")
    with pytest.raises(OneiroError, match="something other than evaluated records"):
        Recorder(recorder.folder.path, "evaluated")
    begin_record(recorder).finish("failure")
    log = recorder.folder.episode(1) / "steps.jsonl"
    log.write_text(json.dumps(json.loads(log.read_text()) | {"format_version": 2}) + "\n")
    with pytest.raises(OneiroError, match="Upgrade Oneiro"):
        recorder.folder.read_steps(1)


def test_eval_records_the_filmed_episodes_while_it_plays_them(tmp_path):
    out, seen = tmp_path / "result", []

    class Watching(DotSimulator):
        def step(self, action):
            if self.scene.number == 0 and self.steps == 8:
                seen.append((out.exists(), RecordsFolder(unfinished_records(out)).read_steps(1)[0]))
            return super().step(action)

    settings = EvalSettings(policy="expert", episodes=3, videos=2, chunk=8)
    result = evaluate(replace(DOT_ENV, make_simulator=Watching), settings, out)
    records = RecordsFolder(out / "records")
    assert seen[0] == (False, records.read_steps(1)[0][:2])
    assert list(tmp_path.iterdir()) == [out]
    episodes = [records.read_episode(number) for number in records.numbers()]
    assert [episode.label for episode in episodes] == ["policy, scene 0", "policy, scene 1"]
    assert [episode.outcome for episode in episodes] == ["success", "failure"]
    assert result.outcomes[:2] == (1, 0)
    steps, _ = records.read_steps(2)
    assert [(s["step"], s["truncated"]) for s in steps] == [(0, 0), (8, 0), (16, 0), (20, 1)]
    assert [action[0] for action in steps[1]["actions"]] == [0, 0, 0, 0, 0, 1, 0, 0]
    assert counters(np.asarray(Image.open(records.episode(2) / steps[2]["frames"][1]))) == (1, 16)
    evaluate(DOT_ENV, replace(settings, videos=1), out, overwrite=True)
    assert records.numbers() == [1]


def test_an_episode_that_ends_inside_a_chunk_is_recorded_without_its_padding(tmp_path):
    class Ending(DotSimulator):
        ended = property(lambda self: self.scene.number == 1 and self.steps == 3)

    settings = EvalSettings(policy="expert", episodes=2, chunk=8)
    evaluate(replace(DOT_ENV, make_simulator=Ending), settings, tmp_path / "result")
    records = RecordsFolder(tmp_path / "result/records")
    _, last = records.read_steps(2)[0]
    assert (last["step"], len(last["actions"]), last["truncated"]) == (3, 3, False)
    assert steps_shown(records.episode(2) / last["video"]) == [1, 2, 3]


def test_a_failed_eval_leaves_the_records_that_led_to_it(tmp_path):
    class Failing(DotSimulator):
        def expert_actions(self, steps):
            return super().expert_actions(steps) * (np.nan if self.steps else 1)

    settings, out = EvalSettings(policy="expert", episodes=1, chunk=8), tmp_path / "result"
    with pytest.raises(OneiroError, match="NaN"):
        evaluate(replace(DOT_ENV, make_simulator=Failing), settings, out)
    record = RecordsFolder(unfinished_records(out)).read_episode(1)
    assert (record.outcome, record.steps, "NaN" in record.reason) == ("lost", 8, True)
    evaluate(DOT_ENV, settings, out)
    assert RecordsFolder(out / "records").numbers() == [1]
    assert list(tmp_path.iterdir()) == [out]


def test_without_videos_eval_records_nothing_and_renders_no_more(tmp_path):
    rendered = []

    class Counting(DotSimulator):
        def render(self, camera):
            rendered[-1] += 1
            return super().render(camera)

    for out in (None, tmp_path / "result"):
        rendered.append(0)
        settings = EvalSettings(policy="expert", episodes=2, videos=0)
        evaluate(replace(DOT_ENV, make_simulator=Counting), settings, out)
    assert rendered[0] == rendered[1]
    written = {path.name for path in tmp_path.rglob("[!.]*")}
    assert written == {"result", "request.json", "result.json"}
