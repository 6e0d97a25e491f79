"""What the actions of other people's datasets are, and in which units."""

from dataclasses import replace

import numpy as np
import pytest
from foreign import edit_info, edit_rows, recording
from scenes import SPEC, TINY_WORLD, dot_episode, write_dataset

from oneiro import OneiroError
from oneiro.core.spec import ActionSpec
from oneiro.episodes.action_kinds import recognise_actions
from oneiro.episodes.corpus import Corpus
from oneiro.episodes.dataset import Dataset
from oneiro.episodes.starts import Starts
from oneiro.world.loading import read_world_config

LENGTH = 40


def path(chance, size=2):
    """[T, size] smooth, within 1, and from a place of its own."""
    phases, rates = chance.uniform(0, 7, size), chance.uniform(0.05, 0.2, size)
    return np.sin(phases + rates * np.arange(LENGTH)[:, None])


def following(targets, gain):
    states = [targets[0]]
    for target in targets[:-1]:
        states.append(states[-1] + gain * (target - states[-1]))
    return np.array(states)


def moved(chance, deltas):
    return chance.normal(size=deltas.shape[1]) + np.cumsum(deltas, axis=0) - deltas


def towards_a_goal(chance):
    """Such deltas are a function of the state, as a target is."""
    goal = chance.normal(size=2)
    states = goal + chance.normal(size=2) * 0.9 ** np.arange(LENGTH)[:, None]
    return 0.1 * (goal - states), states


def with_velocities(chance):
    deltas = path(chance)
    return deltas, np.hstack([moved(chance, deltas), np.roll(deltas, 1, axis=0)])


def with_a_gripper(chance):
    deltas, grip = 0.1 * path(chance, 3), np.sign(path(chance, 1))
    states = np.hstack([moved(chance, deltas), following(-0.04 * grip, 0.4)])
    return np.hstack([deltas, grip]), states


def with_a_still_joint(chance):
    targets = np.hstack([path(chance, 3), 1e-4 * chance.normal(size=(LENGTH, 1))])
    return targets, following(targets, 0.5) * [1, 1, 1, 0]


TARGETS, DELTAS, NO_STATE = ("absolute",) * 2, ("delta",) * 2, np.zeros((LENGTH, 0))
ROBOTS = {
    "an arm": (lambda c: (a := 90 * path(c), following(a, 0.5)), TARGETS),
    "a slow arm": (lambda c: (a := path(c), following(a, 0.1)), TARGETS),
    "a state in radians": (lambda c: (a := 90 * path(c), np.radians(following(a, 0.5))), TARGETS),
    "a state in another order": (lambda c: (a := path(c), following(a, 0.5)[:, ::-1]), TARGETS),
    "actions copied from the state": (lambda c: (a := path(c), a), TARGETS),
    "random targets": (lambda c: (a := c.uniform(-1, 1, (LENGTH, 2)), following(a, 0.3)), TARGETS),
    "pixels, and no state": (lambda c: (256 + 256 * path(c), NO_STATE), TARGETS),
    "a joint that stays still": (with_a_still_joint, ("absolute",) * 4),
    "smooth deltas": (lambda c: (a := path(c), moved(c, a)), DELTAS),
    "large deltas": (lambda c: (a := c.normal(0, 9, (LENGTH, 2)), moved(c, a)), DELTAS),
    "scaled deltas, and no state": (lambda c: (path(c), NO_STATE), DELTAS),
    "deltas towards a goal": (towards_a_goal, DELTAS),
    "a state with velocities": (with_velocities, DELTAS),
    "deltas and a gripper": (with_a_gripper, ("delta", "delta", "delta", "absolute")),
}


@pytest.mark.parametrize("robot", ROBOTS)
def test_kinds_are_recognised_without_names(robot):
    play, kinds = ROBOTS[robot]
    for seed in range(10):
        chance, blank, size = np.random.default_rng(seed), dot_episode(0, 1), len(kinds)
        pairs = [play(chance) for _ in range(6)]
        episodes = [replace(blank, actions=actions, states=states) for actions, states in pairs]
        actions = np.concatenate([episode.actions for episode in episodes])
        limits = tuple(actions.min(axis=0)), tuple(actions.max(axis=0))
        deltas = ActionSpec(tuple("abcd"[:size]), ("delta",) * size, (0.0,) * size, *limits)
        state = tuple("wxyz"[: episodes[0].states.shape[1]])
        found = recognise_actions(deltas, state, episodes, fps=10)
        assert (found.action.kinds, found.in_doubt) == (kinds, False), seed
        assert found.action.rests_at_pose == ("delta" not in kinds)


