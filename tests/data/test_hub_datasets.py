"""Datasets that are named by a Hugging Face id, from a cache that the tests fill."""

import hashlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from foreign import recording

from oneiro.core.hub import dataset_folder, local_folder
from oneiro.data import layout
from oneiro.data.dataset import Dataset
from oneiro.data.label_file import Label
from oneiro.data.labelling import Labelling


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a revision of `lab/dots` with so many episodes in the cache. There is no network."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "share"))
    monkeypatch.delenv("ONEIRO_HOME", raising=False)
    monkeypatch.chdir(tmp_path)

    def revision(name, episodes, kind="datasets"):
        repository = tmp_path / f"cache/{kind}--lab--dots"
        commit = hashlib.sha1(name.encode()).hexdigest()
        (repository / "refs" / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / "refs" / name).write_text(commit)
        return recording(0, [6] * episodes).save(repository / "snapshots" / commit)

    return revision


@pytest.mark.parametrize("online", [False, True])
def test_the_newest_versions_tag_comes_before_main(publish, monkeypatch, online):
    tags = []
    if online:
        refs = SimpleNamespace(branches=[SimpleNamespace(name="main")], tags=tags)
        monkeypatch.setattr("huggingface_hub.list_repo_refs", lambda *_, **__: refs)
    for name in ("main", "v2.0", "v2.1", "v3.0"):
        folder = publish(name, 1)
        tags.append(SimpleNamespace(name=name))
        assert dataset_folder(Path("lab/dots")) == folder


def test_a_tag_that_cannot_be_fetched_is_not_replaced_by_main(oneiro, publish, monkeypatch):
    publish("main", 2)
    refs = SimpleNamespace(branches=[], tags=[SimpleNamespace(name="v3.0")])
    monkeypatch.setattr("huggingface_hub.list_repo_refs", lambda *_, **__: refs)
    assert "could not be downloaded" in oneiro.refuses("label", "lab/dots", "--set-aside")


def test_a_name_may_choose_its_revision(oneiro, publish):
    main, _, _ = publish("main", 2), publish("v3.0", 3), publish("refs/pr/1", 4)
    counts = {"lab/dots": 3, "lab/dots@main": 2, "hf:lab/dots@refs/pr/1": 4}
    for name, episodes in (counts | {f"lab/dots@{main.name}": 2}).items():
        assert oneiro("inspect", name, "--workers", 1)["episodes"] == episodes
    assert "no folder lab/dots@other" in oneiro.refuses("inspect", "lab/dots@other")
    weights = publish("step-5", 1, kind="models")
    assert local_folder(Path("lab/dots@step-5")) == weights


@pytest.mark.parametrize("by_path", [False, True])
def test_labels_outlive_the_cache_and_the_revision(oneiro, publish, tmp_path, by_path):
    folder = publish("v3.0", 2)
    name = folder if by_path else Path("lab/dots")
    Labelling(name).save(Label(0, success=True))
    saved = oneiro("label", name, "--set-aside")["file"]
    assert saved == str(tmp_path / "share/oneiro/labels/lab/dots" / layout.LABELS)
    shutil.rmtree(tmp_path / "cache")
    publish("main", 3)
    assert oneiro("inspect", "lab/dots", "--workers", 1)["successes"] == 2
    Path(saved).with_name(layout.FLAGS).write_text("1,no\n2,no\n")
    assert oneiro("inspect", "lab/dots", "--workers", 1)["successes"] == 1


def test_labels_that_lie_in_the_cache_count_and_are_copied_out(oneiro, publish, tmp_path):
    main, _ = publish("main", 2), publish("v3.0", 2)
    Labelling(shutil.copytree(main, tmp_path / "copy")).save(Label(0, success=True))
    shutil.copy(tmp_path / "copy" / layout.LABELS, main)
    assert Dataset(Path("lab/dots")).labels[0].success
    oneiro("label", "lab/dots", "--set-aside")
    (main / layout.LABELS).unlink()
    assert Dataset(Path("lab/dots")).labels[0].success
