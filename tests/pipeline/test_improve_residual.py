"""`improve` with the residual method, which is its default."""

import json
from pathlib import Path

import huggingface_hub
import pytest
from reaching import write_base, write_encoder, write_recipe
from servers import command

from oneiro.algorithms.residual import latent_world
from oneiro.algorithms.residual import train as residual
from oneiro.core.files import fingerprint
from oneiro.data.dataset import Dataset
from oneiro.pipeline import simulator
from oneiro.pipeline.residual import plan, stages
from oneiro.pipeline.resolve import method_of

pytestmark = pytest.mark.usefixtures("reach")


@pytest.fixture
def line(tiny_encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_base(Path("base"))

    def line(*flags, env="reach/open", policy="base", out="run"):
        given = "--env", env, "--policy", policy, "--encoder", tiny_encoder, "--out", out
        return "improve", *flags, *given, "--workers", 1

    return line


@pytest.mark.parametrize(
    ("settings", "flag", "method"),
    [
        ({}, None, "residual"),
        ({"eval": {}, "residual": {}, "baseline": {}}, None, "residual"),
        *(({table: {}}, None, "finetune") for table in ("fit", "keyframes", "distill", "train")),
        ({"method": "Finetune"}, None, "finetune"),
        ({"method": "finetune"}, "residual", "residual"),
    ],
)
def test_the_method_is_the_flags_then_the_recipes_then_its_tables(settings, flag, method):
    assert method_of(settings, flag) == method


@pytest.mark.parametrize(
    ("flags", "recorded", "measured"),
    [
        ((), [100] * 3, 300),
        (("--budget", 400), [34, 33, 33], 300),
        (("--budget", 200), [17, 17, 16], 150),
    ],
)
def test_a_dry_run_shares_out_the_budget_and_writes_nothing(
    oneiro, line, flags, recorded, measured
):
    found = oneiro(*line("--dry-run", *flags))
    assert (found["recorded_episodes"], found["measured_episodes"]) == (recorded, measured)
    assert found["robot_minutes"] == pytest.approx((sum(recorded) + measured) * 0.8 / 60)
    assert oneiro.call(*line("--dry-run", *flags)) == 0
    assert len(oneiro.out.splitlines()) < 10
    assert "minutes" in oneiro.out
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("recipe", "flags", "cause"),
    [
        ("", ("--budget", 40), "Raise it"),
        ("", ("--cameras", "side"), "needs the camera top"),
        ("", ("--clone-rounds", 1), "--clone-rounds is not a flag of the method residual"),
        ("", ("--channel-budgets", "floor=0.1"), "no cost channel 'floor'"),
        ("[collect]\nnoise = [0.1]", (), 'set method = "finetune"'),
        (
            "[train]\niterations = 1",
            ("--method", "residual"),
            "'train' is a setting of fine-tuning",
        ),
        ("[train]\niterations = 1", (), "--encoder is not a flag of the method finetune"),
        ("[residual]\nexploration = 2", (), "exploration is 2"),
        ('method = "grpo"', (), "residual or finetune"),
        ('policy = "ws://127.0.0.1:1"', (), "only the command line"),
    ],
)
def test_a_mistake_is_refused_before_any_episode(oneiro, line, recipe, flags, cause):
    Path("recipe.toml").write_text(recipe)
    assert cause in oneiro.refuses(*line("recipe.toml", *flags))
    assert not Path("run").exists()


def test_a_long_chunk_is_checked_against_datasets_and_on_resuming(oneiro, line, monkeypatch):
    monkeypatch.setattr(plan, "MOST_CHUNK", 2)
    monkeypatch.setattr("oneiro.pipeline.improve.run_rounds", lambda *_: None)
    write_base(Path("long"), chunk=4)
    given = "--policy", "long", "--episodes", 1, "--workers", 1, "--observe", "calls"
    oneiro("collect", "reach", *given, "--out", "sparse")
    assert "collect --chunk 2" in oneiro.refuses(*line("--datasets", "sparse", policy="long"))

    oneiro(*line(policy="long"))
    stored = json.loads(Path("run/improve.json").read_text())
    stored["inputs"]["chunk"] *= 2  # As if a server had since halved its chunk.
    Path("run/improve.json").write_text(json.dumps(stored))
    assert "chunk: 8 against 4" in oneiro.refuses(*line("--resume", policy="long"))


