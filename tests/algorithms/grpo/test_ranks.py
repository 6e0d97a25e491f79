"""`train` under torchrun, in two CPU processes."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from paying import pay_now_and_then, torchrun
from safetensors.torch import load_file

from oneiro.backend.weights import CPU
from oneiro.runs.folder import RunFolder
from oneiro.training.ranks import Ranks

# With so large an epsilon a step follows the gradient's size, and not only its sign.
STEADY = ("--grpo.epsilon", 1e-2, "--grpo.rate", 1e-2, "--grpo.group-size", 4, "--eval.episodes", 2)


@given(st.integers(0, 200), st.integers(1, 70))
def test_shares_cover_everything_evenly_and_the_first_rank_has_most(items, count):
    shares = [Ranks(CPU, number, count).share(items) for number in range(count)]
    assert [item for share in shares for item in share] == list(range(items))
    assert len(shares[0]) == max(map(len, shares)) <= min(map(len, shares)) + 1


def learned(run, iteration=None):
    folder = run / (f"checkpoints/{iteration:06d}" if iteration else "policy")
    (path,) = folder.glob("*.safetensors")
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(path).items())])


def assert_same_last_step(found, expected):
    """The difference is small beside what the last iteration changed."""
    last = RunFolder(expected).read_metrics()[-1]["iteration"]
    step = (learned(expected) - learned(expected, last - 1)).norm()
    assert step > 1e-4
    assert (learned(found) - learned(expected)).norm() < 0.01 * step


@pytest.fixture
def train(vlas, dot_world, monkeypatch):
    pay_now_and_then(monkeypatch.setattr)

    def words(policy, *flags):
        inputs = "--policy", vlas / policy, "--world", dot_world
        return "train", *inputs, *STEADY, "--checkpoint-every", 1, "--device", "cpu", *flags

    return words


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "flags", "sharded"),
    [
        ("openvla_oft", ("--grpo.groups", 3, "--grpo.kl", 0.5), False),
        ("openvla_oft", ("--grpo.groups", 3, "--adapter-rank", 0, "--grpo.kl", 0.5), True),
        ("mini", ("--grpo.groups", 1, "--grpo.group-size", 8), False),
        ("pi05", ("--grpo.groups", 1, "--memory.sharded", True, "--memory.recompute", True), True),
    ],
    ids=["DDP", "FSDP2", "DDP, one rank idle", "FSDP2, one rank idle"],
)
def test_two_processes_make_the_update_of_one(oneiro, train, tmp_path, policy, flags, sharded):
    words = train(policy, "--iterations", 2, *flags)
    oneiro(*words, "--out", tmp_path / "one")
    done = torchrun(*words, "--out", tmp_path / "two", "--memory.micro-batch", 1)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["iterations"] == 2
    assert (tmp_path / "two/checkpoints/000002/trainer/shards").exists() == sharded
    assert_same_last_step(tmp_path / "two", tmp_path / "one")
    one, two = (RunFolder(tmp_path / name).read_metrics()[-1] for name in ("one", "two"))
    for name in ("imagined/return", "imagined/frames", "train/gradient_norm", "train/loss"):
        assert two[name] == pytest.approx(one[name], rel=1e-2, abs=1e-5)


@pytest.mark.slow
def test_a_killed_rank_ends_the_run_and_any_number_of_ranks_resume_it(oneiro, train, tmp_path):
    words, run = train("openvla_oft", "--grpo.groups", 3, "--adapter-rank", 0), tmp_path / "two"
    oneiro(*words, "--iterations", 5, "--out", tmp_path / "one")
    oneiro(*words, "--iterations", 1, "--out", run)
    killed = torchrun(*words, "--iterations", 4, "--out", run, "--resume", fresh=True, DIE_IN="3")
    assert killed.returncode != 0
    assert "error: Rank 0 of 2 stopped, because another rank died" in killed.stderr
    assert "--resume" in killed.stderr
    resumed = torchrun(*words, "--iterations", 4, "--out", run, "--resume")
    assert "Resuming after iteration 2" in resumed.stderr, resumed.stderr
    assert not list(run.rglob(".metadata"))  # That would be a pickle.

    next(run.glob("checkpoints/000004/trainer/shards/*.safetensors")).write_bytes(b"torn")
    oneiro(*words, "--iterations", 5, "--out", run, "--resume")
    assert "Resuming after iteration 3" in oneiro.err
    assert_same_last_step(run, tmp_path / "one")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "policy", "flags"),
    [("SIGINT", "mini", ()), ("SIGTERM", "openvla_oft", ("--adapter-rank", 0))],
    ids=["Ctrl-C, DDP", "SIGTERM, FSDP2"],
)
def test_a_signal_in_a_long_rollout_saves_the_last_iteration(train, tmp_path, name, policy, flags):
    words = train(policy, *flags, "--grpo.groups", 2, "--checkpoint-every", 100)
    done = torchrun(*words, "--out", tmp_path, fresh=True, SIGNAL=name, SIGNAL_IN="3")
    assert [folder.name for folder in RunFolder(tmp_path).saved_checkpoints()] == ["000002"]
    assert "Interrupted." in done.stderr


@pytest.mark.slow
def test_ranks_with_disks_of_their_own_are_refused(train, tmp_path):
    done = torchrun(*train("mini"), "--out", tmp_path / "disk{rank}/run")
    assert "Rank 1 does not see what rank 0 writes" in done.stderr
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
