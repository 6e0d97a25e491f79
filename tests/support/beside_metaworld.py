"""Run by `.ci/installs`, in an environment that holds both Oneiro and Meta-World."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import metaworld
import mujoco
from metaworld.policies import SawyerReachV3Policy


def metaworld_works():
    benchmark = metaworld.MT1("reach-v3", seed=0)
    env, expert = benchmark.train_classes["reach-v3"](), SawyerReachV3Policy()
    env.set_task(benchmark.train_tasks[0])
    observation, _ = env.reset()
    for _ in range(100):
        observation, *_, info = env.step(expert.get_action(observation).clip(-1, 1))
    return bool(info["success"])


def success_in(*env):
    command = [Path(sys.executable).with_name("oneiro"), "collect", *env, "--policy", "expert"]
    with tempfile.TemporaryDirectory() as folder:
        flags = "--episodes", "2", "--workers", "1", "--out", f"{folder}/episodes", "--json"
        return json.loads(subprocess.check_output([*command, *flags]))["success"]


if __name__ == "__main__":
    assert metaworld_works()
    assert success_in("tabletop") == 1
    assert success_in("metaworld/reach", "--python", sys.executable) == 1
    print(f"Meta-World and tabletop work in {sys.prefix}, on MuJoCo {mujoco.__version__}.")
