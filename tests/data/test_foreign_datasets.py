"""Other people's datasets: which frame and task a row gets, and which flavours are read."""

import io
import json

import numpy as np
import pyarrow as pa
import pytest
from foreign import (
    CAMERA,
    FAULTS,
    FPS,
    TASKS,
    edit_info,
    edit_rows,
    edited_at_random,
    recording,
    shown,
    spoil,
)  # fmt: skip
from PIL import Image
from scenes import SIDE

from oneiro import OneiroError
from oneiro.data.corpus import Corpus
from oneiro.data.dataset import Dataset

V2_VIDEO = "videos/chunk-000/{}/episode_00000{}.mp4"


@pytest.fixture
def data():
    return recording(0, [12, 9, 10])


@pytest.mark.parametrize("seed", range(2 * len(FAULTS)))
def test_an_edited_dataset_shows_each_rows_own_frame_or_is_refused_for_its_fault(tmp_path, seed):
    chance = np.random.default_rng(100 + seed)
    data = edited_at_random(chance)
    root = data.save(tmp_path / "sound", ("v3.0", "v2.1", "v2.0")[seed % 3])
    assert shown(root) == data.truth()
    episodes = list(Dataset(root).stream(range(len(data.takes)), ()))
    assert [[tuple(row) for row in 64 * episode.actions] for episode in episodes] == data.truth()
    assert [episode.instruction for episode in episodes] == [take.task for take in data.takes]

    expected = spoil(data, list(FAULTS)[seed % len(FAULTS)], chance)
    with pytest.raises(OneiroError, match=expected) as refusal:
        shown(data.save(tmp_path / "spoilt"))
    assert "opy the dataset" not in str(refusal.value)


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_rows_that_were_cut_from_the_start_leave_the_others_their_frames(data, tmp_path, version):
    data.takes[0].steps = [8, 9, 10, 11]
    assert shown(data.save(tmp_path, version))[0] == [(0, 8), (0, 9), (0, 10), (0, 11)]


@pytest.mark.parametrize("number", range(3))
def test_a_clip_may_end_at_its_last_frame_but_not_lack_it(data, tmp_path, number):
    data.takes[number].end -= 1
    assert shown(data.save(tmp_path / "whole")) == data.truth()
    with pytest.raises(OneiroError, match=FAULTS["lost frame"](data, number)) as refusal:
        shown(data.save(tmp_path / "short"))
    assert f"episode {number}, camera {CAMERA}" in str(refusal.value)


def test_a_timestamp_may_jitter_but_not_lie_between_two_frames(data, tmp_path):
    data.takes[1].rows["timestamp"] = (np.arange(9) + np.resize([0.3, -0.3], 9)) / FPS
    assert shown(data.save(tmp_path / "near")) == data.truth()
    data.takes[1].rows["timestamp"][4] = 4.5 / FPS
    with pytest.raises(OneiroError, match=r"no frame at 1\.650 s, the time of row 4 \(episode 1"):
        shown(data.save(tmp_path / "between"))


def test_two_recordings_under_one_number_are_refused(data, tmp_path):
    data.takes[2].rows["frame_index"] = [0, 1, 2, 3, 4] * 2
    with pytest.raises(OneiroError, match="share a frame_index in episode 2"):
        shown(data.save(tmp_path))


def test_a_reworded_task_is_read_and_one_that_lerobot_would_swap_is_refused(data, tmp_path):
    data.tasks[1] = (1, "draw the dot nearer")
    assert Dataset(data.save(tmp_path / "reworded")).tasks[1] == "draw the dot nearer"
    data.tasks.reverse()
    with pytest.raises(OneiroError, match=r"does not give one task in episodes 0, 2\."):
        shown(data.save(tmp_path / "reversed"))
    assert Dataset(data.save(tmp_path / "by index", "v2.1")).tasks[0] == TASKS[0]


def test_a_task_that_a_merge_left_out_of_the_table_is_refused(data, tmp_path):
    data.takes[2].rows["task_index"], data.tasks = [0] * 10, data.tasks[:2]
    with pytest.raises(OneiroError, match=f"Episode 2 is listed as '{TASKS[2]}', but its rows"):
        shown(data.save(tmp_path))


def as_groot(data, root, parts=("wrist", "gripper")):
    """No frame_index, sparse tasks of which one is a remark, and a camera that has no videos."""
    data.tasks = [(1, "valid"), (2, TASKS[0]), (5, TASKS[1]), (7, TASKS[2])]
    for take, (index, _) in zip(data.takes, data.tasks[1:], strict=True):
        take.rows["task_index"] = [index] * len(take.steps)
        take.listed["tasks"] = [take.task, "valid"]

    def describe(info):
        del info["features"]["frame_index"]
        camera = info["features"][CAMERA]
        camera["video_info"] = camera.pop("info") | {"video.is_depth_map": False}
        info["features"]["observation.images.unused"] = camera
        info.update(fps=float(FPS), total_chunks=0)

    edit_info(data.save(root, "v2.0"), describe)
    edit_rows(root, lambda rows: rows.drop_columns("frame_index"))
    vector = {name: {"start": place, "end": place + 1} for place, name in enumerate(parts)}
    modality = {"action": vector, "state": {"arm": {"start": 0, "end": 2}}, "video": {"top": {}}}
    (root / "meta/modality.json").write_text(json.dumps(modality))
    return root