def arm(root, reaches, offset=0.0, state=True):
    """Each episode's joints swing as far as its reach."""
    data, chance = recording(0, [LENGTH] * len(reaches)), np.random.default_rng(0)
    for take, reach in zip(data.takes, reaches, strict=True):
        targets = offset + np.multiply(reach, path(chance))
        take.rows |= {"action": targets, "observation.state": following(targets, 0.5)}
        take.rows["next.success"] = (np.arange(LENGTH) > 30) & (take.source % 2 == 1)
    data.save(root)
    if not state:
        edit_rows(root, lambda rows: rows.drop_columns("observation.state"))
        edit_info(root, lambda info: info["features"].pop("observation.state"))
    return root


@pytest.mark.slow
def test_a_world_of_unstated_targets_rests_at_each_episodes_pose(oneiro, tmp_path):
    root, world = arm(tmp_path / "data", [200] * 10, offset=256), tmp_path / "world"
    oneiro("fit", "world", root, "--out", world, "--videos", 0, *TINY_WORLD)
    action = read_world_config(world).spec.action
    assert (action.kinds, action.rests_at_pose) == (TARGETS, True)
    assert min(action.rest) > 50
    oneiro("keyframes", root, "--out", world / "starts", "--workers", 1)
    (first,) = Dataset(root).stream([0], ())
    np.testing.assert_allclose(
        Starts(world / "starts").take([0]).actions[0], [first.actions[0]] * 4
    )


@pytest.mark.slow
def test_a_world_of_deltas_keeps_its_kinds_whatever_the_data_shows(oneiro, tmp_path):
    root, world = arm(tmp_path / "data", [90] * 10), tmp_path / "world"
    stated = "--robot.actions", "delta"
    oneiro("fit", "world", root, "--out", world, "--videos", 0, *stated, *TINY_WORLD)
    oneiro("keyframes", root, "--out", world / "starts", "--workers", 1)
    assert oneiro("inspect", world)["action_kinds"] == list(DELTAS)
    assert not Starts(world / "starts").take([0]).actions.any()


@pytest.mark.slow
def test_paths_that_no_state_explains_are_asked_about(oneiro, tmp_path):
    root = arm(tmp_path / "data", [90] * 4, state=False)
    assert "--robot.actions absolute" in oneiro.refuses(
        "fit", "world", root, "--out", tmp_path / "w"
    )
    clone = "fit", "policy", root, "--steps", 1, "--workers", 1, "--out", tmp_path / "policy"
    assert "pass --actions absolute" in oneiro.refuses(*clone)
    oneiro(*clone, "--actions", "absolute")


def test_lerobots_names_settle_it_without_a_state(tmp_path):
    root = arm(tmp_path, [90] * 2, state=False)
    edit_info(root, lambda info: info["features"]["action"].update(names=["lift.pos", "x.vel"]))
    assert Dataset(root).spec.action.kinds == ("absolute", "delta")


def test_targets_that_an_environment_did_not_state_are_recognised_too(tmp_path):
    unstated = ActionSpec(("a", "b"), DELTAS, (0.0, 0.0), (-3.0, -3.0), (3.0, 3.0), assumed=True)
    targets = path(np.random.default_rng(0))
    episode = replace(dot_episode(0, LENGTH), actions=targets, states=following(targets, 0.5))
    write_dataset(tmp_path, [episode], spec=replace(SPEC, action=unstated, state=("x", "y")))
    action = Dataset(tmp_path).spec.action
    assert (action.kinds, action.low) == (TARGETS, unstated.low)


@pytest.mark.parametrize(
    ("first", "second"),
    [(90, 1.57), (1.57, 30), (1, 100), (400, 0.4), (2, 0.035), ((1.5, 1), (1.5, 100))],
)
def test_datasets_in_different_units_are_refused_with_their_ranges(tmp_path, first, second):
    roots = [arm(tmp_path / str(n), [reach] * 3) for n, reach in enumerate((first, second))]
    with pytest.raises(OneiroError, match="cannot be in one unit") as refusal:
        Corpus(roots, ())
    for root, reach in zip(roots, (first, second), strict=True):
        assert f"to {np.ravel(reach)[-1]:.3g} in {root}" in str(refusal.value)


@pytest.mark.parametrize(("first", "second"), [(90, 20), (1.5, 0.2), ((90, 0.5), (90, 60))])
def test_an_arm_that_only_moved_less_is_pooled(tmp_path, first, second):
    roots = [arm(tmp_path / str(n), [reach] * 3) for n, reach in enumerate((first, second))]
    assert len(Corpus(roots, (), state=True)) == 6


def test_other_units_are_found_within_a_merged_dataset_and_against_a_world(tmp_path):
    with pytest.raises(
        OneiroError, match=r"1\.57 in episodes 1, 3, and from -90 .* in episodes 0, 2"
    ):
        Corpus([arm(tmp_path / "merged", [90, 1.57, 90, 1.57])], ())
    world = Corpus([arm(tmp_path / "degrees", [90] * 2)], ()).spec
    with pytest.raises(OneiroError, match="90 in The world"):
        Corpus.of_world([arm(tmp_path / "radians", [1.57] * 2)], world, "The world")
