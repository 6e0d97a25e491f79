"""Whether the dashboard's folder is being written, and by which stage, as Chromium shows it."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from pages import MARKUP, sees
from reaching import write_base, write_recipe
from report.test_dashboard import ask, begin_run, log, look, serve  # noqa: F401
from scenes import begin_record

from oneiro import OneiroError
from oneiro.api.claims import claimed
from oneiro.api.terminal import Terminal
from oneiro.core.files import write_document
from oneiro.core.progress import MAX_POINTS, read_progress
from oneiro.data.steps.recorder import Recorder
from oneiro.evaluation.rounds import ImproveFolder, ImproveRecord, Round, Waiting

# ruff: noqa: F811

WRITER = """
import sys
from oneiro.api.claims import claimed
from oneiro.api.terminal import Terminal
with claimed(sys.argv[1]), Terminal().task("train", 4) as progress:
    progress(1)
    print(flush=True)
    input()
"""


@contextmanager
def killed_writer(folder):
    words = [sys.executable, "-c", WRITER, folder]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            yield
        finally:
            writer.kill()


def state(url):
    return ask(url, "overview")["status"]["state"]


@pytest.mark.slow
def test_a_run_is_awaited_and_then_running_stopped_or_finished(serve, page, tmp_path):
    page.goto(serve(folder := tmp_path / "runs" / "new"))
    sees(page, "#status", "Waiting for a run")
    with killed_writer(folder):
        log(run := begin_run(folder), look(0, 0.25, 0.2))
        begin_record(Recorder(run.evaluations / "001/records", "evaluated"))
        sees(page, "#outcome", "running")
        sees(page, "#status", "Running")
    sees(page, "#status", re.compile(r"Last wrote \d+ s ago\s*Stopped"))
    sees(page, "#task", "train")
    sees(page, "#outcome", "unfinished")
    with claimed(folder):
        sees(page, "#status", "Running")
        run.policy.mkdir()
    sees(page, "#status", "Finished")
    assert page.is_hidden("#stage")


@pytest.mark.slow
def test_an_old_run_says_how_long_it_has_been_silent(serve, page, tmp_path):
    log(begin_run(tmp_path), look(0, 0.25, 0.2))
    for path in tmp_path.iterdir():
        os.utime(path, (0, time.time() - 3.5 * 3600))
    (tmp_path / "notes.txt").write_text("The user's own file is no sign of life.")
    page.goto(serve(tmp_path))
    sees(page, "#status", re.compile(r"Last wrote 3 h ago\s*Stopped"))


def test_a_finished_run_stays_so_after_a_refusal_but_not_after_a_killed_resume(serve, tmp_path):
    begin_run(tmp_path).policy.mkdir()
    url = serve(tmp_path)
    with pytest.raises(OneiroError), claimed(tmp_path):
        raise OneiroError("It exists.")
    assert state(url) == "finished"
    with claimed(tmp_path / "evaluations/002"):
        (tmp_path / "evaluations/002").mkdir(parents=True)
        assert state(url) == "running"
    with killed_writer(tmp_path):
        pass
    assert state(url) == "stopped"


def test_a_writer_on_another_machine_shows_in_what_it_writes(serve, tmp_path):
    run = begin_run(tmp_path)
    assert state(url := serve(tmp_path)) == "stopped"
    log(run, look(0, 0.25, 0.2))
    os.utime(run.metrics, (0, time.time()))  # The file system's own clock is coarser.
    assert state(url) == "running"


def test_improve_may_wait_for_a_person_and_is_finished_only_after_its_last_round(serve, tmp_path):
    folder = ImproveFolder(tmp_path)
    write_document(folder.record, "improve", ImproveRecord({"rounds": 2}, {}, "cpu"))
    done = Round(number=1, recorded_episodes=4, real_episodes=4, reason="")
    write_document(folder.round(1).record, "round", done)
    begin_run(folder.round(2).train.path)
    url, inner = serve(tmp_path), serve(folder.round(2).train.path)
    assert ask(url, "overview")["status"]["round"] == {"number": 2, "of": 2}
    assert state(url) == state(inner) == "stopped"
    with claimed(tmp_path):
        assert state(url) == state(inner) == "running"
    write_document(folder.waiting, "waiting", Waiting(2, "trials", ("Label them.",), (), None, ()))
    assert ask(url, "overview")["status"]["waiting"] == ["Label them."]
    folder.waiting.unlink()
    write_document(folder.round(2).record, "round", done)
    assert state(url) == "finished"


@pytest.mark.slow
def test_a_stage_has_its_curve_and_a_failure_its_reason(serve, page, tmp_path):
    write_document(ImproveFolder(tmp_path).record, "improve", ImproveRecord({}, {}, "cpu"))
    page.goto(serve(tmp_path))

    def fit_and_fail():
        (monitor := Terminal()).stage(f"Round 1 of 3: {MARKUP}")
        with monitor.task("codec", 1000) as progress:
            for step in range(1, 1001):
                progress(step, curves={"loss": 500 / step, "broken": float("nan")})
        sees(page, "#stage-charts", "0.5")
        raise OneiroError(f"No room for {MARKUP}")

    with pytest.raises(OneiroError), claimed(tmp_path):
        fit_and_fail()
    sees(page, "#stage-messages", f"No room for {MARKUP}")
    assert page.inner_text("#stage-name") == f"Round 1 of 3: {MARKUP}"
    assert page.inner_text("#stage-charts figcaption").split() == ["loss", "0.5"]
    assert MAX_POINTS / 2 < len(read_progress(tmp_path)[0].curves["loss"]) <= MAX_POINTS + 2


@pytest.mark.slow
@pytest.mark.usefixtures("reach")
def test_improve_shows_its_first_recording_and_fit(
    oneiro, serve, page, tiny_encoder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    page.goto(serve(Path("run")))
    shown, task = {}, Terminal.task

    @contextmanager
    def watched_task(self, name, *arguments):
        with task(self, name, *arguments) as progress:
            yield progress
        if name in ("collect", "dynamics"):
            sees(page, "#task", re.compile(rf"{name}\s*100 %"))
            shown[name] = page.inner_text("body")

    monkeypatch.setattr(Terminal, "task", watched_task)
    given = "--env", "reach/open", "--policy", write_base(Path("base")), "--encoder", tiny_encoder
    recipe = write_recipe(Path("recipe.toml"))
    oneiro("improve", recipe, *given, "--rounds", 1, "--out", "run", "--workers", 1)
    for name in ("collect", "dynamics"):
        assert all(text in shown[name] for text in ("Running", "Round 1 of 1"))
        assert "Waiting" not in shown[name]
    assert re.search(r"recording 30 .*\nmeasured success\s+[\d.]+", shown["collect"], re.S)
    assert re.search(r"fitting a latent world model.*\nloss\s+[\d.]+", shown["dynamics"], re.S)
    sees(page, "#status", "Finished")
