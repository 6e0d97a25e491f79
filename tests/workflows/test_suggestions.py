"""`label --world`: a reward model's suggestions, which count only once a person confirms them."""

import json
import shutil
import time

import pytest
import torch
from pages import get, sees
from reaching import write_base
from scenes import arm_dataset, dot_episode, write_dataset

from oneiro.backend.weights import CPU
from oneiro.data import layout
from oneiro.data.dataset import Dataset
from oneiro.data.label_changes import Outcome
from oneiro.data.label_file import Label
from oneiro.data.labelling import Labelling
from oneiro.report import served
from oneiro.report.labelling.server import Suggestions, labelling_page
from oneiro.workflows.suggestions import Suggester, suggesting
from oneiro.world_model.video.model import World

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("reach")]

ONE = "--workers", 1


@pytest.fixture(scope="module")
def home(oneiro, reach, tiny_encoder, tmp_path_factory):
    """A latent world model, and 40 other episodes, with and without their recorded outcomes."""
    home = tmp_path_factory.mktemp("suggestions")
    base = write_base(home / "base")
    playing = "--policy", base, "--noise", 0.1, "--frames", "png", *ONE
    oneiro("collect", "reach/open", *playing, "--episodes", 100, "--out", home / "fitted")
    oneiro("collect", "reach/open", *playing, "--episodes", 40, "--seed", 1, "--out", home / "new")
    given = "--kind", "latent", "--encoder", tiny_encoder, "--policy", base, *ONE
    learning = "--steps", 200, "--critic-steps", 2, "--batch", 64
    oneiro("fit", "world", home / "fitted", *given, *learning, "--out", home / "world")
    shutil.rmtree(base)  # A suggestion needs no policy.
    shutil.copytree(home / "new", home / "unlabelled")
    info = json.loads((home / "unlabelled" / layout.INFO).read_text())
    for key in (layout.SUCCESS, *layout.REWARD_KEYS):
        info["features"].pop(key, None)
    (home / "unlabelled" / layout.INFO).write_text(json.dumps(info))
    return home


def test_suggestions_beat_a_constant_guess_and_do_not_read_the_outcome(home):
    truth = [episode.succeeded for episode in Dataset(home / "new").stream(range(40), ())]
    blind, told = (Suggester(home / "world", home / name, CPU) for name in ("unlabelled", "new"))
    outcomes = [blind.outcome(number) for number in range(40)]
    assert outcomes == [told.outcome(number) for number in range(40)]
    right = sum(outcome.success == real for outcome, real in zip(outcomes, truth, strict=True))
    assert right >= max(sum(truth), 40 - sum(truth)) + 4
    assert {outcome.success_frame for outcome in outcomes} == {None, 7}


def test_an_unconfirmed_suggestion_is_stored_nowhere_and_gives_no_verdict(
    oneiro, home, serve_page, tmp_path, monkeypatch
):
    root = shutil.copytree(home / "unlabelled", tmp_path / "trials")
    Labelling(root).save(Label(0, True), Label(1, False))
    before = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}

    def look(app, address, announce):
        url = serve_page(app)
        while (overview := json.loads(get(url, "/api/overview")[1]))["model"]["waiting"]:
            time.sleep(0.05)
        assert [bool(e["suggested"]) for e in overview["episodes"]] == [False] * 2 + [True] * 38

    monkeypatch.setattr(served, "serve_page", look)
    result = oneiro("label", root, "--world", home / "world")
    assert (result["unlabelled"], result["model_labelled"], result["successes"]) == (38, 38, 1)
    assert {path: path.read_bytes() for path in root.rglob("*") if path.is_file()} == before
    assert "38 of 40 are unlabelled" in oneiro.refuses("compare", home / "new", root)


def test_another_robots_model_is_refused_and_another_task_gets_no_suggestion(
    oneiro, home, dots, tmp_path
):
    assert "can make no suggestions" in oneiro.refuses("label", dots, "--world", home / "world")
    assert "Leave out --world" in oneiro.refuses("label", dots, "--world", "w", "--all-success")
    world = shutil.copytree(home / "world", tmp_path / "world")
    config = world / "world.json"
    config.write_text(config.read_text().replace("reach the dot", "avoid the dot"))
    assert Suggester(world, home / "unlabelled", CPU).outcome(0) is None


def test_a_video_model_suggests_the_first_frame_of_a_lasting_success(
    dot_world, tmp_path, monkeypatch
):
    episodes = [dot_episode(number, 24) for number in range(2)]
    for episode, bright in zip(episodes, ([3, *range(13, 24)], [3]), strict=True):
        episode.frames[bright] = 255
    root = write_dataset(tmp_path / "data", episodes)
    suggester, success = Suggester(dot_world, root, CPU), World.success

    def brightness(self, window, frames, tasks):
        assert success(self, window, frames, tasks).shape == frames.shape[:2]
        return (frames.flatten(2).float().mean(dim=2) > 250).to(torch.float32)

    monkeypatch.setattr(World, "success", brightness)
    assert [suggester.outcome(number) for number in range(2)] == [Outcome(True, 13), Outcome(False)]


def test_a_model_that_fails_on_one_episode_goes_on_to_the_next():
    class Faulty:
        def outcome(self, number):
            return Outcome(bool(1 / number))

    with suggesting(Faulty(), [0, 1]) as suggestions:
        while suggestions.waiting:
            time.sleep(0.01)
    assert suggestions.outcomes == {1: Outcome(True)}
    assert "Episode 0 has no suggestion" in suggestions.failure


def test_one_key_confirms_a_suggestion_whose_frame_has_been_shown(page, serve_page, tmp_path):
    root = arm_dataset(tmp_path / "data", 4)
    offered = {0: Outcome(True, 6), 1: Outcome(False), 2: Outcome(True, 3), 3: Outcome(True, 3)}
    page.clock.install()
    page.goto(serve_page(labelling_page(Labelling(root), Suggestions(offered))))
    sees(page, "#suggested", "success from frame 6")
    sees(page, "#clock", "Frame 11 of 11")
    assert page.locator("#episodes").get_by_text("model-labelled").count() == 4
    sees(page, "#progress", "0 of 4")
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)  # Nothing plays from here on.
    page.keyboard.press("c")
    sees(page, "#title", "Episode 1")
    sees(page, "#clock", "Frame 0 of 11")
    page.keyboard.press("c")
    sees(page, "#clock", "Frame 11 of 11")
    sees(page, "#progress", "1 of 4")
    page.keyboard.press("c")
    sees(page, "#title", "Episode 2")
    for key in "fc":  # A person's own outcome is not replaced.
        page.keyboard.press(key)
    sees(page, "#progress", "3 of 4")
    page.get_by_text("Saved", exact=True).wait_for()
    saved = {n: (label.success, label.success_frame) for n, label in Dataset(root).labels.items()}
    assert saved == {0: (True, 6), 1: (False, None), 2: (False, None)}
