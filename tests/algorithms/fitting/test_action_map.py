"""Taking a world to a like robot with other conventions, without losing what it knows."""

import copy
from dataclasses import replace

import pytest
import torch
from scenes import SPEC, TINY_WORLD, dot_episode, write_dataset

from oneiro.algorithms.fitting.action_map import FIRST_WEIGHTS, mapped_actions
from oneiro.backend.weights import CPU, read_tensors
from oneiro.core.files import fingerprint
from oneiro.world_model.video.dit import DiT
from oneiro.world_model.video.loading import load_world

pytestmark = pytest.mark.slow

DEMOS = [dot_episode(number, 24, success_at=15 if number % 2 else None) for number in range(12)]
KEEPING = "--map-actions", "--train-decoder", "--videos", 0, *TINY_WORLD


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    """The dot scene, steered by where the dot is to be."""
    kinds = ("absolute",) * SPEC.action.size
    spec = replace(SPEC, action=replace(SPEC.action, kinds=kinds, rests_at_pose=True))
    episodes = [replace(episode, actions=episode.actions.cumsum(0) / 24) for episode in DEMOS]
    return write_dataset(tmp_path_factory.mktemp("targets") / "data", episodes, spec=spec)


@pytest.fixture(scope="module")
def mapped(oneiro, targets, dot_world, tmp_path_factory):
    out = tmp_path_factory.mktemp("mapped") / "world"
    oneiro("fit", "world", targets, "--init", dot_world, "--out", out, *KEEPING)
    return out


@pytest.mark.parametrize("seed", range(3))
def test_the_folded_map_does_what_the_old_layers_do_with_mapped_actions(dot_world, seed):
    torch.manual_seed(seed)
    world, features = load_world(dot_world, CPU), 3 + seed
    old, config = world.dynamics, world.config
    new = DiT(config.dynamics, config.latent_shape, features)
    weights = copy.deepcopy(old.state_dict())
    first = tuple(weights.pop(name) for name in FIRST_WEIGHTS)
    new.load_state_dict(weights, strict=False)
    channels, *cells = config.latent_shape
    given = torch.randn(2, channels, 4, *cells), torch.full((2,), 1000.0)
    actions = torch.randn(2, 13, features)

    with mapped_actions(new, first) as mapping:
        learners = {id(weight) for weight in new.parameters() if weight.requires_grad}
        assert learners == {id(mapping.weight), id(mapping.bias)}
        for weight in mapping.parameters():
            torch.nn.init.normal_(weight)
        expected = old(*given, mapping(actions))
        torch.testing.assert_close(new(*given, actions), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(new(*given, actions), expected, atol=1e-4, rtol=1e-4)
    assert new.state_dict().keys() == old.state_dict().keys()
    assert all(weight.requires_grad for weight in new.parameters())


def test_a_fit_that_stopped_after_the_map_ends_the_same(
    oneiro, targets, dot_world, mapped, tmp_path, monkeypatch
):
    def stop(*_):
        raise KeyboardInterrupt

    line = "fit", "world", targets, "--init", dot_world, "--out", tmp_path / "world", *KEEPING
    with monkeypatch.context() as patch:
        patch.setattr("oneiro.algorithms.fitting.stages.nullcontext", stop)
        assert oneiro.call(*line) == 130
    oneiro(*line, "--resume")
    assert fingerprint(tmp_path / "world") == fingerprint(mapped)


def test_the_dynamics_read_each_target_and_its_change(mapped):
    world = load_world(mapped, CPU)
    size = world.config.spec.action.size
    ramp = torch.tensor([0.9, 0.0, 0.1, 0.15, 0.15, 0.9, *[0.9] * 7])
    actions = ramp[None, :, None] * world.action_scale + world.action_center
    read = world.scale_actions(actions)[0]
    torch.testing.assert_close(read[:, :size], ramp[:, None].expand(-1, size))
    changes = torch.tensor([0, 0.6, 0.6, 0.3, 0, 3, *[0] * 7])
    torch.testing.assert_close(read[:, size:], changes[:, None].expand(-1, size))


def test_the_decoder_learns_and_the_latents_stay(mapped, dot_world):
    old, new = (read_tensors(world / "codec.safetensors") for world in (dot_world, mapped))
    changed = {name.split(".")[0] for name in old if not torch.equal(old[name], new[name])}
    assert changed == {"decoder", "to_frames"}


def test_the_old_action_layers_are_kept(mapped, dot_world):
    old, new = (read_tensors(world / "dynamics.safetensors") for world in (dot_world, mapped))
    for name in ("action_mlp1.2.weight", "action_mlp2.2.weight"):
        assert torch.cosine_similarity(old[name].flatten(), new[name].flatten(), dim=0) > 0.9


def test_a_refit_says_when_it_leaves_out_a_camera(oneiro, dots, tmp_path):
    fit = "fit", "world", dots, "--videos", 0, *TINY_WORLD
    oneiro(*fit, "--cameras", "left", "--out", tmp_path / "first")
    oneiro(*fit, "--init", tmp_path / "first", "--out", tmp_path / "next")
    assert "imagines only left" in oneiro.err


@pytest.mark.parametrize("new", [False, True])
def test_the_success_head_begins_afresh_only_if_asked(oneiro, dots, dot_world, tmp_path, new):
    given = "--init", dot_world, "--out", tmp_path / "next", "--videos", 0, "--seed", 5
    oneiro("fit", "world", dots, *given, *TINY_WORLD, *["--new-head"] * new)
    stems = (read_tensors(w / "head.safetensors")["stem.weight"] for w in (dot_world, given[3]))
    assert (torch.cosine_similarity(*(stem.flatten() for stem in stems), dim=0) < 0.5) == new


@pytest.mark.parametrize(
    ("flags", "changes"), [((), True), (("--map-actions",), True), (("--new-actions", True), False)]
)
def test_a_refit_goes_on_from_it(oneiro, targets, mapped, tmp_path, flags, changes):
    given = "--init", mapped, "--out", tmp_path / "next", "--videos", 0, *TINY_WORLD
    found = oneiro("fit", "world", targets, *given, *flags)
    assert ("action_map" in found) == ("--map-actions" in flags)
    assert load_world(tmp_path / "next", CPU).config.action_changes == changes


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--map-actions", "needs a world to start from"),
        ("--train-decoder", "needs a world to start from"),
        ("--init WORLD --train-decoder --train-codec", "one of the two"),
        ("--init WORLD --map-actions --new-actions False", "Leave out new_actions"),
    ],
)
def test_settings_that_cannot_hold_are_named(oneiro, targets, dot_world, tmp_path, flags, cause):
    words = [dot_world if word == "WORLD" else word for word in flags.split()]
    assert cause in oneiro.refuses("fit", "world", targets, "--out", tmp_path / "new", *words)