def test_a_missing_download_is_refused_before_any_episode(oneiro, line, monkeypatch):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    said = oneiro.refuses("improve", "--env", "reach", "--policy", "base", "--out", "run")
    assert "hf download facebook/dinov2-small" in said
    assert not Path("run").exists()


@pytest.mark.slow
def test_it_promotes_a_better_policy_and_a_broken_run_ends_the_same(oneiro, line, monkeypatch):
    recipe = write_recipe(Path("recipe.toml"), budget=270, scenes=60, steps=150)
    found = oneiro(*line(recipe))
    last = found["rounds"][-1]
    assert (found["promoted"], found["real_episodes"], found["policy"]) == (True, 270, "run/policy")
    assert [one["measured"] is None for one in found["rounds"]] == [True, True, False]
    assert last["measured"]["success"] > last["measured_before"]["success"] + 0.25
    assert last["audit"] == "trusted"
    players = [Dataset(Path(f"run/rounds/{n}/episodes")).origin.settings["policy"] for n in (1, 3)]
    assert players == [fingerprint(Path(name)) for name in ("base", "run/rounds/2/train/policy")]
    assert Path("run/report.html").read_text().count("What the residual changes") == 3
    assert not Path("run/latents").exists()
    assert oneiro("inspect", "run")["promoted_rounds"] == [3]
    oneiro("export", "run", "--out", "exported")
    card = Path("exported/README.md").read_text()
    assert f"| This one | All | 60 | {100 * last['measured']['success']:.1f} %" in card
    assert str(Path.cwd()) not in card
    oneiro(
        "collect", "reach", "--policy", "exported", "--episodes", 2, "--out", "more", "--workers", 1
    )

    def stop(*_, **__):
        raise KeyboardInterrupt

    learning = [
        (stages, name) for name in ("fit_latent_world", "audit_latent_world", "train_residual")
    ]
    for module, stage in ((simulator, "collect"), *learning, (simulator, "evaluate")):
        with monkeypatch.context() as patch:
            patch.setattr(module, stage, stop)
            assert oneiro.call(*line(recipe, "--resume", out="broken")) == 130
    assert not Path("broken/policy").exists()
    assert "seed" in oneiro.refuses(*line("--resume", "--seed", 1, out="broken"))
    assert "method" in oneiro.refuses(*line("--resume", "--method", "finetune", out="broken"))
    assert oneiro(*line("--resume", out="broken"))["rounds"] == found["rounds"]
    assert fingerprint(Path("broken/policy")) == fingerprint(Path("run/policy"))


@pytest.mark.slow
def test_a_long_chunk_is_cut_short_and_a_still_delta_stays_still(oneiro, line, monkeypatch):
    for module in (plan, latent_world):
        monkeypatch.setattr(module, "MOST_CHUNK", 2)
    monkeypatch.setattr(residual, "_require_usable", lambda *_: None)
    write_base(Path("long"), drift=0.0, chunk=8)
    oneiro(*line(write_recipe(Path("recipe.toml"), budget=56), "--rounds", 1, policy="long"))
    assert Dataset(Path("run/rounds/1/episodes")).observed_every == 2
    assert "first 2 of the base policy's 8 actions" in Path("run/report.html").read_text()

    given = "--policy", "run/rounds/1/train/policy", "--episodes", 1, "--workers", 1
    oneiro("collect", "reach", *given, "--observe", "calls", "--out", "played")
    assert Dataset(Path("played")).observed_every == 2
    (episode,) = Dataset(Path("played")).stream([0])
    assert episode.actions.any(axis=0).tolist() == [False, True]


