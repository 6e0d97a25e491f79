"""Reading WoVR's `rgb.npy` and `actions.npy`."""

import numpy as np
import pytest
from scenes import counters, dot_column, dot_episode

from oneiro import OneiroError
from oneiro.core.libero import LIBERO
from oneiro.data.dataset import Dataset
from oneiro.data.starts import Starts

TRAINING, VALIDATION = "train_data/a/0", "val_data/a/0"


@pytest.fixture
def arrays(tmp_path):
    """Episodes 0 and 1 as bytes, and episode 2 as floats. The dot has moved in frame 6."""
    for name, numbers in ((TRAINING, (0, 1)), (VALIDATION, (2,))):
        (folder := tmp_path / "data" / name).mkdir(parents=True)
        pictures = np.stack([dot_episode(n, 17).frames[:, 0] for n in numbers], axis=1)
        actions = np.zeros((17, len(numbers), 7))
        actions[6, :, 0], actions[:, :, 1] = 1, np.array(numbers) / 4
        np.save(folder / "rgb.npy", pictures if name == TRAINING else pictures / 255)
        np.save(folder / "actions.npy", actions)
    return tmp_path / "data"


def test_the_action_that_led_to_a_frame_moves_to_the_row_before(arrays):
    dataset = Dataset(arrays)
    assert (dataset.spec.action, dataset.spec.cameras) == (LIBERO.action, ("image",))
    assert [entry.held_out for entry in dataset.entries] == [False, False, True]
    for number, episode in zip((2, 0, 1), dataset.stream((2, 0, 1)), strict=True):
        assert [counters(f) for f in episode.frames[:, 0]] == [(number, t) for t in range(16)]
        assert [dot_column(frame) for frame in episode.frames[5:7, 0]] == [0, 2]
        assert np.flatnonzero(episode.actions[:, 0]).tolist() == [5]
        assert episode.actions[0, 1] == number / 4
    assert [len(Dataset(arrays / part)) for part in ("train_data", VALIDATION)] == [2, 1]


def test_keyframes_come_from_its_flags(oneiro, arrays, tmp_path):
    (arrays / "success.csv").write_text("no\nyes\nyes\n")
    oneiro("keyframes", arrays, "--out", tmp_path / "starts", "--align", 1)
    mined = {(m.episode, m.step, m.kind) for m in Starts(tmp_path / "starts").moments}
    assert mined == {(0, 0, "initial"), (1, 0, "initial"), (0, 4, "failure"), (1, 4, "success")}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("actions.npy", None, "is missing"),
        ("actions.npy", np.array([{}]), "plain .npy array"),
        ("actions.npy", np.zeros((16, 1, 7)), r"shape \(16, 1, 7\)"),
        ("actions.npy", np.full((17, 1, 7), np.nan), "episode 2's action 1 is NaN"),
        ("rgb.npy", np.zeros((17, 1, 3, 16, 16)), "height x width x 3"),
        ("rgb.npy", np.zeros((17, 1, 8, 8, 3)), "Resize them"),
        ("rgb.npy", np.full((17, 1, 16, 16, 3), -1.0), "episode 2's frame 0"),
    ],
)
def test_a_faulty_array_is_named(arrays, name, content, expected):
    (path := arrays / VALIDATION / name).unlink()
    if content is not None:
        np.save(path, content)
    with pytest.raises(OneiroError, match=expected) as refusal:
        list(Dataset(arrays).stream(range(3)))
    assert str(path) in str(refusal.value)
