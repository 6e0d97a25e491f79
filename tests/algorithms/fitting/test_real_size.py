"""`fit world` on a real robot's episodes: its default settings, and its time limit."""

from dataclasses import replace

import pytest
from scenes import SPEC, TINY_SIZES, TINY_WORLD, dot_episode, write_dataset

from oneiro.algorithms.fitting import dynamics
from oneiro.algorithms.fitting.job import Job
from oneiro.algorithms.fitting.proposed import with_proposal
from oneiro.algorithms.fitting.robot import RobotSettings
from oneiro.algorithms.fitting.settings import WorldFitSettings
from oneiro.core.monitor import SILENT
from oneiro.core.records import to_plain
from oneiro.data import layout
from oneiro.data.corpus import Corpus
from oneiro.training.optimizers import FitOptimizer
from oneiro.world_model.video.loading import read_world_config

PLAIN = WorldFitSettings()


def recorded(root, length=60, by_collect=False):
    episodes = [dot_episode(n, length, success_at=15 if n % 2 else None) for n in range(2)]
    write_dataset(root, episodes, spec=replace(SPEC, fps=30.0))
    if not by_collect:
        (root / layout.ORIGIN).unlink()
    return root


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("quick") / "data")


@pytest.mark.slow
def test_a_fit_takes_what_inspect_proposes_and_says_so(oneiro, quick, tmp_path):
    words = "fit", "world", quick, "--out", tmp_path / "w", *TINY_WORLD, "--robot.actions", "delta"
    assert oneiro.call(*words) == 0
    assert "Taking --robot.stride 3 --robot.chunk 48" in oneiro.err
    config = read_world_config(tmp_path / "w")
    assert (config.spec.frame_stride, config.robot_chunk) == (3, 48)
    assert oneiro.call(*words, "--resume") == 0


def test_a_pace_that_is_already_set_is_kept(quick, tmp_path):
    assert with_proposal(PLAIN, [quick], None, SILENT).robot.stride == 3
    Job(out := tmp_path / "w", to_plain(PLAIN)).open(resume=False, overwrite=False)
    (Job(out, {}).work / "codec.safetensors").touch()
    for settings, dataset, resumed in (
        (replace(PLAIN, robot=RobotSettings(stride=1)), quick, None),
        (replace(PLAIN, init=tmp_path), quick, None),
        (PLAIN, quick, out),
        (PLAIN, recorded(tmp_path / "collected", by_collect=True), None),
        (PLAIN, recorded(tmp_path / "brief", length=24), None),
    ):
        assert with_proposal(settings, [dataset], resumed, SILENT) == settings


@pytest.mark.slow
def test_minutes_count_reading_and_checking(oneiro, dots, tmp_path, monkeypatch):
    """On this clock an episode takes 3 s to decode, and a batch of the dynamics 1 s."""
    now, stream, losses, step = [0.0], Corpus.stream, dynamics._Objective.losses, FitOptimizer.step

    def slow_stream(*arguments, **options):
        for episode in stream(*arguments, **options):
            now[0] += 3 * bool(episode.frames.size)
            yield episode

    def taking(seconds, work):
        def slowly(*arguments):
            now[0] += seconds
            return work(*arguments)

        return slowly

    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr(Corpus, "stream", slow_stream)
    monkeypatch.setattr(dynamics._Objective, "losses", taking(1, losses))
    monkeypatch.setattr(FitOptimizer, "step", taking(1, step))
    monkeypatch.setattr("oneiro.algorithms.fitting.latent_cache.SHARD_BYTES", 1)
    oneiro("fit", "world", dots, "--out", tmp_path / "w", *TINY_SIZES, "--minutes", 1)
    assert 50 < now[0] <= 70
    assert "time to encode only 4 of 16 episodes" in oneiro.err
