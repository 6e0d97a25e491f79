"""OpenVLA-OFT's official variant: a regression head, the state and a wrist camera."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checkpoints import LIBERO_STATE, WIDTH, acts, add_regression_head, oft_checkpoint, seen_by
from policies.test_residual_policy import actions, require_bounded_change, residual_over  # noqa: F401
from safetensors.torch import load_file
from servers import command

from oneiro.backend.weights import CPU
from oneiro.core.errors import OneiroError
from oneiro.core.libero import LIBERO_ENV
from oneiro.core.vla import VlaOptions
from oneiro.policies.loading import load_policy, open_policy
from oneiro.policies.openvla.regression import centre_cropped, shrunk

pytest.importorskip("tokenizers", reason="needs the extra `vla`")

STATE = np.array([0.3, 0.1, 1.0, 3.0, 0.0, 0.0, 0.03, -0.03])
HEAD = "action_head--150000_checkpoint.pt"
ON_TABLETOP = (
    *("--vla.cameras", "front", "wrist", "--vla.chunk", 8),
    *("--vla.flip-gripper", False, "--vla.bounds", "quantiles"),
)


@pytest.fixture
def official(tmp_path):
    add_regression_head(folder := oft_checkpoint(tmp_path / "official"))
    return folder


@pytest.fixture
def for_tabletop(tmp_path):
    actions, state = ([-1.0] * 4, [1.0] * 4), ([-20.0] * 4, [20.0] * 4)
    add_regression_head(folder := oft_checkpoint(tmp_path / "policy", "pad", actions, state), 4, 4)
    return folder


@pytest.mark.slow
def test_its_actions_are_those_of_transformers_llama_under_the_head(tmp_path):
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    parts = add_regression_head(folder := oft_checkpoint(tmp_path / "official"))
    policy = load_policy(folder, CPU)
    assert policy.spec.cameras == ("image", "wrist_image")
    stored, prefix = load_file(folder / "model.safetensors"), "language_model.model."
    config = transformers.LlamaConfig(
        vocab_size=policy.checkpoint_spec.vocabulary, hidden_size=WIDTH,
        intermediate_size=3 * WIDTH,
        num_hidden_layers=1, num_attention_heads=2,
    )  # fmt: skip
    llama = transformers.LlamaModel(config).eval()
    llama.load_state_dict({n.removeprefix(prefix): t for n, t in stored.items() if prefix in n})

    def linear(name, x):
        return F.linear(x, parts[f"{name}.weight"], parts[f"{name}.bias"])

    def norm(name, x):
        return F.layer_norm(x, x.shape[-1:], parts[f"{name}.weight"], parts[f"{name}.bias"])

    low, high = np.array(LIBERO_STATE)
    state = torch.tensor((2 * (STATE - low) / (high - low) - 1).clip(-1, 1)).float()
    seen, found = seen_by(policy, STATE), acts(policy, STATE)
    inputs = policy._inputs(seen)
    for row, images in enumerate(policy.images(inputs)):  # One at a time, with no padding.
        words = llama.embed_tokens(inputs["tokens"][row][inputs["mask"][row]])
        patches = policy.network.project(policy.network.features(images)).flatten(0, 1)
        before = [words[:1], patches, linear("fc2", F.gelu(linear("fc1", state)))[None], words[1:]]
        x = torch.cat([*before, torch.zeros(56, WIDTH), llama.embed_tokens.weight[2:3]])
        everywhere = torch.zeros(1, 1, len(x), len(x))
        hidden = llama(inputs_embeds=x[None], attention_mask=everywhere).last_hidden_state[0]
        first = sum(map(len, before)) - 1
        x = norm("model.layer_norm1", hidden[first : first + 56].reshape(8, -1))
        x = linear("model.fc1", x).relu()
        for block in ("model.mlp_resnet_blocks.0.ffn", "model.mlp_resnet_blocks.1.ffn"):
            x = x + linear(f"{block}.1", norm(f"{block}.0", x)).relu()
        expected = linear("model.fc2", norm("model.layer_norm2", x)).detach().numpy()
        np.testing.assert_allclose(found[row, :, :6], 0.9 * expected[:, :6], atol=1e-5)
        np.testing.assert_array_equal(found[row, :, 6], np.where(expected[:, 6] > 0.5, -1, 1))


def test_pictures_are_shrunk_and_cropped_about_their_centre():
    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None], (256, 256, 3))
    small = shrunk(np.ascontiguousarray(ramp), 224)
    places = np.linspace(-111.5, 111.5, 224)
    np.testing.assert_allclose(small[100, :, 0], 127.5 + places * 256 / 224, atol=1.5)
    cropped = centre_cropped(torch.tensor(small).permute(2, 0, 1)[None].float())
    np.testing.assert_allclose(cropped[0, 0, 100], 127.5 + places * 256 / 224 * 0.9**0.5, atol=2)


def test_another_robots_conventions_are_asked_for_and_followed(for_tabletop):
    with pytest.raises(OneiroError, match=r"chunk.*flip-gripper.*bounds.*cameras"):
        load_policy(for_tabletop, CPU)
    told = VlaOptions(cameras=("front",), chunk=5, flip_gripper=False)
    narrow, wide = (
        acts(open_policy(for_tabletop, replace(told, bounds=bounds)).deploy(CPU), np.zeros(4))
        for bounds in ("quantiles", "extremes")
    )
    assert narrow.shape == (2, 5, 4)
    np.testing.assert_allclose(wide, narrow * [2, 2, 2, 1], atol=1e-6)


def test_without_a_projector_it_needs_no_state_and_asks_for_its_cameras(tmp_path):
    add_regression_head(folder := oft_checkpoint(tmp_path / "policy"), state_size=0)
    with pytest.raises(OneiroError, match=r"--vla\.cameras"):
        open_policy(folder, offered=LIBERO_ENV)
    policy = open_policy(folder, VlaOptions(cameras=("image",)), LIBERO_ENV).deploy(CPU)
    assert (policy.spec.state, acts(policy).shape) == ((), (2, 8, 7))


def test_the_head_is_part_of_its_identity_and_of_its_export(oneiro, official, tmp_path):
    oneiro("export", official, "--out", tmp_path / "out")
    np.testing.assert_array_equal(
        *(acts(load_policy(folder, CPU), STATE) for folder in (official, tmp_path / "out"))
    )
    before = open_policy(official).fingerprint
    torch.save({n: t + 1 for n, t in torch.load(official / HEAD).items()}, official / HEAD)
    assert open_policy(official).fingerprint != before


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (HEAD, "regression head, and cannot run without its head"),
        ("proprio_projector--150000_checkpoint.pt", "cannot run without its projector"),
        ("action_head--latest_checkpoint.pt", "Keep only the one"),
        ("noisy_action_projector--150000_checkpoint.pt", "a diffusion head"),
        ("vision_backbone--150000_checkpoint.pt", "FiLM"),
    ],
)
def test_parts_that_cannot_be_run_are_refused_by_name(oneiro, official, name, expected):
    torch.save({"module.fc1.weight": torch.ones(16, 8)}, official / name)
    refusal = oneiro.refuses("inspect", official)
    assert expected in refusal
    assert name in refusal


def test_the_token_head_never_stands_in_for_a_lost_head(oneiro, official):
    (official / HEAD).unlink()
    assert "no action_head file" in oneiro.refuses("inspect", official)


def test_tokens_that_were_trained_beside_a_head_go_on_being_run(oneiro, tmp_path):
    """As the first release stored them, which did not see the head."""
    policy = open_policy(base := oft_checkpoint(tmp_path / "base")).load(CPU)
    policy.save(tmp_path / "trained")
    add_regression_head(base)
    oneiro("export", tmp_path / "trained", "--out", tmp_path / "out")
    assert (tmp_path / "out" / HEAD).exists()
    for name in ("trained", "out"):
        np.testing.assert_array_equal(acts(load_policy(tmp_path / name, CPU)), acts(policy))


def test_grpo_refuses_it_by_name(oneiro, official, tmp_path):
    words = "--policy", official, "--world", tmp_path, "--out", tmp_path / "run"
    refusal = oneiro.refuses("train", *words)
    assert f"regression head ({HEAD}), which gives no log-probabilities" in refusal
    assert HEAD in oneiro.refuses("fit", "policy", tmp_path, "--init", official, *words[-2:])
    words = "--env", "tabletop", "--policy", official, *words[-2:], "--dry-run"
    assert HEAD in oneiro.refuses("improve", "--method", "finetune", *words)


@pytest.mark.slow
def test_it_collects_and_is_evaluated(oneiro, for_tabletop, tmp_path):
    words = "tabletop", "--policy", for_tabletop, "--episodes", 2, "--workers", 1
    assert oneiro("collect", *words, *ON_TABLETOP, "--out", tmp_path / "data")["episodes"] == 2
    words = "eval", *words, *ON_TABLETOP, "--max-steps", 8
    assert oneiro(*words)["episodes"] == 2
    assert "does not sample" in oneiro.refuses(*words, "--exploration", 1)


@pytest.mark.slow
def test_it_is_served_and_is_the_base_of_a_residual(oneiro, residual_over, tmp_path):  # noqa: F811
    add_regression_head(base := oft_checkpoint(tmp_path / "base", state=([-3] * 8, [3] * 8)))
    residual = residual_over(base, LIBERO_ENV)
    require_bounded_change(residual, base, LIBERO_ENV)
    oneiro("export", residual, "--out", tmp_path / "out")
    np.testing.assert_array_equal(*(actions(f, LIBERO_ENV) for f in (tmp_path / "out", residual)))
    with command("policy", base, "--port", 0) as (_, url):
        np.testing.assert_allclose(actions(url, LIBERO_ENV), actions(base, LIBERO_ENV), atol=1e-4)