@pytest.mark.slow
def test_a_policy_that_never_succeeds_goes_on_with_demonstrations(oneiro, line):
    never = line(write_recipe(Path("recipe.toml")), env="reach/never")
    assert "--resume and --datasets" in oneiro.refuses(*never)
    kept = fingerprint(Path("run/rounds/1/episodes"), ["data/*/*"])
    assert len(Dataset(Path("run/rounds/1/episodes"))) == 10
    oneiro(
        "collect", "reach", "--policy", "expert", "--episodes", 4, "--out", "shown", "--workers", 1
    )
    found = oneiro(*never, "--resume", "--datasets", "shown")
    assert (len(found["rounds"]), found["promoted"]) == (3, False)
    assert fingerprint(Path("run/rounds/1/episodes"), ["data/*/*"]) == kept
    assert not Path("run/policy").exists()


@pytest.mark.slow
def test_after_a_failed_audit_it_fits_again_on_the_same_episodes(oneiro, line):
    recipe = write_recipe(Path("recipe.toml"), budget=140, scenes=10, steps=1)
    (failed,) = oneiro(*line(recipe, "--rounds", 1))["rounds"]
    assert (failed["audit"], failed["candidate"]) == ("failed", None)
    assert "change [residual.fit]" in failed["reason"]
    kept = fingerprint(Path("run/rounds/1/episodes"), ["data/*/*"])
    write_recipe(recipe, budget=140, scenes=10, steps=150)
    assert oneiro(*line(recipe, "--rounds", 1, "--resume"))["rounds"][0]["candidate"] == "train"
    assert fingerprint(Path("run/rounds/1/episodes"), ["data/*/*"]) == kept


@pytest.mark.slow
def test_a_served_policy_is_improved_and_must_be_named_again(oneiro, line):
    recipe = write_recipe(Path("recipe.toml"), budget=200, scenes=60, steps=200)
    with command("policy", "base", "--port", 0) as (_, url):
        assert oneiro(*line(recipe, "--rounds", 1, policy=url))["promoted"]
        measure = "eval", "reach", "--policy", "run/policy", "--episodes", 2, "--workers", 1
        assert "Pass --base" in oneiro.refuses(*measure)
        oneiro(*measure, "--base", url)
    assert (
        json.loads(Path("run/policy/policy.json").read_text())["residual"]["base"]["policy"] == url
    )


@pytest.mark.slow
def test_a_recipe_may_clone_its_baseline(oneiro, tiny_encoder, tmp_path):
    recipe = write_recipe(tmp_path / "recipe.toml", budget=30)
    tables = "[demonstrations]\nepisodes = 4\n[baseline]\nsteps = 1\nsize = { chunk = 2 }\n"
    recipe.write_text(f'env = "reach"\nrounds = 1\n{recipe.read_text()}{tables}')
    given = "--encoder", tiny_encoder, "--out", tmp_path / "run", "--workers", 1
    assert oneiro("improve", recipe, *given)["real_episodes"] == 30
    world = oneiro("inspect", tmp_path / "run/rounds/1/world")
    assert (world["episodes"], world["policy"]) == (14, str(tmp_path / "run/rounds/baseline"))


def test_a_resumed_run_keeps_its_simulator_its_encoder_and_its_datasets(oneiro, line, monkeypatch):
    for name in ("first", "second"):
        given = "--policy", "expert", "--episodes", 1, "--frames", "png", "--workers", 1
        oneiro("collect", "reach", *given, "--out", name)

    def stop(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(simulator, "collect", stop)
    assert oneiro.call(*line("--datasets", "first", "--simulator.simulator-timeout", 7)) == 130
    resumed = oneiro(*line("--resume", "--dry-run", "--datasets", "second"))["settings"]
    assert resumed["datasets"] == ["first", "second"]
    assert resumed["simulator"]["simulator_timeout"] == 7
    assert "vla.flow_steps" in oneiro.refuses(*line("--resume", "--vla.flow-steps", 2))
    other = "--encoder", write_encoder(Path("other"), width=4)
    assert "encoder_weights" in oneiro.refuses(*line("--resume"), *other)
