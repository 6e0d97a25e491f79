"""Plays actions in a registered env without Oneiro: ID SEED ACTIONS.npy OUT.npz."""

import importlib
import sys

import gymnasium
import numpy as np

name, seed, actions, out = sys.argv[1:]
importlib.import_module(name.partition("/")[0])
env = gymnasium.make(name, obs_type="pixels_agent_pos")
observation, _ = env.reset(seed=int(seed))
rows = []
for action in np.load(actions):
    pixels = observation["pixels"]
    seen = pixels["top"] if isinstance(pixels, dict) else pixels, observation["agent_pos"]
    observation, reward, _, _, info = env.step(action)
    rows.append((*seen, reward, info["is_success"]))
names = "frames", "states", "rewards", "success"
np.savez(out, **dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))
