"""OpenVLA-OFT's tuned path against the plain one and the reference's vectors."""

import copy
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode
from vlas import observation

from oneiro.algorithms.grpo.experience import Experience
from oneiro.algorithms.grpo.settings import GrpoSettings, LossSettings
from oneiro.algorithms.grpo.update import Grpo
from oneiro.backend import compiled
from oneiro.backend.noise import RowNoise
from oneiro.backend.weights import CPU
from oneiro.core.interfaces import Observation
from oneiro.core.libero import LIBERO
from oneiro.policies import footprint
from oneiro.policies.base import NewPolicy
from oneiro.policies.config import VlaSize
from oneiro.policies.loading import create_policy, open_policy
from oneiro.policies.repeats import REPEATS, repeated_rows, split_by_observation
from oneiro.training.parallel import Alone, Replicated
from oneiro.training.ranks import Ranks

pytest.importorskip("sentencepiece", reason="needs the extra `vla`")

FIRST_ACTION = 31744
TASKS = "open the top drawer and wait", "wait", "open the drawer", "wait the drawer"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def as_large(policy):
    """A copy that takes the tuned path."""
    large = copy.deepcopy(policy, {id(policy._tokenizer): policy._tokenizer})
    large.footprint = replace(policy.footprint, weights=footprint.LARGEST_SMALL + 1)
    assert large.is_tuned
    assert not policy.is_tuned
    return large


@pytest.fixture
def plain(tmp_path):
    """It has two cameras, and no weight is left at 0 or 1, which would hide a fault."""
    torch.manual_seed(0)
    actions = np.random.default_rng(0).uniform(-1, 1, (100, LIBERO.action.size))
    robot = replace(LIBERO, cameras=("main", "wrist"), height=32, width=32)
    size = VlaSize(width=32, depth=3, heads=2, vision_width=16, vision_depth=2, side=32, patch=8)
    new = NewPolicy(robot, TASKS, {"actions": actions}, vla_size=size)
    policy = create_policy(tmp_path, "openvla_oft", new).random_policy(CPU)
    policy.select_trainable(adapter_rank=8)
    for weight in policy.parameters():
        weight.detach().add_(0.05 * torch.randn_like(weight))
    return policy


def sample(policy, scenes, tasks):
    """Rows of one scene have the same frames."""
    pictures = np.random.default_rng(0).integers(256, size=(20, 2, 32, 32, 3), dtype=np.uint8)
    texts = tuple(TASKS[task] for task in tasks)
    seen = Observation(np.arange(len(scenes)), pictures[scenes], None, texts)
    return policy.sample(seen, 5, RowNoise(0, len(scenes), policy.device))[1]


def scores_and_gradients(policy, trace):
    log_prob = policy.log_prob(trace)
    weights = torch.randn(log_prob.shape, generator=torch.Generator().manual_seed(0))
    trained = [weight for weight in policy.parameters() if weight.requires_grad]
    return log_prob, *torch.autograd.grad(log_prob, trained, weights.to(policy.device))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


# Equal rows, rows that differ in only their frames or their task, and a length that comes back.
MIXED = [0, 0, 0, 1, 1, 1, 2, 3, 0], [0, 0, 0, 0, 1, 1, 2, 3, 0]


@pytest.mark.parametrize(
    "rows", [MIXED, ([0, 1], [1, 1]), ([0], [0])], ids=["mixed", "even", "one"]
)
@pytest.mark.parametrize("variant", ["usual", "recompute", "frozen vision"])
def test_it_samples_scores_and_differentiates_as_the_plain_path_does(plain, rows, variant):
    plain.recompute(variant == "recompute")
    if variant == "frozen vision":
        plain.freeze_vision()
    tuned = as_large(plain)
    trace, expected = sample(tuned, *rows), sample(plain, *rows)
    assert_same({name: trace[name] for name in expected}, expected)
    assert_same(scores_and_gradients(tuned, trace), scores_and_gradients(plain, trace))


