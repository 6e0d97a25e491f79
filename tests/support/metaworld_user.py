"""Runs in Meta-World's interpreter, and compares our adapter with the package as it comes."""

import json
import sys

import mujoco
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS

from oneiro.core.interfaces import Scene
from oneiro.envs.metaworld.simulator import Catalog, MetaWorld
from oneiro.envs.metaworld.spec import MAX_STEPS


def plain_env(task, seed):
    env = ALL_V3_ENVIRONMENTS[f"{task}-v3"]()
    env._set_task_called, env.seeded_rand_vec, env._freeze_rand_vec = True, True, False
    env.seed(seed)
    env.reset()
    return env


def plain_frames(env):
    with mujoco.Renderer(env.model, 128, 128) as renderer:
        frames = []
        for camera in ("corner4", "gripperPOV"):
            renderer.update_scene(env.data, camera)
            renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
            renderer.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
            frames.append(renderer.render())
    return np.stack([frames[0][::-1, ::-1], frames[1]])


def compare(task, drawn):
    ours, theirs = MetaWorld(task), plain_env(task, 3)
    ours.reset(Scene(9, 4))  # An earlier episode must leave no trace.
    ours.step(np.ones(4, np.float32))
    ours.reset(Scene(3, 0))
    found = {"same_physics": True, "same_success": True}
    for _ in range(MAX_STEPS):
        (action,) = ours.expert_actions(8)
        found["success"] = ours.step(action)[0]
        for _ in range(2):
            observation, *_, info = theirs.step(action)
        found["same_physics"] &= np.array_equal(ours._env.data.qpos, theirs.data.qpos)
        found["same_physics"] &= np.array_equal(ours.state(), observation[:4].astype(np.float32))
        found["same_success"] &= found["success"] == bool(info["success"])
        if found["success"]:
            break
    if drawn:
        frames = ours.render_together([ours], ["corner4", "gripperPOV"])[0]
        found["pixel_error"] = float(np.abs(frames - plain_frames(theirs).astype(int)).mean())
    return found


if __name__ == "__main__":
    tasks = Catalog().describe()["tasks"]
    print(json.dumps({task: compare(task, task in sys.argv[1:]) for task in tasks}))
