"""Decoding only the frames that are wanted, in as many workers as memory allows."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from scenes import dot_episode, write_dataset

from oneiro.core.errors import OneiroError
from oneiro.data import dataset as reading
from oneiro.data import media, rows
from oneiro.data.corpus import Corpus
from oneiro.data.dataset import Dataset
from oneiro.data.summary import summarise_dataset

av = pytest.importorskip("av")

LENGTH = 60


@pytest.fixture(scope="module")
def filmed(tmp_path_factory):
    episodes = [dot_episode(number, LENGTH) for number in range(8)]
    return write_dataset(tmp_path_factory.mktemp("filmed") / "data", episodes, video=True)


@pytest.mark.parametrize(
    "options",
    [{"g": "2"}, {"g": "8", "bf": "3"}, {"g": "5", "bf": "3", "x264opts": "open-gop=1"}, {}],
)
def test_seeking_over_gaps_finds_the_same_frames(tmp_path, monkeypatch, options):
    monkeypatch.setitem(media._ENCODINGS, "mp4", ("mp4", "libx264", "yuv420p", options))
    path, random = tmp_path / "video.mp4", np.random.default_rng(0)
    scenery = random.integers(256, size=(32, 32 + LENGTH, 3), dtype=np.uint8)
    panning = [scenery[:, step : step + 32] for step in range(LENGTH)]
    path.write_bytes(media.encode_video(panning, 30, "mp4"))
    whole = np.array(media.decode_video(path, LENGTH, 30))
    assert len(np.unique(whole, axis=0)) == LENGTH
    for count in (1, 2, 3, 4, 5, 8, 20) * 3:
        steps = np.sort(random.choice(LENGTH, count, replace=False))
        found = [media.rgb_of(frame) for frame in media.video_frames(path, steps / 30, 30)]
        np.testing.assert_array_equal(found, whole[steps])


def test_frames_between_those_wanted_are_not_decoded(tmp_path):
    class Counting:
        def __getattr__(self, name):
            return getattr(container, name)

        def decode(self, stream):
            return (decoded.append(frame.time) or frame for frame in container.decode(stream))

    path, decoded = tmp_path / "video.mp4", []
    path.write_bytes(media.encode_video(np.zeros((200, 16, 16, 3), np.uint8), 10, "dataset"))
    with av.open(str(path)) as container:
        reader = media._Reader(Counting())
        assert [reader.first_from(time).time for time in (0, 1, 10, 19)] == [0, 1, 10, 19]
    assert len(decoded) <= 11 + 2 * 8  # A keyframe comes every eight frames.


def test_a_stride_and_chosen_steps_give_only_their_frames(filmed):
    corpus = Corpus([filmed], ())
    seen = corpus.seen_as(replace(corpus.spec, frame_stride=3))
    (whole,), (some,) = seen.stream([2]), seen.stream([2], steps={2: [7, 1, 99]})
    np.testing.assert_array_equal(whole.frames, next(corpus.stream([2])).frames[::3])
    np.testing.assert_array_equal(some.frames, whole.frames[[1, 7]])


def test_a_video_that_ends_early_is_refused_even_if_only_its_start_is_wanted(tmp_path):
    episode = dot_episode(0, 20)
    root = write_dataset(tmp_path / "data", [episode], video=True)
    for path in root.glob("videos/*/*/*.mp4"):
        path.write_bytes(media.encode_video(episode.frames[:19, 0], 10, "dataset"))
    with pytest.raises(OneiroError, match="the time of row 19"):
        list(Dataset(root).stream([0], steps={0: [0]}))


def test_checking_decodes_every_frame_and_keeps_none(filmed, monkeypatch):
    asked = []

    def video_frames(path, times, *rest):
        asked.append(len(times))
        return media.video_frames(path, times, *rest)

    monkeypatch.setattr(rows, "video_frames", video_frames)
    monkeypatch.setattr(rows, "rgb_of", None)
    assert summarise_dataset(Dataset(filmed), decode=True)["episodes"] == 8
    assert asked == [LENGTH] * 16


def test_a_files_metadata_is_freed_without_waiting_for_the_garbage_collector(filmed):
    def held():
        return sum(type(one) is pq.FileMetaData for one in gc.get_objects())

    dataset = Dataset(filmed)
    gc.disable()
    try:
        before = held()
        list(dataset.stream(range(8), cameras=()))
        assert held() == before
    finally:
        gc.enable()


def test_larger_frames_get_fewer_workers(filmed, monkeypatch):
    def workers_for(steps):
        started = []
        monkeypatch.setattr(
            reading, "worker_pool", lambda count: started.append(count) or ThreadPoolExecutor(1)
        )
        next(dataset.stream(list(range(8)) * 8, workers=16, steps=dict.fromkeys(range(8), steps)))
        return started[-1]

    dataset, episode_bytes = Dataset(filmed), dot_episode(0, LENGTH).frames.nbytes
    monkeypatch.setattr(reading, "JOB_BYTES", 1)
    monkeypatch.setattr(reading, "WORKER_BYTES", episode_bytes)
    monkeypatch.setattr(reading, "DECODING_BYTES", 12 * episode_bytes)
    assert [workers_for(range(count)) for count in (0, LENGTH // 3, LENGTH)] == [12, 6, 3]
