"""`fit world --kind latent`, and `audit`, `train`, `eval --world` and `report` on what it makes."""

import json
import shutil
import signal
from dataclasses import replace

import pytest
import torch
from reaching import CHUNK, SPEC, write_base, write_encoder
from scenes import write_dataset

from oneiro.algorithms.residual import train as residual
from oneiro.algorithms.residual.latent_world import fit_model
from oneiro.algorithms.residual.settings import DynamicsSettings
from oneiro.backend.weights import CPU, read_tensors, write_tensors
from oneiro.data import layout
from oneiro.data.dataset import Dataset
from oneiro.evaluation.audits.cross_validation import cross_validate
from oneiro.nn.image_encoder import ImageEncoder
from oneiro.runs.fit_folder import FitFolder
from oneiro.world_model.latent.folder import TRANSITIONS_FILE, FittedWorld, load_latent_world
from oneiro.world_model.latent.model import LatentWorld

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("reach")]

ONE = "--workers", 1
LEARNING = "--steps", 300, "--critic-steps", 75, "--batch", 64
BRIEF = "--steps", 2, "--critic-steps", 2, "--batch", 4
TRAINING = "--iterations", 200, "--batch", 64, "--learning-rate", 2e-3


@pytest.fixture(scope="module")
def home(oneiro, reach, tiny_encoder, tmp_path_factory):
    """A base policy, 200 of its episodes, 12 demonstrations and a world model of the former."""
    home = tmp_path_factory.mktemp("latent")
    base, noise = write_base(home / "base"), ("--noise", 0.2, "--vary-noise", "--frames", "png")
    recording = "--policy", base, "--episodes", 200, "--observe", "calls", *noise
    oneiro("collect", "reach", *recording, "--out", home / "episodes", *ONE)
    showing = "--policy", "expert", "--episodes", 12, "--seed", 1
    oneiro("collect", "reach", *showing, "--out", home / "shown", *ONE)
    given = "--kind", "latent", "--encoder", tiny_encoder, "--policy", base, *ONE, *LEARNING
    oneiro("fit", "world", home / "episodes", *given, "--out", home / "world")
    return home


@pytest.fixture
def fit(oneiro, tiny_encoder, tmp_path):
    def line(*words):
        given = "--kind", "latent", "--encoder", tiny_encoder, "--out", tmp_path / "world"
        return "fit", "world", *words, *given, *ONE, *BRIEF

    return line


def measured(oneiro, policy, baseline):
    given = "--policy", policy, "--baseline", baseline, "--episodes", 150, "--videos", 0
    return oneiro("eval", "reach", *given, *ONE)


def test_a_residual_is_better_and_its_estimate_is_near_the_truth(oneiro, home, tmp_path):
    audit = oneiro("audit", home / "world")
    assert (audit["trusted"], audit["episodes"]) == (True, 200)
    assert audit == oneiro("audit", home / "world", home / "episodes")
    run = tmp_path / "run"
    trained = oneiro("train", "--world", home / "world", "--out", run, *TRAINING)
    result = measured(oneiro, run / "policy", home / "base")
    assert result["verdict"] == "better"
    assert result["success"] > result["baseline"]["success"] + 0.25

    given = "--policy", run, "--baseline", home / "base"
    new, old = oneiro("eval", "--world", home / "world", *given)["ranking"]
    assert (new["policy"], old["policy"]) == (str(run / "policy"), str(home / "base"))
    assert new["imagined_success"] == pytest.approx(trained["imagined"]["success"], abs=1e-4)
    assert old["imagined_success"] == pytest.approx(result["baseline"]["success"], abs=0.12)
    assert old["imagined_success"] + 0.03 < new["imagined_success"] < result["success"] + 0.15
    assert oneiro.call("eval", "--world", home / "world", *given) == 0
    assert "imagined unsafe" in oneiro.out

    oneiro("report", run)
    assert "What the residual changes" in (run / "report.html").read_text()
    assert oneiro("train", "--out", run, "--resume") == trained
    assert "iterations" in oneiro.refuses("train", "--out", run, "--resume", "--iterations", 3)
    assert "--overwrite" in oneiro.refuses("train", "--world", home / "world", "--out", run)
    assert oneiro("inspect", run)["iterations"] == 200


