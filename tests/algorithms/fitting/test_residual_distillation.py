"""`fit policy --teacher`: a residual goes into the weights of its base."""

# ruff: noqa: F811

import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
from plugged import reacher  # noqa: F401
from policies.test_remote_policies import openpi_server
from policies.test_residual_policy import residual_over  # noqa: F401
from reaching import SPEC, write_base, write_recipe
from scenes import SPEC as DOTS
from scenes import dot_episode, write_dataset

import oneiro as api
from oneiro.algorithms.fitting import imitation, residual_distillation
from oneiro.algorithms.fitting.teacher import open_teacher
from oneiro.backend.noise import RowNoise, derive_seed
from oneiro.backend.weights import CPU
from oneiro.config.recipes import architecture_defaults
from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint, write_document
from oneiro.core.interfaces import Observation
from oneiro.core.limits import MotionLimits
from oneiro.core.monitor import SILENT
from oneiro.core.vla import NO_OPTIONS
from oneiro.data.corpus import Corpus
from oneiro.nn.actor import Actor
from oneiro.nn.dinov2 import open_encoder
from oneiro.nn.projection import Projection
from oneiro.nn.sizes import LatentSize
from oneiro.nn.support import Support
from oneiro.policies.config import PolicyConfig, Residual
from oneiro.policies.folders import own_config
from oneiro.policies.frozen import open_frozen
from oneiro.policies.plugins.naming import naming_plugins
from oneiro.policies.residual.correction import ResidualNetwork, save_residual

pytestmark = pytest.mark.usefixtures("reach")

ONE = "--workers", 1
BRIEF = "--steps", 3, "--batch", 4, *ONE


@pytest.fixture(scope="module")
def run(oneiro, reach, tiny_encoder, tmp_path_factory):
    """A run of `train`, beside its base, its episodes and its world model."""
    home = tmp_path_factory.mktemp("taught")
    base, episodes = write_base(home / "base"), home / "episodes"
    recording = "--episodes", 40, "--observe", "calls", "--noise", 0.2, "--frames", "png"
    oneiro("collect", "reach", "--policy", base, *recording, "--seed", 5, "--out", episodes, *ONE)
    given = "--kind", "latent", "--encoder", tiny_encoder, "--policy", base, "--critic-steps", 2
    oneiro("fit", "world", episodes, *given, *BRIEF, "--out", home / "world")
    training = "--iterations", 2, "--batch", 4, "--ignore-audit"
    oneiro("train", "--world", home / "world", *training, "--out", home / "run")
    return home / "run"


@pytest.fixture
def episodes(run):
    return run.with_name("episodes")


def changed(folder, **fields):
    config = own_config(folder)
    residual = replace(config.residual, **fields)
    write_document(folder / "policy.json", "policy", replace(config, residual=residual))
    return folder


def first_episode(dataset, spec, every):
    (episode,) = imitation.read_every(Corpus([dataset], spec.cameras, True, 0), {0: every}, 1)
    rows = np.arange(len(episode.frames))
    texts = (episode.instruction,) * len(rows)
    return episode, Observation(rows, episode.frames, episode.states[::every], texts)


def actions_of(folder, seen, spec):
    policy = open_frozen(str(folder), offered=spec).load("cpu")
    noise = RowNoise(derive_seed(0, "teacher", 0), len(seen.rows), CPU)
    return policy.act(seen.narrowed(spec, policy.spec), noise)


def labels_of(folder, episode, every):
    examples = open_teacher(folder, NO_OPTIONS).relabel([episode], every, 0, CPU, SILENT)
    return np.stack([example.actions for example in examples])


def test_the_base_learns_the_teachers_actions_and_not_the_recorded_ones(
    oneiro, residual_over, episodes, tmp_path
):
    base, out = write_base(tmp_path / "base"), tmp_path / "out"
    teacher = residual_over(base)
    before = fingerprint(base), fingerprint(teacher)
    oneiro("fit", "policy", episodes, "--teacher", teacher, "--out", out, "--steps", 150, *ONE)
    seen = first_episode(episodes, SPEC, 2)[1]
    wanted, old, new = (actions_of(folder, seen, SPEC) for folder in (teacher, base, out))
    assert np.abs(new - wanted).mean() < 0.25 * np.abs(old - wanted).mean()
    assert own_config(out).spec == own_config(base).spec  # It needs no further camera or state.
    assert (fingerprint(base), fingerprint(teacher)) == before


