"""Train Stable-Baselines3's PPO inside a world model, through `oneiro.make_env` alone.

pip install stable-baselines3
python examples/train_with_sb3.py WORLD
"""

import argparse
from typing import Any

import numpy as np
from gymnasium.spaces import Dict
from gymnasium.vector import VectorEnv
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

import oneiro

EPISODES = 512


class FromGymnasium(VecEnv):
    """Stable-Baselines3 has a vector interface of its own, which resets within the same step."""

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self) -> Any:
        observations, _ = self.env.reset(seed=self._seeds[0])
        self._reset_seeds()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, info = self.env.step(self.actions)
        # Running out of time fails the task, so no value is bootstrapped after a truncation.
        done = terminated | truncated
        infos: list[dict[str, Any]] = [{} for _ in done]
        for row in np.flatnonzero(done):
            infos[row]["terminal_observation"] = info["final_obs"][row]
        return observations, rewards, done, infos

    def close(self) -> None:
        self.env.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.env, attr_name)] * self.num_envs

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        setattr(self.env, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> Any:
        return [getattr(self.env, method_name)(*args, **kwargs)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs


def main() -> None:
    parser = argparse.ArgumentParser(description="Train PPO inside a world model.")
    parser.add_argument("world", help="The world model's folder or Hugging Face id.")
    parser.add_argument("--steps", type=int, default=40_000, help="Imagined steps to train for.")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    world = oneiro.make_env(args.world, num_envs=128, autoreset_mode="SameStep")
    env = VecMonitor(FromGymnasium(world))
    network = "MultiInputPolicy" if isinstance(env.observation_space, Dict) else "MlpPolicy"
    model = PPO(
        network,
        env,
        n_steps=16,
        batch_size=512,
        n_epochs=4,
        learning_rate=2e-3,
        policy_kwargs={"log_std_init": -1.0},
        seed=args.seed,
    )
    before, _ = evaluate_policy(model, env, EPISODES)
    model.learn(args.steps)
    after, _ = evaluate_policy(model, env, EPISODES)
    print(f"Imagined return over {EPISODES} episodes: {before:.2f} before, {after:.2f} after.")
    env.close()


if __name__ == "__main__":
    main()
