"""`report --serve`: what it answers, and what Chromium makes of that."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from pages import MARKUP, get, sees
from scenes import DOT_ENV, DotSimulator, begin_record, dot_frames

from oneiro.core.files import format_stamp, write_document
from oneiro.data.steps.folder import unfinished_records
from oneiro.data.steps.recorder import Recorder
from oneiro.evaluation.real.evaluate import evaluate
from oneiro.evaluation.rounds import ImproveFolder, ImproveRecord, Round, RoundScore
from oneiro.evaluation.settings import EvalSettings
from oneiro.report.dashboard.server import dashboard
from oneiro.runs.folder import RunFolder, RunRecord

TOKEN = "a-token-for-this-test"


@pytest.fixture
def serve(serve_page):
    """Starts the dashboard of a folder, and gives its URL."""
    return lambda folder, token=None: serve_page(dashboard(folder), token)


def ask(url, question):
    status, content = get(url, f"/api/{question}")
    assert status == 200, content
    return json.loads(content)


def begin_run(path):
    (run := RunFolder(path)).write(RunRecord({"iterations": 5}, {}, "cpu", {}))
    return run


def log(run, *rows):
    with run.metrics.open("a") as file:
        file.writelines(json.dumps(format_stamp("metrics") | row) + "\n" for row in rows)


def look(iteration, imagined, measured):
    rates = {"imagined/success": imagined, "measured/success": measured}
    return {"iteration": iteration, "imagined/episodes": 40, "measured/episodes": 20} | rates


def counter_in(page, selector):
    """The step that the first camera's counter shows in a picture or video, as it is decoded."""
    return page.locator(selector).first.evaluate("""async (source) => {
        await source.decode?.();
        const side = source.naturalHeight ?? source.videoHeight;
        const canvas = new OffscreenCanvas(side, side).getContext("2d");
        canvas.drawImage(source, 0, 0);
        return Math.round(canvas.getImageData(0.875 * side, 0.125 * side, 1, 1).data[1] / 6);
    }""")


def test_the_command_serves_on_loopback_without_torch_until_it_is_stopped(tmp_path):
    code = "import sys, oneiro.cli.main as cli; sys.exit(cli.main() or 'torch' in sys.modules)"
    words = [sys.executable, "-c", code, "report", tmp_path / "coming", "--serve", "--json"]
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline())[0]
            assert ask(url, "overview")["name"] == "coming"
        finally:
            server.terminate()
        assert json.loads(server.stdout.read()) == {"url": url}
    assert server.returncode == 0
    assert list(tmp_path.iterdir()) == []


def test_it_has_the_guards_of_the_other_servers(serve, tmp_path):
    url, locked = serve(tmp_path), serve(tmp_path, TOKEN)
    assert get(url, "/api/overview", Origin="http://elsewhere.test")[0] == 403
    assert get(url, "/api/overview", Host="elsewhere.test")[0] == 403
    assert get(url, "/api/overview", "POST")[0] == 405
    assert get(locked, "/api/overview")[0] == 401
    assert get(locked, "/api/overview", Authorization=f"Bearer {TOKEN}")[0] == 200


def test_no_request_reaches_a_file_outside_the_records(serve, tmp_path):
    ours, others = Recorder(tmp_path / "ours", "served"), Recorder(tmp_path / "others", "served")
    for recorder in (ours, others):
        begin_record(recorder).finish("failure")
    ours.folder.episode(2).symlink_to(others.folder.episode(1))
    (ours.folder.episode(1) / "00001-view0.png").symlink_to(
        others.folder.episode(1) / "00000-view0.png"
    )
    (ours.folder.path / "records").symlink_to(others.folder.path)
    url = serve(ours.folder.path)
    assert get(url, "/media/00000-view0.png?records=Episodes&episode=1")[1].startswith(b"\x89PNG")
    for path in (
        "/media/00001-view0.png?records=Episodes&episode=1",
        "/media/00000-view0.png?records=Episodes&episode=2",
        "/media/00000-view0.png?records=Evaluation&episode=1",
        "/media/00000-view0.png?records=../others&episode=1",
        "/media/00000-view0.png?records=Episodes&episode=../others/000001",
        "/media/..%2F..%2Fothers%2F000001%2F00000-view0.png?records=Episodes&episode=1",
        "/media/steps.jsonl?records=Episodes&episode=1",
        "/../server.py",
        "/api/steps?records=Episodes&episode=2",
        "/api/steps?records=Episodes&episode=1&offset=-1",
    ):
        assert get(url, path)[0] in (400, 404), path
    assert [found["number"] for found in ask(url, "episodes?records=Episodes")["episodes"]] == [1]


def test_a_long_run_is_thinned_and_keeps_its_last_score(serve, tmp_path):
    run = begin_run(tmp_path)
    log(run, *(look(n, n / 1000, 0.9) | {"train/loss": n or float("nan")} for n in range(1000)))
    with run.metrics.open("a") as file:
        file.write('{"half a li')
    curves = ask(serve(tmp_path), "curves?training=Training")
    looks, losses = curves["success"]["imagined"], curves["others"]["train/loss"]
    assert len(looks) <= len(losses) == 400
    assert (looks[-1]["success"], losses[0], losses[-1]) == (0.999, [3, 2], [999, 998.5])