def test_a_policy_that_acts_far_from_its_base_is_not_written(oneiro, run, tmp_path, monkeypatch):
    out = tmp_path / "out"
    line = "fit", "policy", "--teacher", run, "--out", out, *BRIEF, "--rate"
    assert oneiro(*line, 1e-9)["change"] == pytest.approx(0, abs=1e-4)
    shutil.rmtree(out)
    assert "--largest-change above" in oneiro.refuses(*line, 100)
    assert not (out / "policy.json").exists()
    monkeypatch.setattr(imitation, "_shift", None)  # The refused fit is kept, and not repeated.
    assert oneiro(*line, 100, "--largest-change", 10)["change"] > 2
    assert (out / "policy.json").exists()


def test_the_labels_are_what_a_stack_of_residuals_plays(residual_over, episodes, tmp_path):
    first = residual_over(write_base(tmp_path / "base", chunk=4))
    second = changed(residual_over(first, folder="second"), chunk=2)
    episode, seen = first_episode(episodes, SPEC, 2)
    labels = labels_of(second, episode, 2)
    assert np.array_equal(labels[:, :2], actions_of(second, seen, SPEC))
    assert not np.allclose(labels[:, :2], actions_of(first, seen, SPEC)[:, :2])


def test_a_run_is_enough_and_its_scenes_are_carried_but_no_result(oneiro, run, tmp_path):
    result = api.fit_policy(teacher=run, out=tmp_path / "out", steps=3, workers=1)
    assert (result.episodes, result.frames) == (40, 160)
    assert (result.teacher, result.base) == (str(run / "policy"), str(run.with_name("base")))
    assert own_config(tmp_path / "out").seen_scenes == ("reach:5",)
    assert {path.name for path in (tmp_path / "out").glob("[!.]*")} == {
        "policy.json",
        "model.safetensors",
    }
    assert oneiro.call("fit", "policy", "--teacher", run, "--out", tmp_path / "b", *BRIEF) == 0
    assert "nothing has measured it" in oneiro.out


def test_scenes_that_only_the_residual_learned_from_are_carried(oneiro, run, tmp_path):
    other, out = tmp_path / "other", tmp_path / "out"
    oneiro("collect", "reach", "--policy", "expert", "--episodes", 2, "--out", other, *ONE)
    assert oneiro("fit", "policy", other, "--teacher", run, "--out", out, *BRIEF)["episodes"] == 2
    assert own_config(out).seen_scenes == ("reach:0", "reach:5")


@pytest.mark.slow
def test_a_run_of_improve_may_have_moved(oneiro, tiny_encoder, tmp_path):
    run, recipe = tmp_path / "run", write_recipe(tmp_path / "small.toml", steps=2)
    given = "--env", "reach", "--policy", write_base(tmp_path / "base"), "--encoder", tiny_encoder
    oneiro("improve", recipe, *given, "--rounds", 1, "--out", run, *ONE)
    moved = run.rename(tmp_path / "moved")
    line = "fit", "policy", "--teacher", moved, "--out", tmp_path / "out", *BRIEF
    assert "has shown none to be better" in oneiro.refuses(*line)
    training = "--iterations", 2, "--batch", 4, "--ignore-audit", "--out", tmp_path / "trained"
    oneiro("train", "--world", moved / "rounds/1/world", *training)
    shutil.copytree(tmp_path / "trained/policy", moved / "policy")  # As if it had been promoted.
    assert oneiro(*line)["episodes"] == 30
    shutil.rmtree(moved / "rounds/1/episodes")
    assert "is gone. Name the recorded episodes" in oneiro.refuses(*line, "--overwrite")


def test_the_built_in_policy_is_cut_to_the_residuals_chunk(
    oneiro, residual_over, vlas, dots, tmp_path
):
    teacher = changed(residual_over(vlas / "mini", DOTS), chunk=3)
    seen = first_episode(dots, DOTS, 3)[1]
    student = open_teacher(teacher, NO_OPTIONS).student.load(CPU)
    whole = actions_of(vlas / "mini", seen, DOTS)
    assert student.act(seen.narrowed(DOTS, student.spec)) == pytest.approx(whole[:, :3])
    result = oneiro("fit", "policy", dots, "--teacher", teacher, "--out", tmp_path / "out", *BRIEF)
    assert result["frames"] == 20 * 24 // 3
    assert actions_of(tmp_path / "out", seen, DOTS).shape[1] == 3


