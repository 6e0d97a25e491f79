"""CodeWorld-Safe's keyframes and init states, read as they are downloaded."""

import os
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from codeworlds import CELLS, COUNT, SIDE, keyframe_arrays, tiny_config, write_keyframes

from oneiro import OneiroError
from oneiro.data import starts
from oneiro.data.starts import Cell, Starts, copy_starts
from oneiro.envs.libero.init_states import find_init_file, read_init_states
from oneiro.integrations.codeworld import keyframe_index
from oneiro.integrations.codeworld.keyframe_store import KeyframeStore
from oneiro.integrations.initial_states import open_starts, read_start

SPEC = tiny_config().spec


def lettered(number):
    return "a" + chr(ord("a") + number)


@pytest.fixture
def store(tmp_path):
    return write_keyframes(tmp_path / "keyframes_v1")


@pytest.mark.parametrize(
    "layout", [(50_000,), (None,), (30_001, lettered)], ids=["split", "joined", "lettered"]
)
def test_parts_read_as_the_joined_arrays_would(tmp_path, layout):
    write_keyframes(tmp_path / "keyframes_v1", *layout)
    meta, anchors, memories = keyframe_arrays()
    order = np.random.default_rng(0).permutation(COUNT)
    found = open_starts(tmp_path, SPEC, "The world").take(order)  # The download's own folder.
    stacked = found.frames.reshape(COUNT, 5, 2 * SIDE, SIDE, 3)
    assert np.array_equal(stacked[:, 0], anchors[order])
    assert np.array_equal(stacked[:, 1:], memories[order])
    for ours, theirs in (("actions", "mem_actions"), ("states", "states"), ("steps", "t0")):
        assert np.array_equal(getattr(found, ours), meta[theirs][order])
    assert found.instructions == tuple(meta["instruction"][order])
    assert found.cells == tuple(Cell(name, CELLS[name][1]) for name in meta["tcell"][order])


def test_each_episodes_anchor_is_the_start_of_a_whole_episode(store):
    pool = KeyframeStore(store)
    assert (len(pool.keyframes), len(pool.initial)) == (COUNT, COUNT // 2)
    found = pool.take(pool.initial)
    assert (found.frames == pool.take(pool.keyframes[::2]).frames[:, :1]).all()
    assert (found.actions == SPEC.action.rest).all()
    assert not found.steps.any()
    assert np.isnan(found.states).all()


def test_a_world_sees_only_its_cameras_and_must_fit_the_pictures(store):
    wrist = read_start(store, 3, replace(SPEC, cameras=("wrist_image",)))
    assert np.array_equal(wrist.frames[0, 1:, 0], keyframe_arrays()[2][3, :, SIDE:])
    with pytest.raises(OneiroError, match="needs 64x64 frames, and is offered 32x32"):
        open_starts(store, replace(SPEC, height=64, width=64), "The world")


@pytest.mark.parametrize(
    ("part", "size", "message"),
    [
        ("memory.npy.part_00", None, "memory.npy.part_00 is missing"),
        ("memory.npy.part_04", None, "memory.npy.part_04 is missing"),
        ("memory.npy.part_11", None, "memory.npy.part_11 is missing"),
        ("memory.npy.part_00", 900, "part_00 has 900 bytes, but the other parts have 50,000"),
        ("memory.npy.part_07", 50_001, "part_07 has 50,001 bytes, but the other parts have"),
        ("memory.npy.part_11", 10, "part_11 has 10 bytes, but should have 39,952"),
        ("anchor.npy.part_00", 3, "anchor.npy.part_00 does not begin as a .npy file"),
        ("meta.npz", None, "meta.npz is missing"),
        ("meta.npz", 100, "meta.npz is not an index of keyframes"),
    ],
)
def test_a_missing_or_wrong_sized_part_is_named(oneiro, store, part, size, message):
    (store / part).unlink() if size is None else os.truncate(store / part, size)
    assert message in oneiro.refuses("inspect", store)


def test_a_whole_array_or_a_lettered_part_that_is_missing_is_named(oneiro, tmp_path):
    store = write_keyframes(tmp_path / "store", 50_000, lettered)
    (store / "memory.npy.part_ac").unlink()
    assert "memory.npy.part_ac is missing" in oneiro.refuses("inspect", store)
    for part in store.glob("anchor*"):
        part.unlink()
    assert "anchor.npy is missing, and so are its .part_*" in oneiro.refuses("inspect", store)


def test_a_broken_off_join_and_unfinished_downloads_are_passed_over(store):
    shutil.copyfile(store / "memory.npy.part_00", store / "memory.npy")
    (store / "memory.npy.part_03.incomplete").write_bytes(b"x")
    found = KeyframeStore(store).take([COUNT - 1]).frames[0, 1:]
    assert np.array_equal(found.ravel(), keyframe_arrays()[2][-1].ravel())


def test_checksums_are_checked_only_on_request(oneiro, store, tmp_path):
    sums = store / "SHA256SUMS"
    sums.write_bytes(b"\xef\xbb\xbf" + sums.read_bytes().replace(b"\n", b"\r\n"))
    found = oneiro("inspect", store, "--checksums")
    assert (found["kind"], found["keyframes"], found["checksums"]) == ("starts", COUNT, "match")
    assert found["kinds"] == {"keyframe": 6, "success": 6, "violation": 12, "initial": 12}

    (store / "memory.npy.part_05").write_bytes(bytes(50_000))
    assert oneiro("inspect", store)["checksums"] == "not checked"
    assert "Checksum mismatch" in oneiro.refuses("inspect", store, "--checksums")
    assert "memory.npy.part_*" in oneiro.err
    sums.write_text("")
    assert "lists no checksum of anchor.npy" in oneiro.refuses("inspect", store, "--checksums")
    (tmp_path / "other").mkdir()
    assert "holds no keyframes_v1" in oneiro.refuses("inspect", tmp_path / "other", "--checksums")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tcell": np.array(["a"] * COUNT, object)}, "'tcell' is pickled"),
        ({"states": np.full((COUNT, 8), np.nan)}, "'states' must hold finite numbers"),
        ({"mem_actions": np.zeros((COUNT, 4, 6))}, "'mem_actions' has the shape"),
        ({"task_id": np.full(COUNT, -1)}, "'task_id' must hold whole numbers from 0"),
        ({"instruction": None}, "it has no 'instruction'"),
    ],
)
def test_a_faulty_index_is_refused_by_its_field(oneiro, store, change, message):
    meta = keyframe_arrays()[0] | change
    np.savez(store / "meta.npz", **{name: v for name, v in meta.items() if v is not None})
    assert message in oneiro.refuses("inspect", store)


