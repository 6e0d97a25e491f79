"""Safety in the report and on the dashboard, as Chromium shows them."""

import json
from dataclasses import replace

import pytest
from report.test_dashboard import sees, serve  # noqa: F401
from scenes import BUMPING_ENV, ODD_CHANNEL

from oneiro.evaluation.real.evaluate import evaluate
from oneiro.evaluation.settings import EvalSettings
from oneiro.runs.folder import RunFolder

pytestmark = pytest.mark.slow


@pytest.fixture
def run(oneiro, train, head, tmp_path):
    """A constrained run, whose log and real episodes also have the odd channel."""
    head(lambda rows, actions: rows % 2)
    run = RunFolder(tmp_path / "run")
    oneiro(*train, "--out", run.path, "--iterations", 2)
    record = run.read()
    budgets = {"safety_budget": 0.05, "channel_budgets": [f"{ODD_CHANNEL}=0.5", "x=0"]}
    run.write(replace(record, settings=record.settings | budgets))
    more = {f"unsafe/{ODD_CHANNEL}": 0.125, f"multiplier/{ODD_CHANNEL}": 1.5, "multiplier/any": 2}
    rows = [row | more if row["iteration"] else row for row in run.read_metrics()]
    run.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = EvalSettings(
        policy=str(run.policy), baseline="expert", episodes=12, videos=1, violation_videos=2
    )
    evaluate(BUMPING_ENV, settings, run.evaluations / "001", device="cpu")
    return run


BUDGETS = "5 % for any violation: not met. Measured 33.3 %", f"50 % for {ODD_CHANNEL}: met."


def test_the_report_shows_budgets_channels_curves_and_the_moment(oneiro, run, page):
    oneiro("report", run.path)
    page.set_viewport_size({"width": 375, "height": 700})
    page.set_content(run.report.read_text(encoding="utf-8"))
    assert all(text in page.inner_text("#verdict") for text in BUDGETS)
    assert "budget for x, which bumps did not report" in page.inner_text("main")
    names = page.locator(".channels tbody th").all_inner_texts()
    assert names == ["bump", ODD_CHANNEL, "any violation", "safe success"]
    assert page.eval_on_selector_all(
        "#safety .chart", "all => all.map(c => c.naturalWidth > 0)"
    ) == [True, True]
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert "unsafe at step 7" in page.inner_text("#before-after")

    figure = page.locator(".violations figure").last
    assert f"After, scene 9 of bumps, a failure: {ODD_CHANNEL} at step 3." in figure.inner_text()
    figure.locator("button").click()
    shown = figure.locator("video").evaluate("video => [video.paused, video.currentTime]")
    assert shown == [True, pytest.approx(0.45, abs=0.01)]

    run.evaluations.rename(run.path / "elsewhere")
    oneiro("report", run.path)
    assert "No real episodes have shown whether the safety budget for any" in run.report.read_text()


def test_the_dashboard_shows_them_too(run, serve, page):  # noqa: F811
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(serve(run.path))
    sees(page, "#unsafe-legend", "5.0 % budget")
    sees(page, "#safety-charts", f"Multiplier for {ODD_CHANNEL}")
    lines = """values => values.map(value => {
        value.before("a title that needs all of the room beside its value ".repeat(4));
        const text = document.createRange();
        text.selectNodeContents(value);
        return text.getClientRects().length;
    })"""
    assert set(page.eval_on_selector_all("#safety-charts figcaption b", lines)) == {1}
    assert all(text in page.inner_text(".result") for text in BUDGETS)
    assert ODD_CHANNEL in page.inner_text(".channels")
    page.click("#episode-list button:has-text('baseline again, scene 9'):has-text('unsafe')")
    sees(page, "#timeline", ODD_CHANNEL)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
