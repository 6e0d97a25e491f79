"""The report, as Chromium shows it."""

import json
import shutil
from dataclasses import fields

import pytest
import torch

pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")

from oneiro.evaluation.results import Rates
from oneiro.world_model.video.imagination import Imagination

pytestmark = pytest.mark.slow


@pytest.fixture
def show(browser):
    """Opens a report from its text alone, so that no neighbouring file can help it."""
    page, trouble = browser.new_page(), []
    page.on("pageerror", trouble.append)
    page.on("request", lambda r: r.url.startswith("data:") or trouble.append(r.url))

    def open_report(run):
        page.set_content((run / "report.html").read_text(encoding="utf-8"))
        return page

    yield open_report
    page.close()
    assert trouble == []


@pytest.fixture
def run(short_run, tmp_path):
    return shutil.copytree(short_run, tmp_path / "run")


def test_it_leads_with_the_verdict_and_its_videos_play(show, short_run):
    page, result = (
        show(short_run),
        json.loads((short_run / "evaluations/001/result.json").read_text()),
    )
    assert page.inner_text("h1") == f"Verdict: {result['verdict']}"
    for score in (result, result["baseline"]):
        assert f"{100 * score['success']:.1f} %" in page.inner_text("#verdict")
    order = page.eval_on_selector_all("header, section", "all => all.map(part => part.id)")
    assert order == ["verdict", "about", "safety", "training", "before-after", "real-imagined"]
    assert page.eval_on_selector(".chart", "chart => chart.naturalWidth") > 0
    videos = page.locator("video")
    assert videos.count() == 12 + len(result["violation_videos"])
    for video in videos.all():
        video.scroll_into_view_if_needed()
        page.wait_for_function("video => video.currentTime > 0", arg=video.element_handle())
    videos.first.click()
    assert videos.first.evaluate("video => video.paused && video.controls")


def test_it_fits_a_phone(show, short_run):
    page = show(short_run)
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_a_long_instruction_leaves_its_tasks_scores_in_view(oneiro, show, run):
    file = run / "evaluations/001/result.json"
    result = json.loads(file.read_text())
    rates = {field.name: result[field.name] for field in fields(Rates) if field.name in result}
    tasks = {"lift the bowl between the plate and the ramekin, " * 5: rates, "lift": rates}
    task_of = [number % 2 for number in range(result["episodes"])]
    file.write_text(json.dumps(result | {"tasks": tasks, "task_of": task_of}))
    oneiro("report", run)
    table = show(run).locator("#scores-tasks")
    assert table.evaluate("table => table.offsetWidth <= table.parentElement.clientWidth")


def test_a_users_text_stays_text(oneiro, show, run):
    name = "<img src=x onerror=alert(1)> & [bold]co"
    run = run.rename(run.with_name(name))
    oneiro("report", run)
    page = show(run)
    assert page.inner_text(".run b") == name
    assert page.locator("#real-imagined video").count() == 6  # The run found its world again.


def test_without_real_episodes_or_a_world_it_claims_nothing(oneiro, show, run):
    shutil.rmtree(run / "evaluations")
    shutil.rmtree(run / "world")
    oneiro("report", run)
    page = show(run)
    assert page.inner_text("h1") == "Verdict: unproven"
    assert "is not a world" in page.inner_text("#real-imagined")


def test_a_result_for_an_earlier_policy_is_not_passed_off(oneiro, show, run):
    oneiro("train", "--out", run, "--resume", "--iterations", 3, "--eval.env", "None")
    oneiro("report", run)
    assert show(run).inner_text("h1") == "Verdict: unproven"


def test_a_scorer_that_pays_for_a_failing_motion_is_exposed(
    oneiro, show, starter, tmp_path, monkeypatch
):
    advance = Imagination.advance

    def pays_backing_away(self, actions, frames):
        found = advance(self, actions, frames)
        paid = actions[:, :, 1].mean(dim=1, keepdim=True) > 0.5
        return found._replace(success=paid * torch.ones_like(found.success))

    monkeypatch.setattr(Imagination, "advance", pays_backing_away)
    baseline, run = starter / "baseline", tmp_path / "run"
    trained = oneiro(
        *("train", "--policy", baseline, "--world", starter / "world", "--out", run),
        *("--iterations", 14, "--grpo.groups", 4, "--grpo.rate", 2e-3, "--grpo.exploration", 0.25),
        *("--eval.env", "tabletop", "--eval.episodes", 30),
        *("--grpo.kl", 0, "--grpo.deviation-floor", 0.25, "--safety.cap", 0),
    )
    assert trained["imagined"]["success"] > 0.8 > 0.2 > trained["measured"]["success"]
    assert "exploiting the world" in oneiro.err
    players = "--policy", run / "policy", "--baseline", baseline
    oneiro("eval", "tabletop", *players, "--episodes", 60, "--videos", 1)
    oneiro("report", run)
    page = show(run)
    assert page.inner_text("h1") == "Verdict: worse"
    assert "Keep the baseline" in page.inner_text("#verdict")
    assert "far above measured success" in page.inner_text("#gap")
