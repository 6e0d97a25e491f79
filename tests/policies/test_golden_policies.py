"""OpenVLA-OFT and pi0.5 against the reference's vectors and the full-size manifests."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from vlas import Given, byte_tokenizer, observation

from oneiro.backend.weights import CPU
from oneiro.core.vla import VlaOptions
from oneiro.policies import flow_sde
from oneiro.policies.loading import open_policy
from oneiro.policies.openvla import network as openvla_network
from oneiro.policies.openvla import tensors as openvla_tensors
from oneiro.policies.openvla.actions import decoding_table, nearest_tokens
from oneiro.policies.openvla.policy import token_log_prob
from oneiro.policies.pi05 import network as pi05_network
from oneiro.policies.pi05 import tensors as pi05_tensors
from oneiro.policies.pi05.policy import state_prompt
from oneiro.policies.vla.decoder import rotation

pytest.importorskip("tokenizers", reason="needs the extra `vla`")
pytest.importorskip("sentencepiece", reason="needs the extra `vla`")

FIRST_ACTION = 31744
LAYOUTS = ("openpi", "rlinf", "lerobot")


def close(found, expected, tolerance):
    found, expected = (torch.as_tensor(v).detach().double() for v in (found, expected))
    torch.testing.assert_close(found.reshape(expected.shape), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("name", "shapes", "views", "build"),
    [
        (
            "openvla_oft",
            openvla_tensors.stored_shapes(openvla_network.RELEASED),
            lambda *pair: openvla_tensors.views(openvla_network.RELEASED, FIRST_ACTION, *pair),
            lambda: openvla_network.OpenVlaNetwork(openvla_network.RELEASED),
        ),
        *(
            (
                f"pi05_{layout}",
                shapes(pi05_network.RELEASED),
                pi05_tensors.views,
                lambda: pi05_network.Pi05Network(pi05_network.RELEASED, "tanh"),
            )
            for layout, shapes in (
                ("openpi", pi05_tensors.openpi_shapes),
                ("rlinf", pi05_tensors.rlinf_shapes),
            )
        ),
    ],
    ids=["openvla", "openpi", "rlinf"],
)
def test_full_size_names_and_shapes_equal_the_manifest(golden, name, shapes, views, build):
    manifest = json.loads((golden / f"policies/manifest_{name}.json").read_text())
    manifest = manifest.get("tensors", manifest)
    assert {name: list(shape) for name, shape in shapes.items()} == manifest
    with torch.device("meta"):
        ours = {
            name: view.shape
            for stored, shape in manifest.items()
            for name, view in views(stored, torch.empty(shape)).items()
        }
        assert ours == {name: weight.shape for name, weight in build().state_dict().items()}


@pytest.fixture(scope="module")
def oft(golden):
    policy = open_policy(golden / "policies/openvla_oft_tiny").load(CPU)
    seen = observation(golden, "openvla_oft")
    return policy, seen, load_file(golden / "policies/openvla_oft_io.safetensors")


def test_openvla_reads_its_inputs_as_the_reference_does(oft):
    policy, seen, case = oft
    assert policy.config.vla.statistics == "libero_spatial_no_noops"
    inputs = policy.encode_inputs(seen.instructions, None)
    assert torch.equal(inputs["mask"], case["attention_mask"])
    assert torch.equal(inputs["tokens"], case["input_ids"] * case["attention_mask"])
    close(policy.resized(torch.tensor(seen.frames[:, 0])), case["resized"], 1)
    images = policy.normalised(case["resized"].float())
    close(images[:, :, ::8, ::8], case["pixel_values_stride8"], 1e-5)
    close(features := policy.network.features(images), case["vision_features"], 1e-4)
    close(policy.network.project(features), case["projected"], 1e-4)


def test_openvla_gives_the_references_logits_with_one_image_or_two(oft, golden):
    policy, seen, case = oft
    inputs = policy._inputs(seen)
    for padded in (inputs, policy.trim_padding(inputs)):
        close(policy.logits(padded), case["action_logits"], 1e-4)
    both = policy._inputs(observation(golden, "openvla_oft", ("main", "wrist")))
    close(policy.logits(both), case["action_logits_two_images"], 1e-4)


def test_openvla_decodes_as_the_reference_does(oft):
    policy, seen, case = oft
    statistics = policy.checkpoint_spec.statistics
    close(decoding_table(statistics, 256, False), case["decode_table"], 1e-6)
    close(decoding_table(statistics, 256, True), case["decode_table_env"], 1e-6)
    close(policy.act(seen), case["greedy_env_actions"], 1e-6)
    logits = policy.logits(policy._inputs(seen))
    assert torch.equal(logits.argmax(dim=3) + FIRST_ACTION, case["greedy_tokens"])
    for kind, temperature in (("greedy", 1.0), ("sampled", 1.6)):
        tokens = case[f"{kind}_tokens"] - FIRST_ACTION
        log_prob = token_log_prob(logits, tokens, temperature)
        close(log_prob, case[f"{kind}_logprobs"], 1e-4)
        close(policy.decode(tokens), case[f"{kind}_env_actions"], 1e-6)
        plain = decoding_table(statistics, 256, False)[tokens, np.arange(7)]
        close(plain, case[f"{kind}_actions"], 1e-6)


@pytest.mark.parametrize("flip", [False, True])
def test_cloning_targets_decode_to_their_actions(oft, flip):
    coding = oft[0].checkpoint_spec.statistics, 256, flip
    table = decoding_table(*coding)
    np.testing.assert_allclose(table[nearest_tokens(table, *coding), np.arange(7)], table)


@pytest.mark.parametrize("recompute", [False, True])
def test_openvla_has_the_references_gradient(oft, recompute):
    policy, seen, case = oft
    policy.exploration = 1.6
    policy.recompute(recompute)
    log_prob = policy.log_prob(
        policy._inputs(seen) | {"sampled": case["sampled_tokens"] - FIRST_ACTION}
    )
    (gradient,) = torch.autograd.grad(log_prob.sum(), policy.network.fc3.weight)
    close(gradient, case["grad_projector_fc3_weight"], 1e-3)


def test_tokens_are_drawn_as_often_as_their_probability_says(oft):
    policy, seen, case = oft
    policy.exploration, draws = 0.3, 400
    shares = torch.special.ndtri((torch.arange(draws) + 0.5) / draws)
    logits = case["action_logits"].view(2, 8, 7, 256)[:1].expand(draws, -1, -1, -1)
    many = replace(seen, rows=np.arange(draws), instructions=("",) * draws)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "_in_passes", lambda *_: (logits,))
        _, trace = policy.sample(many, 8, Given(shares.view(-1, 1, 1, 1)))
    counts = torch.bincount(trace["sampled"][:, 3, 2], minlength=256)
    close(counts, draws * (logits[0, 3, 2] / 0.3).softmax(dim=0), 1)


@pytest.fixture(scope="module")
def pi05(golden, tmp_path_factory):
    tokenizer = byte_tokenizer(tmp_path_factory.mktemp("tokenizer") / "bytes.model")
    statistics = golden / "policies/pi05_tiny_rlinf/assets/lerobot/norm_stats.json"
    case = load_file(golden / "policies/pi05_io.safetensors")

    def load(layout="openpi", **options):
        given = VlaOptions(tokenizer=str(tokenizer), **options)
        if layout == "lerobot":
            given = given.over(
                VlaOptions(str(statistics), prompt="plain", horizon=10, flow_steps=5)
            )
        policy = open_policy(golden / f"policies/pi05_tiny_{layout}", given).load(CPU)
        assert policy.checkpoint_spec.layout == layout
        policy.exploration = 0.5
        seen = observation(golden, "pi05", ("main", "wrist"), case["state"].numpy())
        if layout == "lerobot":  # It resizes in another way, which the vectors do not cover.
            seen = replace(seen, frames=np.stack([case["resized_main"], case["resized_wrist"]], 1))
        return policy, seen

    return load, case


def test_pi05_reads_its_inputs_as_the_reference_does(pi05, golden):
    load, case = pi05
    for prompt, prefix in (("plain", ""), ("state", "state_prompt_")):
        policy, seen = load(prompt=prompt)
        inputs = policy._inputs(seen)
        assert torch.equal(inputs["tokens"], case[f"{prefix}tokens"])
        assert torch.equal(inputs["mask"], case[f"{prefix}token_mask"])
    state = policy.checkpoint_spec.state.normalise(seen.state)
    close(state, case["state_normalized"][:, :8], 1e-6)
    prompts = json.loads((golden / "policies/prompts.json").read_text())["pi05"]["state_prompts"]
    assert list(map(state_prompt, seen.instructions, state)) == prompts
    for view, name in enumerate(("main", "wrist")):
        resized = policy.resized(torch.tensor(seen.frames[:, view])).permute(0, 2, 3, 1)
        close(resized, case[f"resized_{name}"], 0)


def test_a_wide_picture_is_centred_on_black(pi05):
    resized = pi05[0]()[0].resized(torch.full((1, 60, 120, 3), 200, dtype=torch.uint8))[0, 0]
    assert resized[:, 0].tolist() == [0] * 56 + [200] * 112 + [0] * 56


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_pi05_gives_the_references_numbers(pi05, layout):
    load, case = pi05
    policy, seen = load(layout)
    inputs, gemma = policy._inputs(seen), policy.network.prefix
    images = policy.resized(inputs["frames"].flatten(0, 1)).unflatten(0, (2, 2)) / 127.5 - 1
    close(gemma.image_tokens(images[:, 0]), case["image_tokens_main"], 5e-5)
    x, mask = gemma.embed(images, inputs["tokens"], inputs["mask"])
    for layer in gemma.layers:
        x = layer(x, rotation(mask.cumsum(dim=1) - 1, 8), mask)[0]
    close(gemma.norm(x)[0][mask], case["prefix_out"][case["prefix_mask"]], 5e-5)

    prefix = policy.prefix(inputs)
    close(policy.network.expert(case["noise"], case["time"], *prefix), case["velocity"], 5e-5)
    close(policy.denoise(prefix, case["noise"])[0], case["ode_chain"], 5e-5)
    close(policy.act(seen, Given(case["noise"])), case["ode_actions"], 5e-5)


def test_pi05_follows_its_options(pi05):
    load, case = pi05
    for options, noise, expected in (
        ({"prompt": "state"}, case["noise"], "state_prompt_ode_actions"),
        ({"horizon": 8}, case["noise"][:, :8], "ode_actions_horizon8"),
    ):
        policy, seen = load(**options)
        close(policy.act(seen, Given(noise)), case[expected], 5e-5)
    policy, seen = load("rlinf", exact_gelu=True)
    prefix = policy.prefix(policy._inputs(seen))
    close(policy.network.expert(case["noise"], case["time"], *prefix), case["erf_velocity"], 3e-4)
    close(policy.denoise(prefix, case["noise"])[0][:, -1], case["erf_ode_final"], 3e-4)


@pytest.mark.parametrize("step", [0, 2, 4])
@pytest.mark.parametrize("cache", [0, 2**30])
def test_pi05_explores_and_scores_as_the_reference_does(pi05, step, cache, monkeypatch):
    load, case = pi05
    policy, seen = load()
    chain = policy.denoise(
        policy.prefix(policy._inputs(seen)), case["noise"], torch.tensor([step] * 2), case["eps"]
    )[0]
    close(chain, case[f"sde{step}_chain"], 5e-5)
    policy.begin_rollouts(cache)
    choice = torch.special.ndtri(torch.full((2,), (step + 0.5) / 5))
    actions, trace = policy.sample(seen, 8, Given(choice, case["noise"], case["eps"]))
    close(actions, case[f"sde{step}_actions"], 5e-5)
    if cache:
        monkeypatch.setattr(policy, "prefix", None)
    for log_prob in (trace["log_prob"], policy.log_prob(trace)):
        close(log_prob, case[f"sde{step}_logprobs"], 5e-5)
    (gradient,) = torch.autograd.grad(log_prob.sum(), policy.network.expert.time_mlp_in.weight)
    close(gradient, case[f"sde{step}_grad_time_mlp_in_weight"], 1e-3)


def test_flow_sde(golden):
    cases = json.loads((golden / "grpo/flow_sde.json").read_text())
    assert len(cases) > 1
    for case in cases.values():
        steps, level = case["num_steps"], case["noise_level"]
        x, velocity, eps = (torch.tensor(case[name]) for name in ("x", "velocity", "eps"))
        time = flow_sde.step_times(steps)
        close(time, case["timesteps"][:-1], 1e-6)
        close(flow_sde.random_step(x, velocity, time, steps, 0.0)[0], case["ode_next"], 1e-5)
        mean, deviation = flow_sde.random_step(x, velocity.requires_grad_(), time, steps, level)
        close(mean, case["mean"], 1e-5)
        close(
            deviation.expand_as(x).flatten(1)[:, 0],
            torch.tensor(case["std"]).view(steps, -1)[:, 0],
            1e-5,
        )
        close(mean + deviation * eps, case["x_next"], 1e-5)
        log_prob = flow_sde.step_log_prob(torch.tensor(case["x_next"]), mean, deviation)
        close(log_prob, case["logprob"], 1e-4)
        close(torch.autograd.grad(log_prob.sum(), velocity)[0], case["grad_velocity"], 1e-4)


def test_shared_noise_is_scored_as_the_one_draw_that_it_is(pi05):
    load, case = pi05
    policy, seen = load()
    policy.shared_noise, draw = True, case["eps"][:, :1]
    _, trace = policy.sample(seen, 8, Given(torch.zeros(2), case["noise"], draw))
    expected = torch.distributions.Normal(0, 0.27386).log_prob(0.27386 * draw[:, 0, :7])
    for log_prob in (trace["log_prob"], policy.log_prob(trace)):
        close(log_prob.sum(dim=1), expected, 1e-3)
