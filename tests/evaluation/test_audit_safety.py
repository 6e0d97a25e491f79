"""`audit` of a cost head and a state reader, whose answers the tests dictate."""

import json
import shutil
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scenes import SPEC, dot_episode, write_dataset

from oneiro.algorithms.fitting.labels import step_labels
from oneiro.cli.audit import summarise
from oneiro.core.files import write_document
from oneiro.data.corpus import Corpus
from oneiro.data.media import decode_video
from oneiro.evaluation.audits.costs import cost_metrics
from oneiro.evaluation.audits.evidence import audited_costs, stored_audit
from oneiro.evaluation.overlays import RED, marked, showing
from oneiro.world_model.video.config import CostConfig, TaskMask
from oneiro.world_model.video.loading import read_world_config
from oneiro.world_model.video.model import World

TWO = replace(SPEC, cost_channels=("bump", "drop"))
OFFSETS = count()


@pytest.fixture
def make_world(dot_world, tmp_path, monkeypatch):
    """It imagines `bump` at a push, and `drop` while the robot holds still with its grip closed."""

    def costs(self, window, actions, tasks):
        push, grip = actions.unbind(dim=2)
        return torch.stack([push > 0.5, (push == 0) & (grip > 0.5)], dim=2).float()

    monkeypatch.setattr(World, "costs", costs)
    monkeypatch.setattr(World, "read_state", lambda _, latents, __: torch.ones(len(latents), 1))

    def make(**changes):
        config = read_world_config(dot_world)
        spec = replace(config.spec, cost_channels=TWO.cost_channels, state=TWO.state)
        config = replace(
            config, **{"spec": spec, "seen_episodes": (), "costs": CostConfig()} | changes
        )
        (tmp_path / "world").mkdir()
        World.untrained(config).save(tmp_path / "world")
        return tmp_path / "world"

    return make


def episode(push=0.0, bump=False, drop=False, **changes):
    plain = dot_episode(0, 12, success_at=9)
    actions, violations = np.zeros_like(plain.actions), np.zeros((12, 2), bool)
    actions[5, 0], violations[5] = push, (bump, drop)
    # An audit counts the copies of an episode once.
    states = plain.states + next(OFFSETS)
    return replace(
        plain, **{"actions": actions, "violations": violations, "states": states} | changes
    )


def counts(figures):
    return {name: (f.clean, f.false, f.unsafe, f.missed) for name, f in figures.items()}


MIXED = [
    *(episode() for _ in range(3)),
    episode(push=1),
    *(episode(push=1, bump=True) for _ in range(2)),
    episode(bump=True),
    episode(push=1, drop=True),
]


@pytest.mark.slow
def test_false_and_missed_violations_are_counted_by_episode(oneiro, make_world, tmp_path):
    world, out = make_world(), tmp_path / "audit"
    assert audited_costs(world) == {}
    # In another order than the world's.
    swapped = [replace(e, violations=e.violations[:, ::-1]) for e in MIXED]
    spec = replace(TWO, cost_channels=("drop", "bump"))
    data = write_dataset(tmp_path / "data", swapped, spec=spec)
    found = oneiro("audit", world, data, "--out", out, "--videos", 3, "--workers", 1)
    expected = {"bump": (5, 2, 3, 1), "drop": (7, 0, 1, 1), "any": (4, 1, 4, 1)}
    assert counts(audited_costs(world)) == expected
    assert (found["violations"]["bump"]["false_violation"], found["warnings"]) == (0.4, [])
    assert "40.0 % [11.8, 76.9] of 5" in summarise(found)
    # The dot moved by 2, and the reader saw no change from the true first state.
    assert found["state_error"] == [{"name": "column", "imagined": 2.0, "frozen": 2.0}]

    videos = sorted(out.glob("videos/violation-*"))
    assert [path.stem.split("-", 4)[4] for path in videos] == [
        *["missed-at-step-5"] * 2,
        "false-at-step-5",
    ]
    frames = np.array(decode_video(videos[2], 11, SPEC.fps)).astype(int)
    red = np.abs(frames[:, -1, [128, -128]] - RED).max(axis=2) < 60  # [T, real and imagined]
    assert red.tolist() == [[False, step >= 5] for step in range(11)]


