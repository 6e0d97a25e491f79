"""No command deletes or replaces a file that Oneiro did not write."""

import os
import random
import shutil
from pathlib import Path

import pytest
from paying import pay_now_and_then
from reaching import write_base, write_recipe
from scenes import DOT_ENV, TINY_WORLD, make_policy

from oneiro.core import files
from oneiro.core.errors import OneiroError
from oneiro.core.files import finish_swap, remove, staged_folder, write_bytes, write_document
from oneiro.core.ownership import RECORD, begin_record, files_under, foreign_files
from oneiro.envs import registry

NAMES = (
    "README.md", ".git/HEAD", ".env", "notes/deep/a.txt", "backup.safetensors", "videos/mine.mp4",
    "000999/notes.json", "copy-of-policy.json", "my file.csv", "stats.json",
    "mine/model.safetensors", "episodes/data/chunk-000/file-000.parquet",
)  # fmt: skip


def as_first_release(out, copy):
    """It wrote no record of its files, and none of an evaluation's request."""
    return shutil.copytree(out, copy, ignore=shutil.ignore_patterns(RECORD, "request.json"))


def plant(out, seed, count=6):
    chance = random.Random(seed)
    folders = [out, *(path for path in sorted(out.rglob("*")) if path.is_dir())]
    planted = {}
    for _ in range(count):
        path = chance.choice(folders) / chance.choice(NAMES)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(planted.setdefault(path, chance.randbytes(8)))
    return planted


def contents(paths):
    return {path: path.is_file() and path.read_bytes() for path in paths}


def write(out, *names):
    with staged_folder(out) as folder:
        for name in names:
            write_bytes(folder / name, b"ours")


@pytest.mark.parametrize("seed", range(20))
def test_replacing_and_removing_a_folder_leave_exactly_the_foreign_files(tmp_path, seed):
    write(out := tmp_path / "out", "a", "videos/old.mp4", "deep/er/b")
    planted = plant(out, seed)
    write(out, "a", "videos/new.mp4")
    assert contents(planted) == planted
    assert set(files_under(out)) - set(planted) == {out / "a", out / "videos/new.mp4", out / RECORD}
    remove(out)
    assert set(files_under(tmp_path)) == {*planted, out / RECORD}