@pytest.mark.parametrize("own", ["001", "rate-0.5"])
def test_a_running_evaluation_is_found_from_its_run_and_from_its_own_folder(serve, tmp_path, own):
    out = begin_run(tmp_path).evaluations / own
    begin_record(Recorder(unfinished_records(out), "evaluated")).finish("failure")
    for folder, name in ((tmp_path, f"Evaluation {own}"), (out, "Evaluation")):
        assert ask(url := serve(folder), "overview")["records"] == [name]
        query = f"records={name.replace(' ', '+')}&episode=1"
        assert get(url, f"/media/episode.mp4?{query}")[0] == 200


@pytest.mark.slow
def test_frames_videos_and_the_timeline_appear_as_they_arrive(serve, page, tmp_path):
    page.goto(f"{serve(tmp_path, TOKEN)}/?token={TOKEN}")
    sees(page, "#waiting", "Waiting for a run")
    writer = begin_record(recorder := Recorder(tmp_path, "served"))
    sees(page, "#outcome", "running")
    assert page.locator("#cameras b").all_inner_texts() == ["left", "right"]

    writer.add(
        "chunk", frames=dot_frames(9, 10), state=[2], actions=[[1, 0]] * 2, violations=["bump"]
    )
    sees(page, "#timeline .chosen", "bump")
    assert counter_in(page, "#cameras img") == 10
    assert page.inner_text("#state").split() == ["column", "2.000"]
    assert page.inner_text("#actions").split()[:6] == [
        "Step", "push", "grip", "0", "1.000", "0.000",
    ]  # fmt: skip
    page.locator("#action-video video").scroll_into_view_if_needed()
    page.wait_for_function("() => document.querySelector('#action-video video').played.length")
    assert counter_in(page, "#action-video video") in (9, 10)

    writer.add("step", actions=[0, 0], success=True)
    writer.finish("success")
    sees(page, "#outcome", "success")
    sees(page, "#cameras", "at step 2")  # The latest that was rendered, and it says so.
    page.wait_for_function("() => document.querySelector('#episode-video video').duration > 0.25")

    page.click("#timeline tbody tr:first-child")
    assert counter_in(page, "#cameras img") == 0
    begin_record(recorder, instruction="the next").finish("lost", "The simulator exited.")
    sees(page, "#episode-list", "lost")
    assert page.inner_text("#instruction") == "push the dot"  # The user has stopped following.
    page.check("#follow")
    sees(page, "#reason", "The simulator exited.")


@pytest.mark.slow
def test_curves_grow_and_a_damaged_log_spoils_only_them(serve, page, tmp_path):
    log(run := begin_run(tmp_path), look(0, 0.25, 0.2))
    page.goto(serve(tmp_path))
    sees(page, "#legend", "25.0 % imagined success in 40 episodes")
    assert page.is_hidden("#gap")
    log(run, {"iteration": 1, "train/loss": 0.5}, look(2, 0.9, 0.1) | {"train/loss": 0.25})
    sees(page, "#legend", "10.0 % measured success in 20 episodes")
    heights = "dots => dots.map(dot => dot.cy.baseVal.value)"
    imagined, measured = (
        page.eval_on_selector_all(f"#success-chart .{source} circle", heights)
        for source in ("imagined", "measured")
    )
    assert imagined[1] < imagined[0] < measured[0] < measured[1]
    assert page.inner_text("#small-charts figcaption").split() == ["train/loss", "0.25"]
    assert "80 points above" in page.inner_text("#gap")

    run.metrics.write_text("damaged\n")
    begin_record(Recorder(run.evaluations / "001/records", "evaluated")).finish("failure")
    sees(page, "#problems", "metrics.jsonl: line 1 is damaged")
    sees(page, "#outcome", "failure")


@pytest.mark.slow
def test_rounds_and_their_evaluations_are_shown_and_fit_a_phone(serve, page, tmp_path):
    folder = ImproveFolder(tmp_path)
    write_document(folder.record, "improve", ImproveRecord({}, {}, "cpu"))
    for number in (1, 2):
        log(begin_run(folder.round(number).train.path), look(0, number / 10, 0.1))
    settings = EvalSettings(policy="expert", baseline="expert", episodes=2, videos=1)
    evaluate([DOT_ENV, replace(DOT_ENV, name="more dots")], settings, folder.round(1).evaluation)
    spent = {"number": 1, "recorded_episodes": 4, "real_episodes": 8}
    first = Round(**spent, measured=RoundScore(0.5, (0.1, 0.9), 2), reason=MARKUP)
    write_document(folder.round(1).record, "round", first)

    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(serve(tmp_path))
    sees(page, "#legend", "20.0 % imagined")
    sees(page, "#about", "policy in dots, scene 0")
    assert all(text in page.inner_text("#rounds") for text in ("50.0 % of 2", MARKUP))
    assert all(text in page.inner_text(".result") for text in ("Verdict: inconclusive", "Measured"))
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    page.select_option("#training-choice", "Round 1")
    sees(page, "#legend", "10.0 % imagined")
    page.goto(serve(folder.round(1).evaluation))
    page.click("#episode-list button:has-text('baseline')")
    sees(page, "#about", "baseline in dots, scene 0")
    page.click(".result summary")
    assert (
        page.locator(".result details tr").last.inner_text().startswith("more dots Policy\t50.0 %")
    )


