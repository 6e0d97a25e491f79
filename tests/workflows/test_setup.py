"""`setup`, the files and devices that a simulator starts from, and what is said when they lack."""

import io
import os
import pickle
import shutil
import subprocess
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from simulators import HOME

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.envs.graphics import with_graphics
from oneiro.envs.libero.init_states import read_init_states
from oneiro.envs.process import Launch
from oneiro.envs.registry import find_env
from oneiro.workflows import setup

MISTAKES = {
    "eval libero/spatial": "Run `oneiro setup libero`",
    "eval libero-safety/affordance/0": "Run `oneiro setup libero-safety`",
    "eval robocasa/OpenDrawer": "Run `oneiro setup robocasa`",
    "eval libero": "The suites are spatial",
    "eval libero/kitchen": "The suites are spatial",
    "eval libero-safety/affordance/3": "the levels 0, 1 and 2",
    "eval libero-safety/Reasoning-Safety/0/2": "should refuse",
    "eval robocasa": "robocasa/TASK",
    "eval tabletop --split target": "--split is for RoboCasa",
    "eval tabletop --init-states fresh": "--init-states is for LIBERO",
    "eval tabletop --resume": "Give that too",
    "eval libero/goal --python nowhere/python": "nowhere/python cannot be run",
    "eval libero/goal --python python --init-states nowhere": "official+fresh or a folder",
    "setup libero --assets nowhere": "has no folder scenes",
}


@pytest.mark.parametrize(("words", "message"), MISTAKES.items())
def test_mistakes_are_explained(oneiro, monkeypatch, tmp_path, words, message):
    monkeypatch.setenv("ONEIRO_HOME", str(tmp_path))
    policy = ("--policy", "expert") if words.startswith("eval") else ()
    assert message in oneiro.refuses(*words.split(), *policy)
    assert not any(tmp_path.iterdir())


def test_the_env_may_follow_the_flags_or_come_from_a_recipe(oneiro, monkeypatch, tmp_path):
    monkeypatch.setenv("ONEIRO_HOME", str(tmp_path))
    flags = "--policy", "expert", "--episodes", 2, "--workers", 1
    assert oneiro("eval", *flags, "tabletop")["protocol"]["env"] == "tabletop"
    recipe = "eval", "--recipe", "libero-spatial", *flags
    assert "Run `oneiro setup libero`" in oneiro.refuses(*recipe)
    assert "Run `oneiro setup robocasa`" in oneiro.refuses(*recipe, "robocasa/OpenDrawer")


def test_a_failed_setup_shows_why_and_does_not_count_as_done(oneiro, monkeypatch, tmp_path):
    monkeypatch.setenv("ONEIRO_HOME", str(tmp_path))
    (broken := tmp_path / "python").write_text("#!/bin/sh\necho no ensurepip here\nexit 1\n")
    broken.chmod(0o755)
    assert "no ensurepip here" in oneiro.refuses("setup", "libero", "--python", broken)
    assert "oneiro setup libero" in oneiro.refuses("eval", "libero/goal", "--policy", "expert")


def test_setup_left_a_frame_and_an_interpreter_without_torch(libero):
    folder = HOME / "simulators" / "libero"
    frame = np.asarray(Image.open(folder / "frame.png"))
    assert frame.shape == (256, 256, 3)
    assert frame.std() > 10
    assert list(folder.glob("venv/lib/*/site-packages/robosuite"))
    assert not list(folder.glob("venv/lib/*/site-packages/torch"))


@pytest.mark.parametrize("simulator", ["libero", "libero-safety"])
def test_assets_come_from_their_makers_unless_they_are_given(monkeypatch, tmp_path, simulator):
    """The network's part is played here: commands are only noted, and downloads are made up."""
    monkeypatch.setenv("ONEIRO_HOME", str(tmp_path))
    site, asked = setup.Site(simulator, setup.Monitor()), []
    packages = site.folder / "venv/lib/python3/site-packages"
    link = (packages if simulator == "libero" else site.folder / "source") / "libero/libero/assets"
    for folder in (packages, link.parent, tmp_path / "hub/scenes", tmp_path / "own/scenes"):
        folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(tmp_path / "hub/assets.zip", "w") as archive:
        archive.writestr("assets/scenes/table.xml", "")

    def download(dataset, **_):
        asked.append(dataset)
        return tmp_path / "hub"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr(site, "run", lambda _, *command: asked.append(Path(command[0]).name))
    maker = {"libero": setup.LIBERO_ASSETS, "libero-safety": setup.SAFETY_ASSETS}[simulator]
    assert setup.BUILDERS[simulator](site, None) == {}
    assert (link / "scenes").is_dir()
    setup.BUILDERS[simulator](site, tmp_path / "own")
    assert link.resolve() == tmp_path / "own"
    assert asked.count(maker) == 1


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_checkout_without_robosuite_moves_on_to_the_pinned_commit(monkeypatch, tmp_path):
    """With real git and a repository of our own. pip only looks at what it is given."""
    monkeypatch.setenv("ONEIRO_HOME", str(tmp_path))
    site, origin, found = setup.Site("libero-safety", setup.Monitor()), tmp_path / "origin", []
    for folder in (site.folder / "venv/lib/python3/site-packages", tmp_path / "own/scenes", origin):
        folder.mkdir(parents=True)
    monkeypatch.setattr(setup, "SAFETY_SOURCE", origin.as_uri())
    monkeypatch.setattr(site, "pip", lambda *words: found.append(words[-1].exists()))

    def git(*words):
        author = "-c", "user.name=test", "-c", "user.email=test@example.org"
        return subprocess.check_output(["git", *author, *words], cwd=origin, text=True).strip()

    git("init")
    for file in ("libero/libero/__init__.py", "third_party/robosuite-1.4/setup.py"):
        (origin / file).parent.mkdir(parents=True)
        (origin / file).touch()
        git("add", file)
        git("commit", "-m", file)
        monkeypatch.setattr(setup, "SAFETY_COMMIT", git("rev-parse", "HEAD"))
        setup.BUILDERS["libero-safety"](site, tmp_path / "own")
    assert found == [True, False, True, True]  # The pins and robosuite, at each commit.
    assert (site.folder / "source/libero/libero/assets/scenes").is_dir()


