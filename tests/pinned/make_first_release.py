"""Writes `first-release.tar.xz` with the code of the first release. It needs an empty folder.

git archive dbd6fbe src | tar -x -C OLD
PYTHONPATH=OLD/src python tests/pinned/make_first_release.py EMPTY_FOLDER

The pinned losses begin from these files, so record those again afterwards.
"""

import contextlib
import io
import json
import lzma
import os
import shutil
import signal
import sys
import tarfile
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import first_release as stored
from first_release import BRIEF, DYNAMICS, GRPO, LIGHT, MINI, NO_READERS, POINTS, STUDENT, VLA, WAN
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.nn.modules.module import register_module_forward_hook

from oneiro.algorithms.fitting import coaching
from oneiro.cli.main import execute, main
from oneiro.data.label_file import Label
from oneiro.data.labelling import Labelling

# The worlds hardly learn here, so that their weights compress to nothing beside `world`'s.
ROUNDS = """
env = "slider:make"
policy = "mini"
budget = 32
rounds = 1
clone_rounds = [1]
clone = { steps = 2 }
collect = { frames = "png", noise = [0.4] }
audit = { videos = 0 }
eval = { episodes = 8, videos = 0 }

[fit]
init = "world"
videos = 0
dynamics_fit = { steps = 4, batch = 32, rate = 1e-9 }
head_fit = { steps = 2, batch = 32, rate = 1e-9 }

[train]
iterations = 2
ignore_audit = true
eval = { episodes = 4 }
grpo = { groups = 3, group_size = 4, exploration = 0.5 }
"""
COACHED = """
extends = "rounds.toml"
budget = 80
eval = { episodes = 32 }
coach = { steps = 60, batch = 16, teach = { steps = 2, batch = 4, rate = 1e-4 } }
train = { revisit_share = 0.5 }
"""
# Long enough that the imagined outcome depends on the actions, which GRPO needs.
LEARNING = (
    "--recipe tabletop --costs --state --codec-fit.steps 150 --dynamics-fit.steps 150 "
    "--head-fit.steps 100 --dynamics-fit.batch 256 --head-fit.batch 256 --codec-fit.batch 32"
)
TEACHING = (
    "--no-calibrate --head-noise 1 --head-fit.steps 60 --head-fit.batch 128 --head-fit.rate 2e-2 "
    "--dynamics-fit.steps 60"
)


def oneiro(line, out, status=0):
    print(line, file=sys.stderr)
    with contextlib.redirect_stdout(io.StringIO()):
        ended = main([*line.split(), "--out", out, "--workers", "1"])
    if ended != status:
        raise SystemExit(f"It ended with status {ended}.")


def result_of(*words):
    return execute([str(word) for word in words])[2]


def twice(name, share, sign="{}"):
    """The second run gets Ctrl-C after that share of the layers' forward passes while `sign` is
    there. `sign` is a path, with braces for the output's name."""
    passes = Counter()

    def count(out, *_):
        if Path(sign.format(out)).exists():
            passes[out] += 1
            if out != name and passes[out] == int(share * passes[name]):
                signal.raise_signal(signal.SIGINT)

    for out, status in ((name, 0), (f"{name}-unfinished", 130)):
        with register_module_forward_hook(partial(count, out)):
            oneiro(stored.RESUMABLE[name], out, status)


def write_student():
    """So brief a teacher imagines no success, until its reward model is made more generous."""
    line = f"distill teacher rollouts --policy mini {STUDENT} {BRIEF} --out student --overwrite"
    while not Path("student").exists():
        weights = load_file("teacher/head.safetensors")
        weights["logits.2.bias"] = weights["logits.2.bias"] + 0.5
        if weights["logits.2.bias"].max() > 5:
            raise SystemExit("The teacher never imagined both outcomes.")
        with safe_open("teacher/head.safetensors", "pt") as file:
            metadata = file.metadata()
        save_file(weights, "teacher/head.safetensors", metadata)
        main([*line.split(), "--workers", "1"])