@pytest.mark.slow
def test_pi05_keeps_its_layout_and_its_plan_beyond_the_chunk(
    oneiro, residual_over, vlas, dots, tmp_path
):
    base, out = vlas / "pi05", tmp_path / "out"
    teacher = changed(residual_over(base, DOTS), chunk=3)
    episode, seen = first_episode(dots, DOTS, 3)
    labels, plans = labels_of(teacher, episode, 3), actions_of(base, seen, DOTS)
    assert labels.shape[1] == own_config(base).vla.horizon > plans.shape[1]
    assert labels[:, :3] == pytest.approx(actions_of(teacher, seen, DOTS), abs=1e-6)
    shifted = DOTS.action.nudged(plans[:, 3:], labels[:, 2:3] - plans[:, 2:3])
    assert labels[:, 3 : plans.shape[1]] == pytest.approx(shifted, abs=1e-6)

    oneiro("fit", "policy", dots, "--teacher", teacher, "--out", out, *BRIEF)
    files = ({path.relative_to(top) for path in top.rglob("[!.]*")} for top in (base, out))
    assert next(files) == next(files)
    assert own_config(out).vla == replace(own_config(base).vla, chunk=3)
    assert not np.allclose(actions_of(out, seen, DOTS), plans[:, :3])


@pytest.mark.slow
def test_only_a_small_pi05_learns_faster_than_in_fine_tuning(
    oneiro, residual_over, vlas, dots, tmp_path, monkeypatch
):
    def refuse(teacher, datasets, settings, *others, **options):
        rates.append(settings.rate)
        raise OneiroError("That is enough.")

    rates, teacher = [], residual_over(vlas / "pi05", DOTS)
    monkeypatch.setattr("oneiro.algorithms.fitting.residual_distillation.distil_residual", refuse)
    for largest_small in (10**9, 1):
        monkeypatch.setattr("oneiro.policies.footprint.LARGEST_SMALL", largest_small)
        oneiro.refuses("fit", "policy", dots, "--teacher", teacher, "--out", tmp_path / "out")
    assert rates[0] > rates[1] == architecture_defaults("pi05", "tune")["rate"]


@pytest.mark.slow
def test_it_warns_of_a_chunk_that_cannot_be_cut(oneiro, residual_over, vlas, dots, tmp_path):
    teacher = changed(residual_over(vlas / "openvla_oft", DOTS), chunk=6)
    oneiro("fit", "policy", dots, "--teacher", teacher, "--out", tmp_path / "out", *BRIEF)
    assert "`oneiro eval --chunk 6`" in oneiro.err


def test_it_warns_that_a_robots_motion_is_no_longer_limited(
    oneiro, tiny_encoder, episodes, tmp_path
):
    limits = MotionLimits((0.1, 0.1), (-0.5, 0), (0.5, 1), (1, 1), (1, 1))
    teacher = write_limited(tmp_path, tiny_encoder, limits)
    oneiro("fit", "policy", episodes, "--teacher", teacher, "--out", tmp_path / "out", *BRIEF)
    assert "will not have the residual's motion limits" in oneiro.err
    assert labels_of(teacher, first_episode(episodes, SPEC, 2)[0], 2)[..., 0].max() == 0.5


def test_the_bases_licence_follows_its_weights(oneiro, tiny_encoder, tmp_path):
    limits = MotionLimits((0.1, 0.1), (-1, -1), (1, 1), (1, 1), (1, 1))
    teacher, out = write_limited(tmp_path, tiny_encoder, limits), tmp_path / "out"
    (tmp_path / "base/LICENSE").write_text("The base's terms.")
    data = tmp_path / "data"
    oneiro("collect", "reach", "--policy", tmp_path / "base", "--episodes", 2, "--out", data, *ONE)
    oneiro("fit", "policy", data, "--teacher", teacher, "--out", out, *BRIEF)
    assert (out / "LICENSE").read_text() == "The base's terms."


def test_only_the_card_of_a_limited_residual_offers_it_for_a_robot(
    oneiro, tiny_encoder, residual_over, tmp_path
):
    limits = MotionLimits((0.1, 0.1), (-1, -1), (1, 1), (1, 1), (1, 1))
    limited = write_limited(tmp_path, tiny_encoder, limits)
    for folder in (limited, residual_over(tmp_path / "base")):
        oneiro("export", folder, "--out", tmp_path / "out", "--overwrite")
        card = (tmp_path / "out/README.md").read_text()
        assert ("lerobot-rollout" in card) == (folder == limited)