def saved(content):
    file = io.BytesIO()
    torch.save(content, file)
    return file.getvalue()


@given(st.integers(1, 6), st.integers(1, 9), st.booleans())
def test_init_states_are_read_as_torch_saved_them(tmp_path_factory, rows, size, as_list):
    states = np.random.default_rng(rows).normal(size=(rows, size))
    path = tmp_path_factory.getbasetemp() / "task.pruned_init"
    path.write_bytes(saved(list(states) if as_list else states))
    np.testing.assert_array_equal(read_init_states(path), states)


def test_init_files_run_no_code_and_damage_is_named(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    path, whole = tmp_path / "task.pruned_init", saved(np.ones((2, 3)))
    odd = saved(Trap()), saved(np.full((2, 3), np.nan)), saved(np.ones(3)), pickle.dumps(Trap())
    for content in (*odd, whole[: len(whole) // 2], b""):
        path.write_bytes(content)
        with pytest.raises(OneiroError, match=r"task\.pruned_init is not a file of init states"):
            read_init_states(path)
    assert not (tmp_path / "sprung").exists()


# Three devices: CUDA's number 1, one that is no GPU, and CUDA's number 0.
FAKE_EGL = r"""
#include <stdlib.h>
#include <string.h>
static int devices(int most, long *found, int *count) {
    for (*count = 0; *count < 3; ++*count) found[*count] = 100 + *count;
    return 1;
}
static const char *text(long device, int name) {
    return name == 0x3055 && device != 101 ? "EGL_EXT_device_drm EGL_NV_device_cuda" : "";
}
static int number(long device, int name, long *value) {
    *value = device == 100;
    return name == 0x323A && !getenv("CUDA_VISIBLE_DEVICES");
}
void *eglGetProcAddress(const char *name) {
    if (!strcmp(name, "eglQueryDevicesEXT")) return devices;
    if (!strcmp(name, "eglQueryDeviceStringEXT")) return text;
    return strcmp(name, "eglQueryDeviceAttribEXT") ? NULL : (void *)number;
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_cuda_device_chooses_the_egl_device_that_is_that_gpu(monkeypatch, tmp_path):
    compiler = "cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libEGL.so.1"
    subprocess.run(compiler, input=FAKE_EGL.encode(), check=True)
    monkeypatch.setenv("MUJOCO_GL", "egl")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    monkeypatch.delenv("MUJOCO_EGL_DEVICE_ID", raising=False)

    def chosen(cuda_device):
        launch = Launch("", environ={"LD_LIBRARY_PATH": str(tmp_path)})
        launch, warnings = with_graphics(launch, cuda_device)
        assert launch.environ["CUDA_VISIBLE_DEVICES"] is None
        return launch.environ.get("MUJOCO_EGL_DEVICE_ID"), "".join(warnings)

    assert (chosen(0), chosen(None)) == (("2", ""), ("0", ""))
    assert chosen(5) == (
        None,
        "--cuda-device 5 has no effect on rendering, as none of the 3 EGL devices is that GPU.",
    )
    monkeypatch.setenv("MUJOCO_EGL_DEVICE_ID", "1")
    assert "MUJOCO_EGL_DEVICE_ID is set" in chosen(0)[1]


def test_tabletops_depth_and_camera_find_its_cube():
    with closing(find_env("tabletop").open()) as simulator:
        frame = simulator.reset(Scene(0, 0), ["front"]).frames[0, 0]
        raw = simulator.query("raw_obs")
        meta = simulator.query("get_camera_meta", camera_name="agentview", height=64, width=64)
    np.testing.assert_array_equal(raw["agentview_image"][::-1], frame)
    ahead = np.linalg.inv(meta["extrinsic_cam2world"]) @ [*raw["cube_pos"], 1]
    column, row, _ = (meta["intrinsic_K"] @ ahead[:3] / ahead[2]).astype(int)
    near, far = meta["depth_near"], meta["depth_far"]
    metres = near / (1 - raw["agentview_depth"][::-1][row, column, 0] * (1 - near / far))
    assert frame[row, column, 0] > 2 * int(frame[row, column, 1])
    assert 0.01 < ahead[2] - metres < 0.04