def test_it_has_the_references_log_probabilities_and_gradient(golden):
    pytest.importorskip("tokenizers", reason="needs the extra `vla`")
    policy = open_policy(golden / "policies/openvla_oft_tiny").load(CPU)
    policy.select_trainable(adapter_rank=4)
    policy, case = as_large(policy), load_file(golden / "policies/openvla_oft_io.safetensors")
    policy.exploration, weight = 1.6, policy.network.fc3.layer.weight.requires_grad_()
    inputs = policy._inputs(observation(golden, "openvla_oft"))
    log_prob = policy.log_prob(inputs | {"sampled": case["sampled_tokens"] - FIRST_ACTION})
    (gradient,) = torch.autograd.grad(log_prob.sum(), weight)
    both = policy._inputs(observation(golden, "openvla_oft", ("main", "wrist")))
    for found, name, tolerance in (
        (log_prob, "sampled_logprobs", 1e-4),
        (gradient, "grad_projector_fc3_weight", 1e-3),
        (policy._grpo_logits(both), "action_logits_two_images", 1e-4),
    ):
        torch.testing.assert_close(found.reshape_as(case[name]), case[name], atol=tolerance, rtol=0)


def test_equal_rows_cost_the_arithmetic_of_one(plain):
    tuned, counts = as_large(plain), []
    for rows in (1, 8):
        with FlopCounterMode(display=False) as counter:
            sample(tuned, [0] * rows, [0] * rows)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_a_micro_batch_counts_observations_and_keeps_equal_rows_together():
    repeats = repeated_rows(torch.tensor([7, 7, 7, 8, 8, 7, 9, 3])[:, None])
    assert repeats.tolist() == [False, True, True, False, True, False, False, False]
    parts = split_by_observation(torch.tensor([7, 2, 4, 5, 0, 3]), repeats, most=2)
    assert [part.tolist() for part in parts] == [[0, 2, 3, 4], [5, 7]]


@pytest.fixture
def one_rank(tmp_path):
    """DDP insists that every weight gets its gradient once, even on one rank."""
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("variant", "micro_batch"),
    [("usual", 1), ("usual", 2), ("frozen vision", 2), ("ddp", 1), ("ddp", 2)],
)
def test_an_update_learns_what_the_plain_path_does(plain, variant, micro_batch, request):
    if variant == "frozen vision":
        plain.freeze_vision()
    if variant == "ddp":
        request.getfixturevalue("one_rank")
    # A large epsilon keeps Adam from magnifying rounding errors.
    settings = GrpoSettings(
        2, 4, 1.6, rate=1e-2, epsilon=1e-3, minibatches=2, loss=LossSettings("token")
    )
    rewards, results = torch.zeros(8, 2, 5), []
    rewards[::3, -1, -1] = 1
    for policy in (as_large(plain), plain):
        parallel = (
            Replicated(policy.log_prob, policy) if variant == "ddp" else Alone(policy.log_prob)
        )
        grpo = Grpo(policy, settings, parallel, Ranks(CPU, 0, 1), micro_batch)
        trace = sample(policy, [0] * 4 + [1] * 4 + [*range(2, 10)], ([0] * 4 + [1] * 4) * 2)
        assert (REPEATS in trace) == policy.is_tuned
        nothing = torch.zeros(8, 2, 5, 0)
        experience = Experience(
            rewards, rewards > 0, rewards.any(dim=(1, 2)), trace, torch.arange(16) % 8,
            torch.arange(16), nothing, nothing[:, 0, 0].bool(),
        )  # fmt: skip
        results.append((grpo.update(experience, 1, seed=0), grpo.parameters))
    assert results[0][0]["gradient_norm"] > 0
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_compiled_in_bf16_it_rounds_no_worse_and_compiles_once(plain, device, monkeypatch):
    monkeypatch.setattr(compiled, "has_kernels", lambda _: True)
    if device == "cpu":  # It traces the same graphs, but is spared building them as C++.
        monkeypatch.setattr(
            compiled, "_compiled", cache(partial(torch.compile, backend="aot_eager"))
        )
    trace = sample(plain, *MIXED)
    exact = scores_and_gradients(plain, trace)
    for weight in plain.to(device).parameters():
        weight.data = weight.data if weight.requires_grad else weight.data.bfloat16()
    tuned, errors = as_large(plain), []
    for policy in (tuned, plain):
        log_prob, *gradients = (
            (found.cpu() - expected).norm() / expected.norm()
            for found, expected in zip(scores_and_gradients(policy, trace), exact, strict=True)
        )
        errors.append(torch.stack([log_prob, torch.stack(gradients).median()]))
    assert (errors[0] < 1.5 * errors[1]).all()

    sample(tuned, *MIXED)
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (([0], [1]), ([0, 1, 2], [2, 2, 2]), ([*range(20)], [0, 1, 2, 3] * 5)):
            scores_and_gradients(tuned, sample(tuned, *rows))