def test_the_bases_safety_restrains_it_and_a_budget_more_so(oneiro, home, tmp_path, monkeypatch):
    """A third of the dots lie beyond the wall, so success and safety pull apart."""

    def trained(name, *flags):
        oneiro("train", "--world", home / "world", "--out", tmp_path / name, *TRAINING, *flags)
        given = "--policy", tmp_path / name / "policy", "--episodes", 150, "--videos", 0
        return oneiro("eval", "reach", *given, *ONE)

    default, safe = trained("default"), trained("safe", "--safety-budget", 0.02)
    monkeypatch.setattr(residual, "GAINS", replace(residual.GAINS, cap=0.0))
    free = trained("free")
    assert free["unsafe"] > default["unsafe"] + 0.05
    assert safe["unsafe"] < min(default["unsafe"], free["unsafe"] / 2)
    assert safe["success"] > 0.4


@pytest.mark.parametrize(
    ("spoiled", "finding"),
    [("events", "Its reward model"), ("residuals", "episodes that explore"), ("latents", "short")],
)
def test_the_audit_fails_a_model_of_shuffled_episodes(home, spoiled, finding):
    world = load_latent_world(home / "world", CPU)
    torch.manual_seed(0)
    values = getattr(world.data, spoiled)
    if spoiled == "latents":  # Each moves at random, so that no change is the best guess.
        values = torch.randn_like(values).cumsum(dim=0) / 20
    else:
        values = values[torch.randperm(len(values))]
    data, model = replace(world.data, **{spoiled: values}), LatentWorld(world.model.config)
    fit_model(model, data, DynamicsSettings(steps=200, critic_steps=50, batch=32))
    found = cross_validate(model, data)
    assert found.failed
    assert finding in " ".join(found.reasons)


def test_train_refuses_a_model_that_fails_its_audit(oneiro, home, fit, tmp_path):
    oneiro(*fit(home / "episodes", "--policy", home / "base"))
    line = "train", "--world", tmp_path / "world", "--out", tmp_path / "run", "--iterations", 1
    assert "failed its audit" in oneiro.refuses(*line)
    assert not (tmp_path / "run").exists()
    oneiro(*line, "--ignore-audit")


def test_it_learns_from_a_strangers_demonstrations_with_other_cameras(oneiro, home, fit, tmp_path):
    episodes = Dataset(home / "shown").stream(range(12), ["top"])
    plain = [replace(e, scene=None, violations=e.violations[:, :0]) for e in episodes]
    spec = replace(SPEC, cameras=("top",), cost_channels=())
    foreign = write_dataset(tmp_path / "foreign", plain, video=True, spec=spec)
    (foreign / layout.ORIGIN).unlink()
    found = oneiro(*fit(foreign, home / "episodes", "--policy", home / "base"))
    assert (found["cameras"], found["episodes"], found["chunk"]) == (["top"], 212, CHUNK)
    data = load_latent_world(tmp_path / "world", CPU).data
    shown = data.datasets == 0
    assert data.labelled[shown].sum(dim=0).tolist() == [shown.sum(), 0, 0]
    assert data.outcomes[:12, 0].all()
    assert not data.reachable[shown].any()
    assert data.reachable[~shown].float().mean() > 0.95
    # The expert closes its gripper, where the base leaves it at 0.
    assert data.residuals[shown, 1].tolist() == pytest.approx([1 / 0.6] * shown.sum(), abs=1e-3)
    assert oneiro("audit", home / "world", home / "shown")["successes"] == 12


def test_a_model_is_fitted_again_for_a_policy_that_it_does_not_know(oneiro, home, fit, tmp_path):
    episodes = shutil.copytree(home / "episodes", tmp_path / "episodes")
    assert oneiro(*fit(episodes))["policy"] is None
    assert "no --policy" in oneiro("audit", tmp_path / "world")["warnings"][-1]
    line = "train", "--world", tmp_path / "world", "--iterations", 1, "--ignore-audit", "--out"
    assert "--policy" in oneiro.refuses(*line, tmp_path / "run")
    oneiro(*line, tmp_path / "run", "--policy", home / "base")
    assert "again" in oneiro.err
    oneiro("eval", "--world", tmp_path / "world", "--policy", tmp_path / "run")
    shutil.rmtree(episodes)
    assert "is gone" in oneiro.refuses(*line, tmp_path / "other", "--policy", home / "base")


def test_a_residual_over_a_still_base_is_known_to_its_world(oneiro, home, fit, tmp_path):
    oneiro(*fit(home / "episodes"))
    still, world = write_base(tmp_path / "still", drift=0.0), ("--world", tmp_path / "world")
    training = "--policy", still, "--iterations", 1, "--ignore-audit", "--out", tmp_path / "run"
    oneiro("train", *world, *training)
    oneiro("eval", *world, "--policy", tmp_path / "run")
    assert f"again, for {still}" in oneiro.err


