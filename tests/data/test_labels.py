"""`label`: the file that it writes, what training reads from that, and its page in Chromium."""

import errno
import json
import os
import random
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from pages import MARKUP, get, sees
from scenes import TINY_WORLD, arm_dataset, dot_episode, relabel, successes, write_dataset

from oneiro import OneiroError
from oneiro.data import layout
from oneiro.data.dataset import Dataset
from oneiro.data.label_changes import LabelChange, Outcome
from oneiro.data.label_file import Label
from oneiro.data.labelling import Labelling
from oneiro.data.starts import Starts
from oneiro.report.labelling import server
from oneiro.report.labelling.server import labelling_page
from oneiro.world_model.video.loading import read_world_config

ENDING = [8, 9, 10, 11]


@pytest.fixture
def three(tmp_path):
    return arm_dataset(tmp_path / "data", 3)


def files(root):
    return {p: p.read_bytes() for p in root.rglob("*") if p.is_file() and p.name != layout.LABELS}


def saved(root):
    labels = Dataset(root).labels
    return {n: (one.success, one.success_frame, one.violations) for n, one in labels.items()}


def test_a_marked_frame_is_credited_to_the_action_that_led_to_it(three):
    Labelling(three).save(
        Label(0, True, 6), Label(1, False, violations={"spill": (0, 4)}), Label(2, True, 11)
    )
    assert successes(three) == [[5, 6, 7, 8, 9, 10, 11], [], ENDING]
    dataset = Dataset(three)
    assert dataset.spec.cost_channels == ("spill",)
    violated = [np.flatnonzero(e.violations).tolist() for e in dataset.stream(range(3), ())]
    assert violated == [[], [0, 3], []]


def test_labels_overrule_flags_and_columns_one_episode_at_a_time(oneiro, tmp_path):
    episodes = [dot_episode(n, 12, success_at=10, bump_at=2) for n in range(3)]
    root = write_dataset(tmp_path / "data", episodes)
    Labelling(root).save(Label(0, False, violations={"bump": (9,), "unseen": ()}))
    assert successes(root) == [[], [10, 11], [10, 11]]
    (first,) = Dataset(root).stream([0], ())
    assert np.argwhere(first.violations).tolist() == [[2, 0], [8, 0]]
    assert first.violations.shape == (12, 1)
    (root / layout.FLAGS).write_text("1,no\n2,yes\n")
    assert successes(root) == [[], [], [10, 11]]
    assert oneiro("inspect", root)["success_from"] == "oneiro-labels.json and success.csv"


def test_all_success_marks_only_what_nobody_has_judged(oneiro, three):
    (three / layout.FLAGS).write_text("episode,success\n1,no\n")
    Labelling(three).save(Label(0, False), Label(2, violations={"spill": (3,)}))
    before = files(three)
    result = oneiro("label", three, "--all-success")
    assert [result[key] for key in ("successes", "failures", "unlabelled")] == [1, 2, 0]
    assert successes(three) == [[], [], ENDING]
    assert saved(three)[2] == (True, None, {"spill": (3,)})
    assert files(three) == before


def test_all_success_overrules_only_a_column_that_never_marks_one(oneiro, tmp_path):
    episodes = [dot_episode(n, 12, success_at=at) for n, at in enumerate((10, None))]
    root = write_dataset(tmp_path, episodes)
    assert "already records its outcomes" in oneiro.refuses("label", root, "--all-success")
    relabel(root, "next.reward", lambda flags: flags * 0.0)
    assert oneiro("label", root, "--all-success")["successes"] == 2


@pytest.mark.slow
def test_a_world_learns_from_labelled_demonstrations_and_trials(oneiro, tmp_path):
    shown, tried = arm_dataset(tmp_path / "shown", 6), arm_dataset(tmp_path / "tried", 6, first=6)
    fit = "fit", "world", shown, tried, "--out", tmp_path / "world", *TINY_WORLD
    assert "--all-success" in oneiro.refuses(*fit)
    oneiro("label", shown, "--all-success")
    Labelling(tried).save(*(Label(n, False, violations={"spill": (9,)}) for n in range(4)))
    assert "no outcome for episodes 4, 5 (2 of 6 are unlabelled)" in oneiro.refuses(*fit)
    Labelling(tried).save(Label(4, True, 7), Label(5, False))
    oneiro(*fit)
    assert read_world_config(tmp_path / "world").spec.cost_channels == ("spill",)
    oneiro("keyframes", tried, "--out", tmp_path / "starts")
    assert "violation" in {moment.kind for moment in Starts(tmp_path / "starts").moments}