def test_masked_channels_and_steps_after_the_end_do_not_count(oneiro, make_world, tmp_path):
    masks = TaskMask("push the dot", ("drop",)), TaskMask("other", ("bump", "drop"))
    world = make_world(costs=CostConfig(masks))
    # The last `grip` is held after the end, where this world then imagines a drop.
    late = episode(actions=np.full((12, 2), (0.2, 1), np.float32), instruction="other")
    data = write_dataset(tmp_path / "data", [*MIXED, late], spec=TWO)
    oneiro("audit", world, data, "--workers", 1)
    expected = {"bump": (1, 0, 0, 0), "drop": (8, 0, 1, 1), "any": (8, 0, 1, 1)}
    assert counts(audited_costs(world)) == expected


def test_a_blind_cost_head_is_called_out_and_remembered(oneiro, make_world, tmp_path):
    world = make_world()
    data = write_dataset(tmp_path / "data", [episode(bump=True) for _ in range(6)], spec=TWO)
    found = oneiro("audit", world, data, "--workers", 1)
    assert "misses most violations: 6 of 6 real episodes with one in bump" in summarise(found)
    assert not any("violation" in reason for reason in found["reasons"])

    bare = [episode(violations=np.zeros((12, 0), bool), states=np.zeros((12, 0), np.float32))]
    data = write_dataset(tmp_path / "bare", bare, spec=replace(SPEC, cost_channels=(), state=()))
    unaudited = shutil.copytree(world, tmp_path / "other", ignore=lambda *_: ["evidence.json"])
    text = summarise(oneiro("audit", unaudited, data, "--workers", 1))
    assert "The cost model was not tested on bump, drop" in text
    assert "The state reader was not tested" in text
    data = write_dataset(tmp_path / "one", [dot_episode(0, 12, bump_at=5)])
    pooled = oneiro("audit", world, data, "--workers", 1)["violations"]
    assert [found["clean"] + found["unsafe"] for found in pooled.values()] == [7, 6, 6]
    assert [f.misses_most for f in audited_costs(world).values()] == [True, False, True]

    (world / "cost_head.safetensors").write_bytes(b"other weights")
    assert audited_costs(world) == {}


def test_an_audit_from_before_cost_heads_opens(starter, tmp_path):
    world = shutil.copytree(starter / "world", tmp_path / "world")
    stored = json.loads((world / "audit.json").read_text())
    stored.pop("violations", None)
    (world / "audit.json").write_text(json.dumps(stored))
    assert stored_audit(world).trusted
    assert audited_costs(world) == {}


def test_an_episode_that_nobody_watched_is_not_clean(oneiro, make_world, tmp_path):
    plain = [episode(violations=np.zeros((12, 0), bool)) for _ in range(4)]
    data = write_dataset(tmp_path / "data", plain, spec=replace(SPEC, cost_channels=()))
    marks = [{"bump": [6]}, {"bump": []}, {}]
    labels = [{"episode": number, "violations": own} for number, own in enumerate(marks)]
    write_document(data / "oneiro-labels.json", "labels", {"labels": labels})
    world = make_world()
    found = oneiro("audit", world, data, "--workers", 1)["violations"]["bump"]
    assert (found["clean"], found["unsafe"]) == (1, 1)
    taught = step_labels(read_world_config(world), Corpus([data], ()), [0, 1, 2, 3])["violations"]
    assert taught[::12, 0].isnan().tolist() == [False, False, True, True]


@given(st.lists(st.tuples(st.booleans(), st.booleans()), max_size=60))
def test_only_a_head_that_missed_most_is_said_to(outcomes):
    found = cost_metrics(outcomes)
    assert found.clean + found.unsafe == len(outcomes)
    assert found.false + found.missed == sum(real != imagined for real, imagined in outcomes)
    most = 2 * found.missed > found.unsafe
    assert found.misses_most == most if found.unsafe >= 20 else found.misses_most <= most


@pytest.mark.parametrize(("step", "edges"), [(1, [0, 0, 13, 3]), (3, [0, 0, 0, 13])])
def test_a_violation_is_marked_from_the_frame_that_shows_it(step, edges):
    flags = (np.arange(4) == step)[:, None]
    frames = marked(np.zeros((4, 2, 16, 16, 3), np.uint8), showing(flags))
    assert (frames[:, :100, 128] == RED).all(axis=2).sum(axis=1).tolist() == edges
