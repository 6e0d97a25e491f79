"""What the actions of other people's datasets are, and in which units."""

import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from foreign import edit_info, edit_rows, recording
from scenes import SPEC, TINY_WORLD, dot_episode, write_dataset

from oneiro import OneiroError
from oneiro.core.spec import ActionSpec
from oneiro.core.units import require_same_units, require_units_of_robot
from oneiro.data.action_kinds import recognise_actions
from oneiro.data.corpus import Corpus, require_actions_of
from oneiro.data.dataset import Dataset
from oneiro.data.starts import Starts
from oneiro.data.units import Ranges, require_one_unit
from oneiro.policies.frozen import open_frozen
from oneiro.world_model.video.loading import read_world_config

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


def point_mass(chance, command, gain=0.5, order=1):
    """Its velocity follows the action. The state holds its position too."""
    place, speed, rows = chance.uniform(-0.3, 0.3, 2), np.zeros(2), []
    for step in range(LENGTH):
        action = command(step, place)
        rows.append((action, np.concatenate([place, speed][::order])))
        speed = speed + gain * (action - speed)
        place = place + 0.1 * speed
    return tuple(map(np.array, zip(*rows, strict=True)))


def at_random(chance):
    return lambda step, place: chance.uniform(-1, 1, 2)


def homing(chance):
    return lambda step, place: -3 * place + chance.normal(0, 0.3, 2)


def on_a_spring(targets):
    places, speeds = [targets[0]], [np.zeros(2)]
    for target in targets[:-1]:
        speeds.append(0.4 * speeds[-1] + 3 * (target - places[-1]))
        places.append(places[-1] + 0.1 * speeds[-1])
    return targets, np.hstack([places, speeds])


def in_circles(chance):
    """Each coordinate is in proportion to the other's change."""
    angles = chance.uniform(0, 7) + 0.1 * np.arange(LENGTH)
    targets = np.stack([np.sin(angles), np.cos(angles)], axis=1)
    return targets, following(targets, 0.7)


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
    "random velocities": (lambda c: point_mass(c, at_random(c)), DELTAS),
    "velocities towards a goal": (lambda c: point_mass(c, homing(c)), DELTAS),
    "velocities first in the state": (lambda c: point_mass(c, at_random(c), 0.9, -1), DELTAS),
    "an arm with velocities": (lambda c: on_a_spring(path(c)), TARGETS),
    "an arm that draws circles": (in_circles, TARGETS),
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


def recorded(root, actions, states=None, **settings):
    """In an env that declares -1 to 1, and no kinds."""
    states = np.zeros_like(actions) if states is None else states
    episode = replace(dot_episode(0, LENGTH), actions=actions, states=states)
    state = tuple("wxyz"[: states.shape[1]])
    write_dataset(root, [episode], spec=replace(SPEC, action=box(1), state=state))
    origin = json.loads((path := root / "meta/oneiro.json").read_text())
    path.write_text(json.dumps(origin | {"settings": settings}))
    return root


def box(reach, kinds=None, size=2):
    names, limits = tuple(map(str, range(size))), ((-reach,) * size, (reach,) * size)
    return ActionSpec(names, kinds or ("delta",) * size, (0.0,) * size, *limits, assumed=not kinds)


def test_our_own_velocity_commands_stay_deltas_and_are_asked_about_if_unclear(tmp_path):
    chance = np.random.default_rng(0)
    actions, states = point_mass(chance, at_random(chance))
    corpus = Corpus([recorded(tmp_path / "clear", actions, states)], ())
    corpus.require_known_actions("--actions")
    assert corpus.spec.action.kinds == DELTAS
    states[:, :2] += chance.normal(0, 0.01, (LENGTH, 2))
    corpus = Corpus([recorded(tmp_path / "unclear", actions, states)], ())
    with pytest.raises(OneiroError, match="both absolute targets and velocity commands"):
        corpus.require_known_actions("--actions")


@pytest.mark.parametrize("others", [(100, 1), (1, 20), (100, 20)])
def test_a_number_that_is_large_on_both_sides_hides_no_other_units(others):
    def ranges(joints, other):
        high = np.array([[reach] * 6 + [other] for reach in joints], float)
        return Ranges(-high, high)

    names, (gripper, force) = tuple("abcdefg"), others
    for joints in ([60, 2.1], [90, 1.5, 70, 1.2]):
        with pytest.raises(OneiroError, match="cannot be in one unit"):
            require_one_unit(Path(), names, ranges(joints, gripper), ranges(joints, force))
    require_one_unit(Path(), names, ranges([60, 5.5], gripper), ranges([60, 5.5], force))
    with pytest.raises(OneiroError, match="cannot be in one unit"):
        require_same_units(names, *(ranges([one], gripper).extent(one) for one in (60, 2.1)))


@pytest.mark.parametrize("played", [{"policy": "random"}, {"noise": [0.5]}])
def test_a_declared_range_and_noise_within_it_show_no_units(tmp_path, played):
    chance = np.random.default_rng(0)
    small = recorded(tmp_path / "demos", 0.02 * path(chance))
    (small / "meta/oneiro.json").unlink()
    wide = chance.uniform(-1, 1, (LENGTH, 2))
    assert len(Corpus([small, recorded(tmp_path / "noisy", wide, **played)], ())) == 2
    assert len(Corpus.of_world([small], Dataset(tmp_path / "noisy").spec, "The world")) == 1
    with pytest.raises(OneiroError, match="cannot be in one unit"):
        Corpus([small, recorded(tmp_path / "meant", wide, policy="expert")], ())


@pytest.mark.parametrize(
    ("reach", "limit", "fits"),
    [(90, np.pi, False), (30, 2 * np.pi, False), (1.5, 180, False), (3, 1, True), (0.05, 3, True)],
)
def test_a_dataset_and_a_policy_are_held_against_an_envs_range(tmp_path, reach, limit, fits):
    dataset, robot = Dataset(arm(tmp_path, [reach] * 2)), box(limit, TARGETS)
    robot = replace(robot, names=dataset.spec.action.names)
    with nullcontext() if fits else pytest.raises(OneiroError, match="correct its action space"):
        require_actions_of(dataset, robot, "the env")
    with nullcontext() if fits else pytest.raises(OneiroError, match="in the policy clone"):
        require_units_of_robot(dataset.spec.action, "clone", robot)


@pytest.mark.slow
def test_a_clone_in_degrees_does_not_open_on_an_arm_in_radians(oneiro, tmp_path):
    data, clone = arm(tmp_path / "data", [90] * 2), tmp_path / "clone"
    oneiro("fit", "policy", data, "--steps", 1, "--workers", 1, "--out", clone)
    spec = Dataset(data).spec
    assert open_frozen(str(clone), offered=spec).spec.action == spec.action
    with pytest.raises(OneiroError, match="cannot be in one unit"):
        open_frozen(str(clone), offered=replace(spec, action=box(np.pi, TARGETS)))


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