def write_limited(home, encoder, limits):
    base, files = open_frozen(str(write_base(home / "base", drift=0.9))), open_encoder(encoder)
    size = LatentSize(files.size, 0, 4, 4, 16)
    projection = Projection(SPEC, size)
    actor = Actor(projection.size, size.hidden, SPEC.action.size)
    residual = Residual(base.record, size, base.chunk, limits=limits)
    network = ResidualNetwork(projection, actor, Support(projection.size))
    config = PolicyConfig("residual", SPEC, residual=residual)
    save_residual(home / "limited", config, files.load(CPU), network)
    return home / "limited"


def test_frames_are_taken_further_apart_where_memory_asks(oneiro, run, tmp_path, monkeypatch):
    for module in (imitation, residual_distillation):
        monkeypatch.setattr(module, "MAX_FRAME_BYTES", 130 * 3 * SPEC.pixels)
    line = "fit", "policy", "--teacher", run, "--out", tmp_path / "out", *BRIEF
    assert "Raise --every" in oneiro.refuses(*line, "--every", 2)
    assert oneiro(*line)["frames"] == 80


def test_it_resumes_to_the_same_weights_and_only_with_the_same_teacher(
    oneiro, run, residual_over, episodes, tmp_path, monkeypatch
):
    line = "fit", "policy", episodes, "--steps", 6, *ONE, "--resume", "--out"
    oneiro(*line, tmp_path / "whole", "--teacher", run)
    real, calls = imitation._shift, []

    def interrupting(*arguments):
        calls.append(None)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return real(*arguments)

    monkeypatch.setattr(imitation, "_shift", interrupting)
    assert oneiro.call(*line, tmp_path / "out", "--teacher", run) == 130
    other = residual_over(run.with_name("base"))
    assert "teacher" in oneiro.refuses(*line, tmp_path / "out", "--teacher", other)
    for _ in range(2):
        assert oneiro(*line, tmp_path / "out", "--teacher", run)["steps"] == len(calls) == 6
    assert fingerprint(tmp_path / "out") == fingerprint(tmp_path / "whole")


def test_mistakes_are_refused_before_anything_is_written(
    oneiro, run, residual_over, dots, episodes, tmp_path
):
    base = write_base(tmp_path / "base")
    teacher, line = residual_over(base), ("fit", "policy", "--out", tmp_path / "out", "--teacher")
    assert "is not a residual" in oneiro.refuses(*line, base)
    assert "lies in no run. Name the recorded episodes" in oneiro.refuses(*line, teacher)
    assert "Leave out --init" in oneiro.refuses(*line, run, "--init", base)
    assert "top" in oneiro.refuses(*line, run, dots)
    for own in (base, teacher):
        over = "fit", "policy", episodes, "--teacher", teacher, "--out", own, "--overwrite"
        assert "would be overwritten" in oneiro.refuses(*over)
    assert not (tmp_path / "out").exists()


def test_a_served_base_is_refused_unless_its_folder_is_given(
    oneiro, residual_over, episodes, tmp_path
):
    base = write_base(tmp_path / "base")
    teacher = residual_over(base)
    line = "fit", "policy", episodes, "--teacher", teacher, "--out", tmp_path / "out", *BRIEF
    with openpi_server(lambda _: np.zeros((2, 2), np.float32)) as (url, asked):
        changed(teacher, base=replace(own_config(teacher).residual.base, policy=url))
        for named in ((), ("--base", url)):
            assert "so Oneiro cannot change its weights" in oneiro.refuses(*line, *named)
    assert not asked
    assert oneiro(*line, "--base", base)["base"] == str(base)


def test_a_plugin_needs_a_loss(oneiro, reacher, residual_over, tmp_path):
    spec, named = replace(DOTS, cameras=("front", "wrist")), ("--plugin", "reacher:load")
    dataset = write_dataset(tmp_path / "dataset", [dot_episode(0, 24)], spec=spec)
    with naming_plugins(named):
        teacher = residual_over("reacher:load", spec)
    line = "fit", "policy", dataset, "--teacher", teacher, *named, *BRIEF, "--out"
    assert oneiro(*line, tmp_path / "out")["episodes"] == 1
    reacher({"def loss(": "def other("})
    assert "cannot fine-tune its base" in oneiro.refuses(*line, tmp_path / "refused")