def test_it_spares_a_video_fit_and_resumes_only_with_its_encoder(oneiro, home, fit, tmp_path):
    unfinished = FitFolder(tmp_path / "world", {})
    unfinished.open(resume=False, overwrite=False)
    (unfinished.work / "codec.safetensors").touch()
    assert "--overwrite" in oneiro.refuses(*fit(home / "shown"))
    assert unfinished.begun

    oneiro(*fit(home / "shown"), "--overwrite")
    other = "--encoder", write_encoder(tmp_path / "other", width=4)
    assert "encoder_weights" in oneiro.refuses(*fit(home / "shown"), "--resume", *other)
    assert "--episodes" in oneiro.refuses("audit", tmp_path / "world", "--episodes", 3)


def test_ctrl_c_does_not_cost_a_finished_fit_or_training(oneiro, home, fit, tmp_path, monkeypatch):
    def interrupted(save):
        return lambda *given: (signal.raise_signal(signal.SIGINT), save(*given))

    monkeypatch.setattr(FittedWorld, "save", interrupted(FittedWorld.save))
    assert oneiro.call(*fit(home / "shown")) == 130
    assert load_latent_world(tmp_path / "world", CPU)
    monkeypatch.setattr(residual, "save_residual", interrupted(residual.save_residual))
    line = "train", "--world", home / "world", "--iterations", 2, "--out", tmp_path / "run"
    assert oneiro.call(*line) == 130
    assert (tmp_path / "run/policy/policy.json").is_file()


def test_features_are_computed_once_whatever_the_policy(oneiro, home, fit, tmp_path, monkeypatch):
    line = *fit(home / "shown"), "--cache", tmp_path / "cache", "--overwrite", "--policy"
    oneiro(*line, write_base(tmp_path / "one", drift=0.5))
    first = read_tensors(tmp_path / "world" / TRANSITIONS_FILE)["latents"].clone()
    monkeypatch.setattr(ImageEncoder, "forward", None)
    oneiro(*line, write_base(tmp_path / "other", drift=0.25))
    second = read_tensors(tmp_path / "world" / TRANSITIONS_FILE)["latents"]
    assert torch.equal(first[:, 8:], second[:, 8:])
    assert (first[:, :8].unique().tolist(), second[:, :8].unique().tolist()) == ([0.5], [0.25])


def test_each_instruction_is_a_task_with_an_estimate_of_its_own(oneiro, home, fit, tmp_path):
    episodes = [
        replace(episode, instruction="Win." if episode.succeeded else "lose")
        for episode in Dataset(home / "episodes").stream(range(60))
    ]
    oneiro(*fit(write_dataset(tmp_path / "two", episodes, spec=SPEC), "--policy", home / "base"))
    (score,) = oneiro("eval", "--world", tmp_path / "world", "--policy", home / "base")["ranking"]
    tasks = score["imagined_tasks"]
    assert tasks["lose"]["imagined_success"] < 0.1 < 0.9 < tasks["Win."]["imagined_success"]
    assert len(load_latent_world(tmp_path / "world", CPU).data.latents[:, -1].unique()) == 2


def test_bad_inputs_name_their_remedy(oneiro, home, fit, tmp_path):
    never = "--policy", home / "base", "--episodes", 10, "--out", tmp_path / "never", *ONE
    oneiro("collect", "reach/never", *never)
    assert "such as demonstrations" in oneiro.refuses(*fit(tmp_path / "never"))
    assert "cannot be a base" in oneiro.refuses(*fit(home / "shown", "--policy", "expert"))
    assert "draws no frames" in oneiro.refuses(
        "distill", home / "world", home / "shown", "--out", tmp_path / "student"
    )
    oneiro(*fit(home / "shown", "--policy", home / "base"))
    assert "no failure" in oneiro.refuses(
        "train", "--world", tmp_path / "world", "--out", tmp_path / "run"
    )
    assert "seed" in oneiro.refuses(*fit(home / "shown"), "--resume", "--seed", 1)

    path = tmp_path / "world" / TRANSITIONS_FILE
    write_tensors(path, {name: values[:-1].clone() for name, values in read_tensors(path).items()})
    assert TRANSITIONS_FILE in oneiro.refuses("inspect", tmp_path / "world")
    config = json.loads((tmp_path / "world/world.json").read_text())
    config["size"]["encoder"]["heads"] = 3
    (tmp_path / "world/world.json").write_text(json.dumps(config))
    assert "'encoder'" in oneiro.refuses("audit", tmp_path / "world")