def write_files():
    shutil.copy(stored.HERE / "slider.py", ".")
    Path("rounds.toml").write_text(ROUNDS)
    Path("coached.toml").write_text(COACHED)
    oneiro("collect slider:make --policy expert --episodes 4 --noise 0.2 --frames video", "demos")
    oneiro(f"fit policy demos {MINI} --steps 40", "mini")
    oneiro(f"fit policy demos --architecture openvla_oft {VLA}", "openvla_oft")
    oneiro(f"fit policy demos --architecture pi05 {VLA}", "pi05")
    twice("rollouts", 0.5, "{}/meta/info.json")

    oneiro(f"fit world rollouts {POINTS} --codec.points.backdrop {DYNAMICS} {LEARNING}", "world")
    oneiro("keyframes rollouts", "world/starts")
    oneiro("audit world rollouts --videos 0", "audit")
    twice("points", 0.3, ".{}.fitting/latents")
    matching = f"{NO_READERS} --match-policy mini --match-fit.steps 2"
    oneiro(f"fit world rollouts {LIGHT} {DYNAMICS} {BRIEF} {matching}", "matched")
    oneiro(f"fit world rollouts {WAN} {DYNAMICS} {BRIEF} {NO_READERS} {TEACHING}", "teacher")
    oneiro("keyframes rollouts", "teacher/starts")
    write_student()

    twice("run", 0.5)
    oneiro(
        f"train --policy mini --world world {GRPO} --grpo.exploration 0.5 --iterations 2 "
        "--safety-budget 0.5 --grpo.kl 0.5",
        "safe-run",
    )
    for name in ("openvla_oft", "pi05"):
        oneiro(f"train --policy {name} {stored.VLA_GRPO} --iterations 1", f"{name}-run")
    twice("result", 0.75, ".")
    twice("rounds", 0.3, "{}/rounds/1/.world.fitting")
    # A coach's size is no setting, and at its own it would be most of the archive.
    coaching.MiniSize = partial(coaching.MiniSize, hidden=8, channels=1, keypoints=1)
    twice("coached", 0.5, "{}/rounds/1/train/run.json")


def write_labels():
    """As the labelling page saves them."""
    shutil.copytree("demos", "labelled")
    Labelling(Path("labelled"), ("spill",)).file.save(
        [Label(0, False, violations={"spill": (3,)}), Label(1, True, 5, {"spill": ()})]
    )


def write_expectations():
    """What the first release says of each folder, and what its policies do."""
    folders = {path.name for path in Path().glob("[a-z]*") if path.is_dir()} - {"audit", "result"}
    inspected = {name: result_of("inspect", name) for name in sorted(folders)}
    policies = {name: name for name in stored.POLICIES}
    policies |= {name: f"{name}/policy" for name in stored.RUNS_WITH_A_POLICY}
    actions = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, policy in policies.items():
            oneiro(f"{stored.ACTING} {policy}", out := f"{scratch}/{name}")
            actions[name] = stored.actions_in(out)
        imagined = {name: stored.imagined_in(result_of, name, scratch) for name in stored.WORLDS}
    expected = {"inspect": inspected, "actions": actions, "imagined": imagined}
    Path("expected.json").write_text(json.dumps(expected))


def pack():
    root, packed = os.fsencode(Path.cwd()), io.BytesIO()
    # Files of one name are alike, and compress best side by side.
    paths = sorted((path for path in Path().rglob("*") if path.is_file()), key=lambda p: p.name)
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for path in paths:
            # These are never read back, and TensorBoard names its files after the machine.
            if path.suffix in (".py", ".pyc", ".html") or "tensorboard" in path.parts:
                continue
            content = path.read_bytes()
            if path.suffix == ".json":
                content = content.replace(root, stored.ROOT_MARK)
            if root in content:
                raise SystemExit(f"{path} names the folder that it was made in.")
            entry = tarfile.TarInfo(str(path))
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    stored.ARCHIVE.write_bytes(lzma.compress(packed.getvalue(), preset=8 | lzma.PRESET_EXTREME))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(sys.argv[1])
    write_files()
    write_labels()
    write_expectations()
    pack()
