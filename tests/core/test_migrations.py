"""Documents of format version 1 open, and their runs resume or say why they cannot."""

import json
import signal
from copy import deepcopy
from dataclasses import replace

import pytest
from paying import pay_now_and_then
from scenes import TINY_WORLD, dot_episode, write_dataset

from oneiro.algorithms.fitting import stages
from oneiro.algorithms.fitting.material import count_frames, training_episodes
from oneiro.core.files import read_json, write_json
from oneiro.core.migrations import MIGRATIONS, upgrade, with_assumptions_stated
from oneiro.core.records import to_plain
from oneiro.core.vla import VlaOptions
from oneiro.data.corpus import Corpus, held_out_ids
from oneiro.runs.folder import RunFolder
from oneiro.world_model.video.loading import read_world_config

DAMAGED = [
    {},
    {"settings": 1, "inputs": None, "fit": []},
    {"settings": {"train": "", "grpo": [], "collect": 2, "fit": None}, "fit": {"settings": 0}},
    {"settings": {"grpo": {"loss": 1}, "train": {"grpo": {"kl": "", "loss": []}}}},
]


def as_version_1(path, change):
    document = read_json(path)
    change(document["settings"])
    path.write_text(json.dumps(document | {"format_version": 1}))


def first_train_settings(settings, revisit_share=0.0):
    del settings["grpo"]["kl_per_step"]
    settings["grpo"]["loss"]["log_ratio_limit"] = None
    settings["revisit_share"] = revisit_share


@pytest.mark.parametrize("kind", MIGRATIONS)
@pytest.mark.parametrize("damaged", DAMAGED)
def test_a_damaged_document_is_left_for_its_reader_to_refuse(kind, damaged):
    upgrade(document := deepcopy(damaged), kind, 1)
    assert document.keys() == damaged.keys()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--grpo.kl", 32)], ids=["alone", "with its flag again"])
def test_a_run_goes_on_with_the_kl_term_that_it_had(oneiro, train, tmp_path, monkeypatch, flags):
    pay_now_and_then(monkeypatch.setattr)
    line = *train, "--grpo.kl", 32, "--grpo.rate", 3e-3, "--grpo.kl-per-step"
    oneiro(*line, "--iterations", 3, "--out", tmp_path / "whole")
    oneiro(*line, "--iterations", 2, "--out", run := tmp_path / "stored")
    as_version_1(run / "run.json", first_train_settings)

    oneiro("train", "--out", run, "--resume", "--iterations", 3, *flags)
    before, now = (RunFolder(tmp_path / name).read_metrics()[-1] for name in ("whole", "stored"))
    assert before["train/kl_to_start"] > 0
    assert now["train/kl_to_start"] == pytest.approx(before["train/kl_to_start"], rel=0.25)
    assert RunFolder(run).read().settings["grpo"]["kl_per_step"]


@pytest.mark.slow
def test_a_run_with_a_removed_setting_reports_but_does_not_resume(
    oneiro, train, tmp_path, monkeypatch
):
    pay_now_and_then(monkeypatch.setattr)
    oneiro(*train, "--iterations", 1, "--out", run := tmp_path / "run")
    as_version_1(run / "run.json", lambda settings: first_train_settings(settings, 0.5))
    assert "removed (revisit_share)" in oneiro.refuses("train", "--out", run, "--resume")
    oneiro("report", run)
    assert (run / "report.html").is_file()


@pytest.mark.parametrize("removed", [{"coach": {"steps": 3000}}, {"match_policy": True}])
def test_improve_names_the_removed_setting(oneiro, tmp_path, removed):
    record = {"format": "oneiro.improve", "format_version": 1, "device": "", "inputs": {}}
    write_json(tmp_path / "run/improve.json", record | {"settings": removed})
    refusal = oneiro.refuses("improve", "libero-spatial-0", "--out", tmp_path / "run", "--resume")
    assert f"have been removed ({next(iter(removed))})" in refusal


@pytest.mark.slow
def test_a_fit_keeps_its_split_as_episode_ids(oneiro, tmp_path, monkeypatch):
    episodes = [
        replace(
            dot_episode(number, 16, success_at=10 if number % 3 else None),
            instruction=f"task {number % 2}",
        )
        for number in range(20)
    ]
    write_dataset(data := tmp_path / "data", episodes)
    corpus = Corpus([data], ())
    assert held_out_ids(corpus.entries) == [18, 19]

    line = "fit", "world", data, "--out", tmp_path / "world", *TINY_WORLD
    with monkeypatch.context() as patch:
        patch.setattr(stages, "imagined_blocks", lambda *_: signal.raise_signal(signal.SIGINT))
        assert oneiro.call(*line) == 130

    def first_fit_settings(settings):
        del settings["success"], settings["data"], settings["split"]
        settings["frames"] = count_frames(corpus, training_episodes(corpus, [9, 19]))
        settings |= {"match_policy": None, "match_fit": {"steps": 1000}}

    as_version_1(tmp_path / ".world.fitting/job.json", first_fit_settings)
    assert "seed: 0 against 1" in oneiro.refuses(*line, "--resume", "--seed", 1)
    oneiro(*line, "--resume")
    world = read_world_config(tmp_path / "world")
    assert world.fit["settings"]["split"] == {"validation": [9, 19], "test": []}
    assert not corpus.unseen_by(world.seen_scenes, world.seen_episodes, world.spared_episodes)
    oneiro(*line, "--resume")
    assert "already fitted" in oneiro.err


def test_a_run_goes_on_only_with_what_it_assumed():
    stored = to_plain(VlaOptions(chunk=4))
    del stored["relative"]
    same = to_plain(VlaOptions(chunk=4, prompt="plain", horizon=10, relative=(False,)))
    assert with_assumptions_stated(stored, same) == same
    for other in ({"horizon": 50}, {"relative": [True]}, {"chunk": 8}):
        assert with_assumptions_stated(stored, same | other) != same | other