@pytest.mark.slow
def test_a_users_text_stays_text_and_replaced_records_are_not_mixed(serve, page, tmp_path):
    folder = tmp_path / MARKUP.replace("/", "")
    texts = dict.fromkeys(("env", "label", "instruction"), MARKUP)
    texts |= dict.fromkeys(("cameras", "state_names", "action_names"), (MARKUP, MARKUP))
    writer = begin_record(Recorder(folder, "served"), **texts)
    writer.add(MARKUP, state=[1], actions=[1, 1], violations=[MARKUP])
    writer.finish("lost", MARKUP)
    page.goto(serve(folder))
    for part in (
        "episode-list",
        "instruction",
        "reason",
        "cameras",
        "timeline",
        "state",
        "actions",
    ):
        sees(page, f"#{part}", MARKUP)
    assert page.inner_text("#name") == folder.name
    assert page.locator("img").count() == 2

    shutil.rmtree(folder)
    begin_record(Recorder(folder, "served")).finish("failure")
    sees(page, "#instruction", "push the dot")
    assert page.locator("#timeline tbody tr").count() == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["imagined/return", "train/discounted_return"])
def test_the_main_chart_shows_the_return_between_evaluations(serve, page, tmp_path, name):
    returns = ({"iteration": n, name: value} for n, value in enumerate((0.5, -0.5, 2.5), start=1))
    log(begin_run(tmp_path), look(0, 0.25, 0.2), *returns)
    page.goto(serve(tmp_path))
    sees(page, "#legend", "2.5 imagined return at iteration 3")
    line = page.get_attribute("#success-chart .return polyline", "points")
    first, second, third = (float(point.split(",")[1]) for point in line.split())
    assert 0 < third < first < second < 230


@pytest.mark.slow
def test_steps_are_numbered_and_the_url_keeps_the_place(serve, page, tmp_path):
    recorder = Recorder(tmp_path, "served")
    for instruction in ("the first", "the second"):
        writer = begin_record(recorder, instruction=instruction)
        for _ in range(3):
            writer.add("chunk", actions=[[1, 0]] * 2)
        writer.finish("failure")
    page.goto(url := serve(tmp_path))
    page.click("#episode-list button[value='1']")
    sees(page, "#instruction", "the first")
    page.click("#timeline tbody tr:nth-child(3)")
    page.reload()
    sees(page, "#instruction", "the first")
    assert page.locator("#actions td:first-child").all_inner_texts() == ["2", "3"]
    assert not page.is_checked("#follow")
    page.check("#follow")
    sees(page, "#instruction", "the second")
    assert page.url == f"{url}/"
    page.goto(f"{url}/#records=Episodes&episode=1&command=99")
    sees(page, "#instruction", "the first")
    assert page.locator("#actions td:first-child").all_inner_texts() == ["4", "5"]
    page.goto(f"{url}/#records=Episodes&episode=7")
    sees(page, "#instruction", "the second")


@pytest.mark.slow
def test_safety_is_not_measured_where_there_is_no_violation_channel(serve, page, tmp_path):
    class Unwatched(DotSimulator):
        def step(self, action):
            return super().step(action)[0], np.zeros(0, bool)

    spec = replace(DOT_ENV.spec, cost_channels=())
    unwatched = replace(DOT_ENV, spec=spec, make_simulator=Unwatched)
    run, settings = begin_run(tmp_path), EvalSettings(policy="expert", episodes=2, videos=0)
    for name, env in (("watched", DOT_ENV), ("unwatched", unwatched)):
        evaluate(env, settings, run.evaluations / name)
    zeros = {"imagined/unsafe": 0.5, "measured/unsafe": 0.0, "multiplier/any": 1}
    log(run, look(0, 0.25, 0.2) | zeros)
    page.goto(serve(tmp_path))
    sees(page, "#unsafe-legend", "Not measured")
    assert "measured/unsafe" not in page.text_content("#training")

    def cells(name):
        return page.locator(f".result:has-text('Evaluation {name}') td").all_inner_texts()[2:4]

    assert cells("unwatched") == ["Not measured"] * 2
    assert cells("watched")[0].startswith("0.0 %")
    log(run, look(1, 0.25, 0.2) | zeros | {"measured/channels": 1})
    sees(page, "#unsafe-legend", "0.0 % measured unsafe")
