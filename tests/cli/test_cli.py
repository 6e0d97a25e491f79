"""What every command has in common."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from places import ROOT

from oneiro.api.claims import claimed
from oneiro.cli.commands import COMMANDS, find_command
from oneiro.cli.completion import completions
from oneiro.cli.flags import accepted_flags


def python_without(modules, code):
    blocked = f"""
import sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in {modules!r} else find(name, *rest)
"""
    done = subprocess.run([sys.executable, "-c", blocked + code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_help_needs_no_torch():
    code = f"""
from oneiro.cli.main import main
for command in ["", *{list(COMMANDS)}]:
    main([*command.split(), "--help"])
"""
    assert python_without(["torch"], code).count("usage:") == 1 + len(COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_one_screen(oneiro, command):
    assert oneiro.call(*command.split(), "--help") == 0
    lines = oneiro.out.splitlines()
    assert len(lines) <= 26
    assert max(map(len, lines)) <= 100
    assert "--json" in oneiro.out


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ex", ["export"]),
        ("fit ", ["policy", "world"]),
        ("fit world data --kind ", ["video", "latent"]),
        ("train --grpo.no-t", ["--grpo.no-train-vision"]),
        ("improve --train.grpo.ra", ["--train.grpo.rate"]),
        ("improve --out ", []),
    ],
)
def test_completion_offers_commands_flags_and_choices(line, expected):
    assert completions(line.split(" ")) == expected


def test_bash_completes_through_the_printed_script():
    if not shutil.which("bash"):
        pytest.skip("needs bash")
    script = f"""oneiro() {{ "{sys.executable}" -m oneiro "$@"; }}
eval "$(oneiro --completion bash)"
COMP_WORDS=(oneiro fit w --later) COMP_CWORD=2; _oneiro; echo "${{COMPREPLY[@]}}"
"""
    assert subprocess.check_output(["bash", "-c", script], text=True) == "world\n"


def test_a_simulators_side_needs_only_numpy():
    pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")
    code = """
from oneiro.core.interfaces import Scene
from oneiro.envs.real import RealEnv
from oneiro.envs.registry import find_env
print(RealEnv(find_env("tabletop")).reset([Scene(0, 0)]).frames.shape)
"""
    heavy = ["torch", "pyarrow", "PIL", "av", "rich", "tyro", "safetensors", "OpenGL", "glfw"]
    assert python_without(heavy, code).strip() == "(1, 2, 64, 64, 3)"


@pytest.mark.slow
def test_training_needs_no_simulator(starter, tmp_path):
    words = ["train", "--policy", str(starter / "baseline"), "--world", str(starter / "world")]
    words += ["--out", str(tmp_path), "--iterations", "1", "--eval.episodes", "8"]
    python_without(["mujoco", "av"], f"from oneiro.cli.main import main; sys.exit(main({words}))")
    before, after = (f / "model.safetensors" for f in (starter / "baseline", tmp_path / "policy"))
    assert before.read_bytes() != after.read_bytes()


MISTAKES = {
    "dance": "not a command",
    "fit": "fit policy",
    "inspect nowhere": "nowhere does not exist",
    "inspect nowhere --checksums": "nowhere does not exist",
    "inspect .": "not a dataset, policy, world or run",
    "collect moon --policy expert --out d": "Choose from: tabletop",
    "collect tabletop --policy nowhere --out d": "nowhere is not a policy: there is no such",
    "collect tabletop --policy . --out d": "is not a policy: it has no policy.json",
    "improve --env tabletop --policy random --out r": "cannot be a base policy",
    "improve --env tabletop --policy random --method finetune --out r": "random policy is a script",
    "eval tabletop --policy localhost:8002": "write ws://localhost:8002",
    "export expert --out e": "expert policy is a script",
    "audit nowhere": "nowhere is not a world: there is no such folder",
    "collect tabletop --policy expert --out d --episodes 0": "episodes is 0",
    "collect tabletop --policy expert --out d --seed -1": "seed is -1",
    "collect tabletop --policy expert --out d --noise 1 2": "dx, dy, dz, grip",
    "collect tabletop --policy expert --out d --cameras top": "front, wrist",
    "collect tabletop --policy expert --out d --workers 0": "--workers",
    "collect tabletop --policy expert --out d --resume --overwrite": "not both",
    "fit policy --out p": "at least one dataset",
    "fit world nowhere --out w": "nowhere is not a LeRobot dataset",
    "fit world nowhere --out w --minutes 0": "minutes is 0",
    "fit world nowhere --out w --device gpu": "not a device",
    "keyframes nowhere --out s": "nowhere is not a LeRobot dataset",
    "train --out r": "--policy and --world",
    "train --out r --recipe nowhere": "no recipe 'nowhere'",
    "train --out r --iteratons 3": "--iteratons",
    "imagine w --start s --actions a --out o.gif": ".npz or .mp4",
    "compare a b": "a does not exist",
    "label nowhere": "nowhere is not a LeRobot dataset: there is no such folder",
    "label nowhere --channels any": "cannot name a channel",
    "schedule --gain 20": "write 0.2",
    "schedule --gain nan": "write 0.2",
    "schedule --gain 0.001 --out s.json": "Raise --gain",
    "schedule --tasks lift Lift.": "twice",
    "report nowhere": "nowhere is not a run: there is no such folder",
    "report . --port 8000": "Add --serve",
    "report . --serve --host 0.0.0.0": "needs a token",
    "report . --serve --evaluation e": "Leave out --evaluation",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_gets_a_message_and_leaves_nothing(oneiro, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    assert MISTAKES[line] in oneiro.refuses(*line.split())
    assert list(tmp_path.iterdir()) == []


def test_the_docs_name_only_flags_that_exist(oneiro):
    known = {"--nproc-per-node", "--repo-type", "--local-dir", "--include"}  # Of other programs.
    known |= {"--nnodes", "--rdzv-backend", "--rdzv-endpoint", "--no-deps", "--rm", "--gpus"}
    known |= {"--robot.type", "--robot.port", "--robot.id", "--robot.cameras"}
    known |= {"--strategy.type", "--strategy.discover_packages_path", "--policy.path"}
    known |= {"--task", "--fps"}
    known |= {"--help", "--help-all", "--completion"}
    improve = find_command(["improve"])[1]
    tables = accepted_flags(improve, [f"--{table}." for table in improve.TABLES])
    known |= {spelling for flag in tables.values() for spelling in flag.spellings}
    for command in COMMANDS:
        assert oneiro.call(*command.split(), "--help-all") == 0
        known |= set(re.findall(r"--[a-z][\w.-]*\w", oneiro.out))
    known |= {flag.rpartition(".")[0] for flag in known}  # A whole table, such as `--vla.*`.
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        lines = [line for line in page.read_text("utf-8").splitlines() if "benchmarks/" not in line]
        assert set(re.findall(r"(?<![\w-])--[a-z][\w.-]*\w", "\n".join(lines))) <= known, page


@pytest.mark.parametrize("command", ["collect tabletop --policy expert", "train", "demo"])
def test_a_folder_has_one_writer_until_that_one_dies(oneiro, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    holding = (
        "from oneiro.api.claims import claimed\nwith claimed('out'): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holding], **pipes) as writer:
        writer.stdout.readline()
        refusal = oneiro.refuses(*command.split(), "--out", tmp_path / "out", "--resume")
        writer.kill()
    assert "still writing" in refusal
    assert list(tmp_path.iterdir()) == []
    with claimed(Path("out")), claimed(tmp_path / "out"):
        assert "still writing" not in oneiro.refuses("train", "--out", "out")