@pytest.mark.parametrize("renames", range(5))
def test_a_kill_at_any_rename_of_a_swap_loses_nothing(tmp_path, monkeypatch, renames):
    write(out := tmp_path / "out", "a")
    (out / ".git/refs/tags").mkdir(parents=True)
    (out / "README.md").write_text("mine")
    rename, left = Path.rename, iter(range(renames))

    def dying(self, target):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return rename(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", dying)
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        with pytest.raises(KeyboardInterrupt):
            write(out, "a", "b")
    finish_swap(out)
    assert (out / "README.md").read_text() == "mine"
    assert (out / ".git/refs/tags").is_dir()
    assert (out / "a").is_file()


@pytest.mark.parametrize("name", ["b", "b/inside"])
def test_a_foreign_file_with_the_name_of_a_new_one_is_not_replaced(tmp_path, name):
    write(out := tmp_path / "out", "a")
    (out / "b").write_text("mine")
    with pytest.raises(OneiroError, match="b is not this command's output"):
        write(out, "a", name)
    with pytest.raises(OneiroError, match="b is not this command's output"):
        write_bytes(out / "b", b"ours")
    assert (out / "b").read_text() == "mine"


@pytest.mark.parametrize("has_record", [True, False])
def test_a_rewritten_model_card_is_kept_and_old_statistics_are_not(tmp_path, has_record):
    with staged_folder(out := tmp_path / "out") as folder:
        write_document(folder / "policy.json", "policy", {})
        for name in ("README.md", "modeling.py", "assets/old/norm_stats.json"):
            write_bytes(folder / name, b"ours")
    if not has_record:
        (out / RECORD).unlink()
    (out / "README.md").write_text("mine")
    for _ in range(2):
        write(out, "README.md", "modeling.py", "assets/new/norm_stats.json")
    assert (out / "README.md").read_text() == "mine"
    assert [path.parent.name for path in out.rglob("norm_stats.json")] == ["new"]


def test_an_audit_cannot_take_the_place_of_its_world(oneiro, dots, dot_world, tmp_path):
    world = shutil.copytree(dot_world, tmp_path / "world")
    write_document(world / "audit.json", "audit", {})
    said = oneiro.refuses("audit", world, dots, "--out", world, "--overwrite")
    assert "is not this command's output" in said


def test_a_users_copy_of_an_output_and_their_labels_are_theirs(tmp_path):
    begin_record(run := tmp_path / "run")
    write(run / "checkpoints/000001", "a")
    write_bytes(labels := run / "checkpoints/000001/oneiro-labels.json", b"a day's work")
    shutil.copytree(run / "checkpoints/000001", run / "checkpoints/best")
    (run / "checkpoints/link").symlink_to(tmp_path)
    remove(run / "checkpoints")
    assert not (run / "checkpoints/000001/a").exists()
    assert labels.exists()
    assert (run / "checkpoints/best/a").exists()
    assert (run / "checkpoints/link").is_symlink()


def test_a_strangers_record_cannot_reach_outside_its_folder(tmp_path):
    write(out := tmp_path / "out", "a")
    (mine := tmp_path / "mine").write_text("mine")
    with (out / RECORD).open("a") as record:
        record.write(f"\n../mine\n{mine}\n../{RECORD}")
    remove(out)
    assert list(tmp_path.iterdir()) == [mine]


def test_all_is_on_the_disk_before_it_takes_its_name(tmp_path, monkeypatch):
    flushed, flush = [], files.flush

    def watch(path):
        flushed.append((path.name, (tmp_path / "out").exists(), (tmp_path / "one.json").exists()))
        flush(path)

    monkeypatch.setattr(files, "flush", watch)
    write_document(tmp_path / "one.json", "labels", {})
    assert flushed == [(".one.json.partial", False, False), (tmp_path.name, False, True)]
    with staged_folder(tmp_path / "out") as folder:
        (folder / "plain").write_text("not staged itself")
    assert {("plain", False, True), (".out.partial", False, True)} < set(flushed)
    assert flushed[-1] == (tmp_path.name, True, True)


@pytest.fixture
def lines(dots, dot_world, tiny_encoder, train, reach, tmp_path, monkeypatch):
    monkeypatch.setitem(registry.FAMILIES, "dots", lambda *_: DOT_ENV)
    pay_now_and_then(monkeypatch.setattr)
    make_policy().save(policy := tmp_path / "given")
    base, recipe = write_base(tmp_path / "base"), write_recipe(tmp_path / "recipe.toml", 36)
    one, unfilmed = ("--workers", 1), ("--videos", 1)
    improving = "--env", "reach", "--policy", base, "--encoder", tiny_encoder, "--rounds", 1
    return {
        "collect": ("collect", "dots", "--policy", "expert", "--episodes", 2, *one),
        "fit policy": ("fit", "policy", dots, "--steps", 1, *one),
        "fit world": ("fit", "world", dots, *TINY_WORLD, *unfilmed),
        "keyframes": ("keyframes", dots, *one),
        "audit": ("audit", shutil.copytree(dot_world, tmp_path / "world"), dots, *one),
        "train": (*train, "--iterations", 2, "--checkpoint-every", 1, "--keep-checkpoints", 1),
        "eval": ("eval", "dots", "--policy", policy, "--episodes", 2, *unfilmed, *one),
        "export": ("export", policy),
        "distill": (
            *("distill", dot_world, dots, "--rollouts", 16, "--fidelity-groups", 1, *one),
            *("--dynamics-fit.steps", 1, "--head-fit.steps", 1, "--exploration", 0.5),
        ),
        "improve": ("improve", recipe, *improving, *one),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        *("collect", "fit policy", "fit world", "keyframes", "audit"),
        *("train", "eval", "export", "distill", "improve"),
    ],
)
def test_foreign_files_outlast_resume_and_overwrite(oneiro, lines, tmp_path, command):
    line = *lines[command], "--out", (out := tmp_path / "out")
    resumes = command not in ("keyframes", "audit", "export")
    oneiro(*line, *["--resume"] * resumes)
    assert foreign_files(out) == []

    earlier = as_first_release(out, tmp_path / "earlier")
    # It had no model card, and no residual method.
    (earlier / "README.md").unlink(missing_ok=True)
    assert [path for path in foreign_files(earlier) if command != "improve"] == []
    planted = plant(earlier, 0) | plant(out, command, 12)
    for folder in (out, earlier):
        for flag in ("--resume",) * resumes + ("--overwrite",):
            status = oneiro.call(*line[:-1], folder, flag)
            assert contents(planted) == planted
            if flag == "--overwrite" and command in ("train", "improve"):
                assert status != 0
                assert "Move it" in oneiro.err
            elif (
                command != "eval" or flag == "--overwrite"
            ):  # A finished one has nothing to resume.
                assert status == 0, oneiro.err
    if command in ("train", "improve"):
        for path in planted:
            if len(path.relative_to(tmp_path).parts) > 2:
                path.unlink()
        oneiro(*line, "--overwrite")
    assert set(foreign_files(out)) == {p for p in planted if p.is_relative_to(out) and p.exists()}


@pytest.mark.slow
def test_a_longer_run_prunes_its_checkpoints_around_foreign_files(oneiro, lines, tmp_path):
    oneiro(*lines["train"], "--out", out := tmp_path / "out")
    for name in ("policy/README.md", "checkpoints/000002/notes.txt", "report.html"):
        (out / name).write_text("mine")
    for iterations in (3, 4):
        oneiro("train", "--out", out, "--resume", "--iterations", iterations)
        assert "Skipping" not in oneiro.err
    assert "report.html is not this command's output" in oneiro.refuses("report", out)
    assert [path.read_text() for path in foreign_files(out)] == ["mine"] * 3
    assert not (out / "checkpoints/000002/model.safetensors").exists()


@pytest.mark.slow
def test_the_demo_keeps_foreign_files(oneiro, short_run, short_looks, tmp_path):
    out = shutil.copytree(short_run, tmp_path / "demo")
    planted = plant(out, 1, 12)
    earlier = as_first_release(short_run, tmp_path / "earlier")
    assert foreign_files(short_run) == foreign_files(earlier) == []
    line = "demo", "--out", out, "--iterations", 2, "--episodes", 12, "--workers", 1
    oneiro(*line, "--resume")
    assert "Move it" in oneiro.refuses(*line, "--overwrite")
    assert contents(planted) == planted


@pytest.mark.parametrize("name", ["meta/success.csv", "Success.csv", "oneiro-labels.json"])
def test_labels_are_neither_lost_nor_given_to_new_episodes(oneiro, lines, tmp_path, name):
    line = *lines["collect"], "--out", tmp_path / "out"
    oneiro(*line)
    (tmp_path / "out" / name).write_text("0,yes\n1,no\n")
    assert os.path.basename(name) in oneiro.refuses(*line, "--overwrite")
    assert (tmp_path / "out" / name).read_text() == "0,yes\n1,no\n"
