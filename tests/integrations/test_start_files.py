"""WoVR's pickled start files."""

import io
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scenes import REST, SPEC, counters, picture

from oneiro import OneiroError
from oneiro.data.starts import Starts, copy_starts
from oneiro.integrations.wovr import object_arrays
from oneiro.integrations.wovr import start_files as released_starts
from oneiro.integrations.wovr.start_files import ReleasedStarts, read_start_file


def record(step, **changes):
    image = np.concatenate([picture(step % 4, view, step=step) for view in (0, 1)])
    plain = {"image": image, "delta_action": np.array([step, -step], np.float32)}
    return plain | {"instruction": "push", "reward": np.float32(0)} | changes


def npy(records, protocol=4):
    file = io.BytesIO()
    header = {"descr": "|O", "fortran_order": False, "shape": (len(records),)}
    np.lib.format.write_array_header_1_0(file, header)
    pickle.dump(np.array(records, object), file, protocol)
    return file.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("starts") / "start.npy"

    def read(content):
        path.write_bytes(content)
        return read_start_file(path, SPEC)

    return read


@pytest.mark.parametrize(
    ("count", "frames"), [(1, [0] * 5), (3, [0] * 5), (4, [0, 0, 1, 2, 3]), (7, [0, 3, 4, 5, 6])]
)
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_the_length_decides_the_memory(read, count, frames, protocol):
    start = read(npy([record(step) for step in range(count)], protocol))
    assert np.array_equal(start.frames.reshape(5, 32, 16, 3), [record(n)["image"] for n in frames])
    actions = [[n, -n] for n in frames[1:]] if count >= 4 else [list(REST)] * 4
    assert (start.actions[0].tolist(), start.steps[0]) == (actions, frames[-1])


@pytest.mark.parametrize(
    "changes",
    [
        {"instruction": b"push"},
        {"instruction": np.str_(" push\n")},
        {"instruction": np.array("push")},
        {"delta_action": [np.float64(3), -3]},
        {"delta_action": np.array([3, -3], ">f8")},
        {"image": np.asfortranarray(record(3)["image"])},
        {"init_ee_pose": None, "abs_action": np.array([None])},
    ],
)
def test_other_spellings_read_alike(read, changes):
    plain, other = (read(npy([record(3, **given)] * 4)) for given in ({}, changes))
    assert np.array_equal(plain.frames, other.frames)
    assert np.array_equal(plain.actions, other.actions)
    assert other.instructions == ("push",)


def test_numpy_1_names_and_the_task_key(read):
    records = [{"task": "push", "image": record(0)["image"]}]
    content = npy(records, 3).replace(b"numpy._core.", b"numpy.core.")
    assert b"numpy.core.multiarray" in content
    assert read(content).instructions == ("push",)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"image": np.zeros((32, 16, 3))}, "record 0 needs an 'image'"),
        ({"image": np.zeros((32, 16), np.uint8)}, "record 0 needs an 'image'"),
        ({"image": np.array([None])}, "an array of the type"),
        ({"delta_action": np.zeros(7)}, "'delta_action' of 2"),
        ({"delta_action": [0, np.nan]}, "'delta_action' of 2"),
        ({"instruction": None}, "no 'instruction'"),
    ],
)
def test_a_bad_record_is_named(read, changes, expected):
    with pytest.raises(OneiroError, match=rf"start\.npy.*{expected}"):
        read(npy([record(0, **changes)] * 4))


@pytest.mark.parametrize(
    "body",
    [b"\x80\x04Nr\xff\xff\xff\x7f.", b"\x80\x05\x96" + (2**40).to_bytes(8, "little") + b"."],
    ids=["a huge memo", "a huge buffer"],
)
def test_a_stated_size_is_not_allocated(read, body):
    with pytest.raises(OneiroError, match=r"too many objects|only 1 remain"):
        read(npy([])[:128] + body)


def test_the_size_limit(read, monkeypatch):
    monkeypatch.setattr(object_arrays, "MAX_FILE_BYTES", 100)
    with pytest.raises(OneiroError, match="over the limit"):
        read(npy([record(0)]))


SMALL = npy([record(step, image=np.full((2, 1, 3), step, np.uint8)) for step in range(4)])


@given(st.integers(0, len(SMALL) - 1), st.binary(min_size=1, max_size=3))
def test_any_damage_gives_a_start_or_our_own_error(read, place, garbage):
    with pytest.raises(OneiroError, match=r"start\.npy"):
        read(SMALL[:place])
    try:
        start = read(SMALL[:place] + garbage + SMALL[place + len(garbage) :])
    except OneiroError:
        return
    assert start.frames.shape == (1, 5, 2, 16, 16, 3)


def test_a_folder_is_read_once_and_kir_files_are_its_keyframes(tmp_path, monkeypatch):
    for name, count in (("b.NPY", 1), ("a_kir.npy", 6), ("c.npy", 1)):
        (tmp_path / name).write_bytes(npy([record(step) for step in range(count)]))
    (tmp_path / "._b.npy").write_bytes(b"\x00\x05\x16\x07")
    starts = ReleasedStarts(tmp_path, SPEC)
    monkeypatch.delattr(released_starts, "read_records")
    assert starts.draw(3, 0, seed=0).steps.tolist() == [0, 0, 0]
    assert starts.draw(2, 1, seed=0).steps.tolist() == [5, 5]


def test_a_long_file_without_kir_has_every_step_and_keeps_its_memory_when_copied(tmp_path):
    (tmp_path / "long.npy").write_bytes(npy([record(step) for step in range(30)]))
    starts = ReleasedStarts(tmp_path, SPEC)
    copy_starts(starts, tmp_path / "copy")
    for start in (starts.take([0]), Starts(tmp_path / "copy").take([0])):
        assert start.steps.tolist() == [0]
        assert [counters(views[0])[1] for views in start.frames[0]] == [0, 26, 27, 28, 29]