def test_an_index_that_is_too_large_or_of_other_keyframes_is_refused(oneiro, store, monkeypatch):
    np.savez(store / "meta.npz", **{name: v[:5] for name, v in keyframe_arrays()[0].items()})
    assert "lists 5 keyframes, but anchor.npy has the shape" in oneiro.refuses("inspect", store)
    monkeypatch.setattr(keyframe_index, "MAX_INDEX_BYTES", 100)
    assert "more than the limit" in oneiro.refuses("inspect", store)


def test_a_copy_keeps_the_cells_and_of_too_many_starts_only_a_sample(store, tmp_path, monkeypatch):
    pool, whole = KeyframeStore(store), 3 * SPEC.pixels * (5 * COUNT + COUNT // 2)
    monkeypatch.setattr(starts, "MAX_STORE_BYTES", whole - 1)
    monkeypatch.setattr(starts, "SAMPLE_BYTES", whole // 3)
    copy_starts(pool, tmp_path / "copy")
    copy = Starts(tmp_path / "copy")
    found, expected = copy.take(range(len(copy))), pool.take(range(0, len(pool), 3))
    assert (found.cells, len(copy.initial)) == (expected.cells, 4)
    assert np.array_equal(found.frames, expected.frames)
    assert np.array_equal(found.states, expected.states, equal_nan=True)


def test_init_states_are_read_from_a_tensor_anywhere_in_the_download(tmp_path):
    path = tmp_path / "eval/fresh_init_v1/affordance/L1/task.pruned_init"
    path.parent.mkdir(parents=True)
    states = torch.randn(30, 25).T[2:22]  # A view, which is saved with all of its storage.
    torch.save(states, path)
    for root in (tmp_path, tmp_path / "eval/fresh_init_v1"):
        assert find_init_file(root, "affordance/L1", "task") == path
    assert np.array_equal(read_init_states(path), states.numpy())
    with pytest.raises(OneiroError, match="--init-states official"):
        find_init_file(tmp_path, "affordance/L2", "task")


def test_init_states_that_outrun_their_storage_or_are_not_floats_are_refused(tmp_path):
    torch.save(torch.zeros(20, 9), whole := tmp_path / "whole.pruned_init")
    with zipfile.ZipFile(whole) as old, zipfile.ZipFile(tmp_path / "cut.pruned_init", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name)[: 40 if name.endswith("data/0") else None])
    torch.save(torch.zeros(20, 9, dtype=torch.long), tmp_path / "long.pruned_init")
    torch.save(torch.zeros(1).expand(10**6, 10**6), tmp_path / "huge.pruned_init")
    for name, message in (("cut", "damaged"), ("long", "LongStorage"), ("huge", "over the limit")):
        with pytest.raises(OneiroError, match=message):
            read_init_states(tmp_path / f"{name}.pruned_init")