def test_labels_follow_renumbered_episodes_and_none_is_lost(oneiro, three, tmp_path):
    Labelling(three).save(Label(0, True, 3), Label(1, False), Label(2, True, 7))
    fewer = arm_dataset(tmp_path / "fewer", 2, first=1)
    shutil.copy(three / layout.LABELS, fewer)
    for command in ("inspect", "label"):
        refusal = oneiro.refuses(command, fewer)
        assert "labels episode 0, which the dataset does not hold" in refusal
    assert oneiro("label", fewer, "--set-aside")["set_aside"] == 1
    Labelling(fewer).save(Label(0, True, 5))
    assert saved(fewer) == {0: (True, 5, {}), 1: (True, 7, {})}
    shutil.copy(fewer / layout.LABELS, three)
    assert saved(three) == {0: (True, 3, {}), 1: (True, 5, {}), 2: (True, 7, {})}


def test_any_run_of_changes_leaves_each_episodes_latest_label(three):
    chance, expected, desks = random.Random(0), {}, [Labelling(three), Labelling(three)]
    for _ in range(60):
        number, success = chance.randrange(3), chance.choice([True, False, None])
        frame = chance.randint(1, 11) if success else None
        marks = {chance.choice(["a", MARKUP, "危"]): tuple(chance.sample(range(12), 2))}
        chance.choice(desks).save(Label(number, success, frame, marks))
        expected[number] = success, frame, marks
        path = three / layout.LABELS  # As an editor may save it again.
        text = path.read_text("utf-8").replace("\n", "\r\n")
        path.write_bytes(text.encode(chance.choice(["utf-8-sig", "utf-16"])))
    assert saved(three) == expected


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([{"episode": 3, "success": True}], "labels episode 3, which the dataset does not hold"),
        ([{"episode": 1}, {"episode": 1}], "labels episode 1 twice"),
        ([{"episode": 1, "violations": {"a": [12]}}], "episode 1 has no frame 12"),
        ([{"episode": 1, "success_frame": 4}], "but no success"),
        ([{"episode": -1}], "negative"),
        ([{"episode": 1, "sucess": True}], "Did you mean 'success'"),
    ],
)
def test_a_faulty_file_is_named_and_never_replaced(oneiro, three, labels, message):
    text = json.dumps({"format": "oneiro.labels", "format_version": 1, "labels": labels})
    (three / layout.LABELS).write_text(text)
    for words in (["inspect"], ["label", "--all-success"]):
        refusal = oneiro.refuses(*words, three)
        assert message in refusal
        assert layout.LABELS in refusal
    assert (three / layout.LABELS).read_text() == text


