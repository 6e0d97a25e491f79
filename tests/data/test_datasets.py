"""Reading LeRobot v2.1 and v3.0, and writing v3.0."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scenes import SPEC, dot_episode, write_dataset

from oneiro import OneiroError
from oneiro.core.files import copy_folder
from oneiro.core.hub import model_or_dataset_folder
from oneiro.data import layout, media
from oneiro.data.corpus import Corpus
from oneiro.data.dataset import Dataset
from oneiro.data.writer import DatasetWriter

DATA = "data/chunk-000/file-000.parquet"
VIDEO = "videos/observation.images.right/chunk-000/file-000.mp4"


def edit_info(root, **changes):
    path = root / layout.INFO
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def dataset(tmp_path):
    return write_dataset(tmp_path / "data", [dot_episode(n, 10 + n) for n in range(3)], video=True)


@pytest.mark.parametrize("sample", ["v30_video", "v21_video", "v21_image"])
def test_the_librarys_own_sample_reads_frame_by_frame(golden, sample):
    dataset = Dataset(golden / "lerobot" / sample)
    assert dataset.spec.cameras == ("image", "wrist_image")
    first_frames = {1: 24, 3: 89}
    for number, episode in zip((3, 1), dataset.stream([3, 1]), strict=True):
        for step, views in enumerate(episode.frames):
            for camera, frame in enumerate(views):
                bits = "".join(
                    str(int(value > 127)) for value in frame[4:24:8, 4::8].mean(2).ravel()
                )
                shown = int(bits[1:4], 2), int(bits[4:8], 2), int(bits[8:], 2)
                assert shown == (camera, number, first_frames[number] + step)
        assert np.flatnonzero(episode.actions[:, 0]).tolist() == [5]
        assert episode.states[7, 1:4].tolist() == [7, number, first_frames[number] + 7]
        marked = number == 3 and sample != "v21_image"
        assert np.flatnonzero(episode.success).tolist() == ([32] if marked else [])
    assert episode.instruction == "déplace le point à gauche (点を左へ)"


def test_inspect_counts_the_librarys_sample(oneiro, golden):
    found = oneiro("inspect", golden / "lerobot" / "v30_video")
    expected = {"kind": "dataset", "episodes": 4, "frames": 122, "action_dim": 7, "success": 0.5}
    assert found | expected == found
    assert found["cameras"] == ["observation.images.image", "observation.images.wrist_image"]


def test_our_files_have_the_librarys_columns_and_types(golden, dataset):
    theirs = golden / "lerobot" / "v30_video"
    infos = [json.loads((root / layout.INFO).read_text()) for root in (dataset, theirs)]
    assert infos[0].keys() == infos[1].keys()
    assert infos[0]["data_path"] == infos[1]["data_path"]
    ours, other = (pq.read_schema(root / DATA) for root in (dataset, theirs))
    for name in (
        "timestamp",
        "frame_index",
        "episode_index",
        "index",
        "task_index",
        "next.success",
    ):
        assert ours.field(name).type == other.field(name).type
    table = "meta/episodes/chunk-000/file-000.parquet"
    needed = {
        n for n in pq.read_schema(theirs / table).names if not n.startswith(("stats", "videos"))
    }
    assert needed <= set(pq.read_schema(dataset / table).names)


@pytest.mark.parametrize("video", [False, True])
def test_several_shards_follow_lerobots_rules(tmp_path, video):
    episodes = [dot_episode(n, 9 + n, success_at=7, bump_at=n) for n in range(4)]
    for part in (episodes[:1], episodes[1:]):  # The second writer appends.
        with closing(DatasetWriter(tmp_path, layout.Origin("dots", SPEC, 12, {}), video)) as writer:
            writer.append(part)
    rows = pa.concat_tables(map(pq.read_table, sorted(tmp_path.glob("data/*/*.parquet"))))
    features = json.loads((tmp_path / layout.INFO).read_text())["features"]
    assert set(rows.column_names) == {k for k, f in features.items() if f["dtype"] != "video"}
    assert rows["index"].to_pylist() == list(range(42))
    pandas = json.loads(pq.read_schema(tmp_path / layout.TASKS).metadata[b"pandas"])
    assert pandas["index_columns"] == ["task"]
    stats = json.loads((tmp_path / layout.STATS).read_text())
    assert stats["action"]["mean"][0] == pytest.approx(4 / 42)
    assert np.shape(stats["observation.images.left"]["std"]) == (3, 1, 1)

    for written, read in zip(episodes, Dataset(tmp_path).stream(range(4)), strict=True):
        for field in ("actions", "states", "success", "violations"):
            np.testing.assert_array_equal(getattr(read, field), getattr(written, field))
        assert np.abs(read.frames.astype(int) - written.frames).mean() <= (2 if video else 0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_info_saved_on_windows_reads_like_a_clean_one(oneiro, dataset, encoding):
    clean, path = oneiro("inspect", dataset), dataset / layout.INFO
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert oneiro("inspect", dataset) == clean


def cut_video(root):
    (root / VIDEO).write_bytes(media.encode_video(dot_episode(0, 25).frames[:, 1], 10, "dataset"))


def shorten_clip(root):
    path = root / "meta/episodes/chunk-000/file-000.parquet"
    rows = pq.read_table(path).to_pydict()
    rows["videos/observation.images.right/to_timestamp"][0] = 0.7
    pq.write_table(pa.table(rows), path)


def poison_action(root):
    rows = pq.read_table(root / DATA).to_pydict()
    rows["action"][13] = [float("nan"), 0.0]
    pq.write_table(pa.table(rows), root / DATA)


FAULTS = {
    "short video": (cut_video, ["episode 2", "observation.images.right", "4 of 12 frames"]),
    "short clip": (shorten_clip, ["episode 0, camera observation.images.right", "7 of 10 frames"]),
    "no video": (
        lambda root: (root / VIDEO).unlink(),
        [VIDEO, "missing", "episode 0, camera observation.images.right"],
    ),
    "junk video": (lambda root: (root / VIDEO).write_text("junk"), [VIDEO, "damaged"]),
    "junk data": (lambda root: (root / DATA).write_text("junk"), [DATA, "damaged"]),
    "NaN": (poison_action, ["episode 1", "'action'", "frame 3"]),
    "no table": (lambda root: shutil.rmtree(root / "meta/episodes"), ["lacks episode 0"]),
    "no tasks": (lambda root: (root / layout.TASKS).unlink(), [layout.TASKS]),
    "junk info": (lambda root: (root / layout.INFO).write_text("{"), ["not valid JSON"]),
    "rate": (lambda root: edit_info(root, fps="fast"), [layout.INFO, "'fps'"]),
    "version": (lambda root: edit_info(root, codebase_version="v1.6"), ["v1.6", "v3.0"]),
    "escape": (lambda root: edit_info(root, data_path="../x.parquet"), ["inside the dataset"]),
    "template": (lambda root: edit_info(root, data_path="{file_index.real}"), ["template"]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_inspect_names_the_fault(oneiro, dataset, fault):
    damage, expected = FAULTS[fault]
    damage(dataset)
    message = oneiro.refuses("inspect", dataset)
    assert all(part in message for part in expected), message


V2_VIDEO = "videos/chunk-000/observation.images.wrist_image/episode_00000{}.mp4"
V2_FAULTS = {
    "short video": (
        lambda root: shutil.copy(root / V2_VIDEO.format(2), root / V2_VIDEO.format(1)),
        ["episode 1, camera observation.images.wrist_image", "20 of 45 frames"],
    ),
    "no video": (
        lambda root: (root / V2_VIDEO.format(3)).unlink(),
        ["episode 3, camera observation.images.wrist_image", "missing"],
    ),
    "junk table": (
        lambda root: (root / layout.V2_EPISODES).write_text("\n{"),
        [layout.V2_EPISODES, "line 2"],
    ),
    "count": (lambda root: edit_info(root, total_episodes=5), ["episodes.jsonl lacks episode 4"]),
    "chunks": (lambda root: edit_info(root, chunks_size=2), ["chunk-001/episode_000002.parquet"]),
    "no chunks": (lambda root: edit_info(root, chunks_size=0), [layout.INFO, "chunks"]),
}


@pytest.mark.parametrize("fault", V2_FAULTS)
def test_inspect_names_the_fault_in_version_2(oneiro, golden, tmp_path, fault):
    damage, expected = V2_FAULTS[fault]
    copy_folder(golden / "lerobot/v21_video", tmp_path / "data")
    damage(tmp_path / "data")
    message = oneiro.refuses("inspect", tmp_path / "data", "--workers", 1)
    assert all(part in message for part in expected), message


def test_a_hugging_face_id_is_read_from_the_hubs_cache(oneiro, dataset, tmp_path, monkeypatch):
    repository, commit = tmp_path / "cache/datasets--lab--dots", "0" * 40
    shutil.copytree(dataset, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    assert Dataset(Path("lab/dots")).frames == 33
    assert model_or_dataset_folder(Path("lab/dots")) == repository / "snapshots" / commit
    assert f"There is no folder lab/other in {tmp_path}." in oneiro.refuses("label", "lab/other")
    assert "no folder" not in oneiro.refuses("keyframes", "hf:lab/other", "--out", "s")


def test_without_pyav_video_says_what_to_install(dataset, monkeypatch):
    monkeypatch.setattr(media, "has_video_support", lambda: False)
    with pytest.raises(OneiroError, match="pip install av"):
        list(Dataset(dataset).stream([0]))
    assert media.encode_clip(dot_episode(0, 9).frames[:, 0], 10, "mp4")[1] == "webp"


def test_actions_that_a_dataset_does_not_describe_take_those_of_one_that_does(dots, tmp_path):
    foreign = shutil.copytree(dots, tmp_path / "foreign")
    (foreign / "meta/oneiro.json").unlink()
    assert Corpus([foreign], ()).spec.action.kinds == ("delta", "delta")
    assert Corpus([foreign, dots], ()).spec.action.kinds == ("delta", "absolute")

    stated = replace(SPEC, action=replace(SPEC.action, kinds=("absolute", "absolute")))
    other = write_dataset(tmp_path / "other", [dot_episode(0, 12)], spec=stated)
    with pytest.raises(OneiroError, match="its actions are"):
        Corpus([foreign, dots, other], ())
