from dataclasses import replace

import numpy as np
import pytest
from scenes import REST, counters, dot_episode, write_dataset

from oneiro.core.interfaces import Scene
from oneiro.data.corpus import Corpus
from oneiro.data.failures import FailureClock
from oneiro.data.starts import Moment, Starts


@pytest.fixture
def three(tmp_path):
    episodes = dot_episode(0, 40, success_at=30), dot_episode(1, 40, bump_at=2), dot_episode(2, 40)
    return write_dataset(tmp_path / "data", list(episodes))


def test_starts_lie_before_each_event_with_the_actions_that_led_there(oneiro, three, tmp_path):
    oneiro("keyframes", three, "--out", tmp_path / "starts")
    starts = Starts(tmp_path / "starts")
    assert {starts.moments[position] for position in starts.keyframes} == {
        Moment(0, 16, "success"),
        Moment(1, 0, "violation"),
        Moment(1, 16, "failure"),  # Both failures are dated to when success was due.
        Moment(2, 16, "failure"),
    }
    assert len(starts.initial) == 3
    start = starts.take([starts.moments.index(Moment(2, 16, "failure"))])
    assert [counters(frame) for frame in start.frames[0, :, 1]] == [
        (2, t) for t in (0, 13, 14, 15, 16)
    ]
    assert (start.actions[0, :, 1] * 64).tolist() == [12, 13, 14, 15]


def test_short_history_is_padded_with_the_first_frame_at_rest(oneiro, three, tmp_path):
    oneiro("keyframes", three, "--out", tmp_path / "starts", "--lead", 0, "--align", 1)
    starts = Starts(tmp_path / "starts")
    start = starts.take([starts.moments.index(Moment(1, 2, "violation"))])
    assert [counters(frame)[1] for frame in start.frames[0, :, 0]] == [0, 0, 0, 1, 2]
    np.testing.assert_array_equal(start.actions[0], [REST, REST, (0, 0), (0, 1 / 64)])


def test_no_held_out_episode_or_replay_is_used(oneiro, tmp_path):
    takes = [(8, False), (9, False), (9, True), (10, False), (10, True)]
    episodes = [
        replace(dot_episode(n, 20, success_at=15), scene=Scene(0, scene), replay=replay)
        for n, (scene, replay) in enumerate(takes)
    ]
    data = write_dataset(tmp_path / "data", episodes)
    assert oneiro("inspect", data)["held_out"] == 2
    oneiro("keyframes", data, "--out", tmp_path / "starts")
    assert {moment.episode for moment in Starts(tmp_path / "starts").moments} == {0, 3}


def test_a_failure_is_dated_to_where_it_leaves_the_successes():
    random = np.random.default_rng(0)

    def jittered(**events):
        episode = dot_episode(0, 40, **events)
        return replace(episode, states=episode.states + random.normal(0, 0.01, (40, 1)))

    clock = FailureClock([jittered(success_at=30) for _ in range(20)])
    dropped = jittered()
    dropped.states[17:] = 0
    assert clock.step_of_failure(dropped) == 17
    assert clock.step_of_failure(dot_episode(0, 40)) == 30


@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_the_share_of_keyframes_is_a_setting(oneiro, three, tmp_path, share):
    oneiro("keyframes", three, "--out", tmp_path / "starts", "--lead", 1, "--align", 1)
    drawn = Starts(tmp_path / "starts").draw(400, share, seed=0)
    assert (drawn.steps > 0).mean() == pytest.approx(share, abs=0.06 if 0 < share < 1 else 0)


def test_starts_can_be_seen_through_fewer_cameras(dot_world):
    both, right = Starts(dot_world / "starts"), Starts(dot_world / "starts", ["right"])
    np.testing.assert_array_equal(right.take([1]).frames, both.take([1]).frames[:, :, 1:])


def test_reading_only_some_frames_gives_those_frames(three, tmp_path):
    corpus = Corpus([three, write_dataset(tmp_path / "more", [dot_episode(3, 12)])], ())
    steps = {3: {0, 11}, 0: range(0, 40, 8), 2: {5}}
    pairs = zip(corpus.stream(steps, steps=steps), corpus.stream(steps), strict=True)
    for wanted, (some, whole) in zip(steps.values(), pairs, strict=True):
        assert np.array_equal(some.frames, whole.frames[sorted(wanted)])
        assert np.array_equal(some.actions, whole.actions)