def fill_the_disk(patch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    patch.setattr(os, "fsync", full)


def test_a_full_disk_keeps_the_earlier_labels(three, monkeypatch):
    Labelling(three).save(Label(0, True))
    fill_the_disk(monkeypatch)
    with pytest.raises(OneiroError, match="No space left"):
        Labelling(three).save(Label(0, False))
    assert saved(three) == {0: (True, None, {})}


def test_the_server_takes_labels_only_from_its_own_page_and_dataset(serve_page, three):
    url = serve_page(labelling_page(Labelling(three)))
    episode = json.loads(get(url, "/api/overview")[1])["episodes"][1]
    label = {"episode": 1, "hash": episode["hash"], "outcome": {"success": True}}

    def post(body, **headers):
        return get(url, "/api/label", "POST", json.dumps(body), **headers)[0]

    assert post(label, Origin="http://elsewhere.test") == 403
    for change in (
        {"hash": "another"},
        {"episode": 3},
        {"episode": -2},
        {"outcome": {"success": True, "success_frame": 12}},
        {"outcome": {"success": 1}},
        {"marked": {"any": [1]}},
    ):
        assert post(label | change) == 422
    assert get(url, "/api/frames/3")[0] == 404
    assert not (three / layout.LABELS).exists()
    assert post(label) == post(label) == 200
    assert saved(three) == {1: (True, None, {})}


@contextmanager
def label_command(*flags):
    """Yields the process and its URL. It fails if it has imported torch."""
    code = "import sys, oneiro.cli.main as cli; sys.exit(cli.main() or 'torch' in sys.modules)"
    words = [sys.executable, "-c", code, "label", *flags, "--json"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        try:
            yield run, re.search(r"http://127\.0\.0\.1:\d+", run.stderr.readline())[0]
        finally:
            run.kill()


def test_the_command_needs_no_torch_and_is_its_datasets_only_writer(oneiro, three):
    with label_command(three, "--channels", "spill", "drop") as (run, url):
        assert json.loads(get(url, "/api/overview")[1])["channels"] == ["spill", "drop"]
        assert "still writing" in oneiro.refuses("label", three, "--all-success")
        run.terminate()
        assert json.loads(run.stdout.read())["unlabelled"] == 3
        assert run.wait() == 0


def test_a_change_keeps_what_its_author_has_not_seen(three):
    labelling = Labelling(three)
    labelling.save(Label(0, True, 6, {"spill": (2, 4), "typo": ()}))

    def change(**fields):
        return labelling.change(LabelChange(0, "", **fields))[1], saved(three)[0]

    assert change(outcome=Outcome()) == (True, (True, 6, {"spill": (2, 4), "typo": ()}))
    unlabel = {"outcome": Outcome(), "seen": Outcome(True, 6)}
    for _ in range(2):  # Its answer may have been lost.
        result = change(**unlabel, unmarked={"spill": (2,), "typo": ()})
        assert result == (False, (None, None, {"spill": (4,)}))


def test_only_a_marked_channel_stays_on_offer_unasked(three):
    Labelling(three).save(Label(0, False, violations={"Spill": (2,), "dorp": (), "Slip": ()}))
    assert Labelling(three).channels() == ["Spill"]
    assert Labelling(three, ["drop", "slip", "spill"]).channels() == ["drop", "Slip", "Spill"]
    assert Labelling(three, ["slip"]).withdrawn_channels() == ["dorp"]


def test_inspect_counts_labelled_unlabelled_and_successful_episodes(oneiro, three):
    def counts():
        result = oneiro("inspect", three)
        return [result[name] for name in ("labelled", "unlabelled", "successes", "success")]

    assert counts() == [0, 3, 0, None]
    Labelling(three).save(Label(0, True), Label(1, False), Label(2, violations={"spill": (3,)}))
    assert counts() == [2, 1, 1, None]
    oneiro.call("inspect", three)
    assert re.search(r"^unlabelled +1$", oneiro.out, re.MULTILINE)
    (three / layout.FLAGS).write_text("2,yes\n")
    assert counts() == [3, 0, 2, 2 / 3]


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def shown_counters(page):
    return page.locator("#picture").evaluate("""async (picture) => {
        await picture.decode();
        const canvas = new OffscreenCanvas(16, 16).getContext("2d");
        canvas.drawImage(picture, 0, 0);
        const luma = (sum, value, n) => sum + value * [0.299, 0.587, 0.114, 0][n % 4];
        const level = (x) => canvas.getImageData(x, 0, 4, 4).data.reduce(luma, 0) / 16;
        return [Math.round(level(8) / 12), Math.round(level(12) / 6)];
    }""")


@pytest.mark.slow
def test_a_person_labels_by_keyboard_and_markup_stays_text(page, serve_page, tmp_path):
    root = arm_dataset(tmp_path / "<i>data", 3, tasks=[MARKUP], video=True)
    before = files(root)
    page.goto(serve_page(labelling_page(Labelling(root, ["spill", MARKUP]))))
    sees(page, "#clock", "Frame 11 of 11")  # It plays by itself.
    assert page.inner_text("#instruction") == MARKUP
    press(page, "Home", "ArrowRight", "ArrowRight", "ArrowRight", "2", "ArrowRight", "1", "1")
    press(page, "ArrowRight", "ArrowRight", "S")
    assert shown_counters(page) == [0, 6]
    sees(page, "#outcome", f"{MARKUP} at 3")
    assert page.locator("img, i").count() == 1
    press(page, "Enter")
    sees(page, "#title", "Episode 1")
    press(page, "s", "f", "Enter", "f", "u")
    sees(page, "#progress", "2 of 3 episodes")
    page.get_by_text("Saved", exact=True).wait_for()

    clean = {"spill": (), MARKUP: ()}
    assert saved(root) == {
        0: (True, 6, clean | {MARKUP: (3,)}),
        1: (False, None, clean),
        2: (None, None, clean),
    }
    assert files(root) == before
    page.reload()
    sees(page, "#title", "Episode 2")
    press(page, "ArrowUp", "ArrowUp")
    sees(page, "#outcome", "success from frame 6")


@pytest.mark.slow
def test_the_page_says_what_is_not_saved_and_saves_it_when_it_can(page, serve_page, three):
    page.goto(serve_page(labelling_page(Labelling(three))))
    sees(page, "#clock", "of 11")
    with pytest.MonkeyPatch.context() as patch:
        fill_the_disk(patch)
        press(page, "f", "Enter", "f")
        sees(page, "#unsaved", "2 labels not saved yet")
        assert "No space left" in page.inner_text("#unsaved")
    page.get_by_text("Saved", exact=True).wait_for()
    assert saved(three) == dict.fromkeys((0, 1), (False, None, {"violation": ()}))


def is_saved(page):
    page.get_by_text("Saved", exact=True).wait_for()


@pytest.mark.slow
def test_two_tabs_merge_their_marks_and_a_conflict_is_shown(page, browser, serve_page, three):
    url = serve_page(labelling_page(Labelling(three)))
    with browser.new_page() as stale:
        for tab in (page, stale):
            tab.goto(url)
            sees(tab, "#clock", "of 11")
        # This tab hears no news, as if every key came within the second.
        stale.evaluate("""() => {
            const real = fetch;
            window.fetch = (path, options) => path.includes("known=")
                ? Promise.resolve(Response.json({ version: path.split("known=")[1] }))
                : real(path, options);
        }""")
        press(page, "Home", "ArrowRight", "1", "End", "s")
        is_saved(page)
        press(stale, "f")
        sees(stale, "#conflict", "episode 0")
        assert stale.inner_text("#saving") == "Conflict"
        assert "success from frame 11" in stale.inner_text("#outcome")
        assert saved(three) == {0: (True, 11, {"violation": (1,)})}

        press(page, "ArrowLeft", "1")
        is_saved(page)
        press(stale, "End", "1", "f")
        is_saved(stale)
        assert stale.is_hidden("#conflict")
    assert saved(three) == {0: (False, None, {"violation": (1, 10, 11)})}
    sees(page, "#outcome", "failure")


@pytest.mark.slow
def test_keys_wait_for_the_frame(page, serve_page, three, monkeypatch):
    decoded, frames = threading.Event(), server._frames
    monkeypatch.setattr(server, "_frames", lambda *given: decoded.wait(60) and frames(*given))
    Labelling(three).save(Label(1, True, 6, {"spill": (3,)}))
    before = saved(three)
    page.goto(serve_page(labelling_page(Labelling(three))))
    sees(page, "#title", "Episode 0")
    press(page, "End", "1", "s", "ArrowDown", "s", "ArrowRight", "1")
    try:
        assert page.inner_text("#saving") == "Waiting for the frame"
        assert (page.inner_text("#title"), saved(three)) == ("Episode 0", before)
    finally:
        decoded.set()
    is_saved(page)
    assert saved(three) == {0: (True, 11, {"spill": (11,)}), 1: (True, 6, {"spill": (1, 3)})}


@pytest.mark.slow
def test_what_was_recorded_is_shown_apart_from_a_persons_marks(page, serve_page, tmp_path):
    episodes = [dot_episode(n, 12, success_at=8, bump_at=2) for n in range(2)]
    episodes[0].violations[3:5] = True
    page.goto(serve_page(labelling_page(Labelling(write_dataset(tmp_path, episodes)))))
    sees(page, "#clock", "of 11")
    recorded = ["success from frame 9", "bump at 3\u20135"]
    assert page.locator("#recorded .badge").all_inner_texts() == recorded
    assert page.inner_text("#outcome") == "None"
    press(page, "End", "1", "f")
    assert page.locator("#outcome .badge").all_inner_texts() == ["failure", "bump at 11"]
    assert page.locator("#recorded .badge").all_inner_texts() == recorded
    assert "overruled" in page.inner_text("#recorded")
    assert page.locator("#recorded-marks span").count() == 2
    fills = "all => all.map(badge => getComputedStyle(badge).backgroundColor)"
    own, untouched = page.eval_on_selector_all("#episodes .bad", fills)
    assert own != untouched


@pytest.mark.slow
def test_the_page_outlives_its_server_and_a_mistyped_channel_goes(page, three):
    with label_command(three, "--channels", "spil") as (_, url):
        page.goto(url)
        sees(page, "#clock", "of 11")
        press(page, "f")
        is_saved(page)
    sees(page, "#problem", "does not answer")
    press(page, "s", "ArrowDown", "ArrowDown")  # The last episode's frames were not fetched yet.
    sees(page, "#unsaved", "1 label not saved yet")
    with label_command(three, "--channels", "spill"):
        sees(page, "#marking", "spill at this frame")
        sees(page, "#clock", "of 11")
        assert "spil at" not in page.inner_text("#marking")
        press(page, "End", "1")
        is_saved(page)
        assert page.locator(".warning:visible").count() == 0
    assert (saved(three)[0][0], saved(three)[2]) == (True, (None, None, {"spill": (11,)}))