def test_groots_flavour_is_read_with_its_names(oneiro, data, tmp_path):
    root = as_groot(data, tmp_path / "first")
    assert shown(root) == data.truth()
    found, spec = oneiro("inspect", root, "--workers", 1), Dataset(root).spec
    assert (found["cameras"], found["instructions"]) == ([CAMERA], list(TASKS))
    assert "'observation.images.unused' is left out" in found["warnings"][0]
    assert (spec.action.names, spec.state) == (("wrist", "gripper"), ("arm.0", "arm.1"))

    other = as_groot(data, tmp_path / "second", ("gripper", "wrist"))
    with pytest.raises(OneiroError, match="names its actions gripper, wrist"):
        Corpus([root, other], ())
    for path in (root, other):
        edit_info(path, lambda info: info["features"]["action"].update(names=["m_0", "m_1"]))
    with pytest.raises(OneiroError, match="in the order wrist, gripper"):
        Corpus([root, other], ())

    renamed = {"task_index": "annotation.human.action.task_description"}
    edit_rows(root, lambda rows: rows.rename_columns(renamed))
    assert Dataset(root).tasks == TASKS


NAMINGS = {
    "a list": list,
    "Unitree's list in a list": lambda names: [list(names)],
    "groups": lambda names: {"left": [names[0]], "right": [names[1]]},
    "places": lambda names: {names[1]: 1, names[0]: 0},
}


@pytest.mark.parametrize("form", NAMINGS)
@pytest.mark.parametrize("key", ["action", "observation.state"])
def test_joints_in_another_order_are_refused_however_they_are_named(data, tmp_path, form, key):
    def named(*names):
        root = data.save(tmp_path / names[0], "v2.1")
        return edit_info(root, lambda i: i["features"][key].update(names=NAMINGS[form](names)))

    with pytest.raises(OneiroError, match="kElbow, kWaist"):
        Corpus([named("kWaist", "kElbow"), named("kElbow", "kWaist")], (), state=True)


def test_an_environments_numbered_actions_contradict_no_names(data, tmp_path):
    def named(*names):
        root = data.save(tmp_path / names[0])
        return edit_info(root, lambda info: info["features"]["action"].update(names=names))

    assert len(Corpus([named("0", "1"), named("motor_0", "motor_1")], ())) == 6


@pytest.mark.parametrize("names", [None, ["channels", "height", "width"], ["height", "width", "c"]])
@pytest.mark.parametrize("shape", [[3, SIDE, SIDE], [SIDE, SIDE, 3]])
def test_a_cameras_channels_may_come_first_whatever_its_axes_are_called(
    data, tmp_path, shape, names
):
    edit_info(data.save(tmp_path), lambda i: i["features"][CAMERA].update(shape=shape, names=names))
    assert shown(tmp_path) == data.truth()


def with_pictures(root, pixels, kind="PNG", **feature):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind)
    cell = {"bytes": buffer.getvalue(), "path": None}
    edit_rows(root, lambda rows: rows.append_column("extra", pa.array([cell] * len(rows))))
    described = {"dtype": "image", "shape": [SIDE, SIDE, 1]} | feature
    return edit_info(root, lambda info: info["features"].update(extra=described))


def with_depth_video(root):
    import av

    for number in range(3):
        (path := root / V2_VIDEO.format("extra", number)).parent.mkdir(exist_ok=True)
        with av.open(str(path), "w") as container:
            stream = container.add_stream("libx264", FPS)
            stream.height, stream.width, stream.pix_fmt = SIDE, SIDE, "gray10le"
            frame = av.VideoFrame(SIDE, SIDE, "gray10le")
            container.mux([*stream.encode(frame), *stream.encode()])
    described = {"dtype": "video", "shape": [SIDE, SIDE, 1]}
    return edit_info(root, lambda info: info["features"].update(extra=described))


MILLIMETRES, GREY = np.full((SIDE, SIDE), 900, np.uint16), np.full((SIDE, SIDE), 90, np.uint8)
DEPTHS = {
    "16 bits": lambda root: with_pictures(root, MILLIMETRES),
    "said to be colour": lambda root: with_pictures(root, MILLIMETRES, shape=[SIDE, SIDE, 3]),
    "no channel axis": lambda root: with_pictures(root, MILLIMETRES, shape=[SIDE, SIDE]),
    "metres": lambda root: with_pictures(root, (MILLIMETRES / 1000).astype(np.float32), "TIFF"),
    "older flag": lambda root: with_pictures(root, GREY, video_info={"video.is_depth_map": True}),
    "flag": lambda root: with_pictures(root, GREY, info={"is_depth_map": True}),
    "video": with_depth_video,
}


@pytest.mark.parametrize("form", DEPTHS)
def test_depth_is_left_out_with_a_notice(oneiro, data, tmp_path, form):
    found = oneiro("inspect", DEPTHS[form](data.save(tmp_path, "v2.1")), "--workers", 1)
    assert found["cameras"] == [CAMERA]
    assert "'extra' is left out, since it holds depth" in found["warnings"][0]


def test_a_grey_camera_is_no_depth(data, tmp_path):
    (episode,) = Dataset(with_pictures(data.save(tmp_path, "v2.1"), GREY)).stream([0])
    assert (episode.frames[:, 1] == 90).all()


@pytest.mark.parametrize(
    ("content", "remedy"),
    [(b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"), (b"PAR1", "was cut short")],
)
@pytest.mark.parametrize(
    "file", ["data/chunk-000/episode_000001.parquet", V2_VIDEO.format(CAMERA, 1)]
)
def test_an_unreadable_file_gets_the_remedy_for_its_cause(data, tmp_path, file, content, remedy):
    (data.save(tmp_path, "v2.1") / file).write_bytes(content)
    with pytest.raises(OneiroError, match=f"{file}.*{remedy}"):
        shown(tmp_path)
