"""One rank's world model and policy, which take turns on the device if its memory is short."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from oneiro.algorithms.grpo.experience import Experience, gather_experience
from oneiro.algorithms.grpo.forecast import MemoryPlan, trains_whole
from oneiro.algorithms.grpo.plan import Plan
from oneiro.algorithms.grpo.settings import TrainSettings
from oneiro.algorithms.grpo.update import Grpo
from oneiro.backend.device import fast_dtype, synchronize
from oneiro.backend.noise import Place, derive_seed
from oneiro.backend.offload import Parkable
from oneiro.backend.recompute import Layers
from oneiro.core.interfaces import Observation, Step
from oneiro.data.starts import StartBatch
from oneiro.integrations.codeworld.rules import CodeWorldEnv
from oneiro.integrations.wovr.reference import ReferenceEnv
from oneiro.policies.base import TrainablePolicy
from oneiro.training.parallel import Alone, Replicated, Sharded
from oneiro.training.ranks import Ranks
from oneiro.world_model.video.env import ImaginedEnv
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.loading import load_world


class Worker:
    """It is itself the environment, so that it can fetch the world model for each call."""

    def __init__(
        self,
        env: ImaginedEnv,
        load_policy: Callable[[], TrainablePolicy],
        settings: TrainSettings,
        memory: MemoryPlan,
        ranks: Ranks,
    ) -> None:
        self._env, self.spec, self.max_steps = env, env.spec, env.max_steps
        self._settings, self._memory, self.ranks = settings, memory, ranks
        self._world = Parkable(env.weights if memory.offload != "never" else ())
        self._world.park()
        self.policy = policy = load_policy()
        _prepare(policy, settings, memory)
        self._parallel = _parallel(policy, settings, memory, ranks)
        self.grpo = Grpo(policy, settings.grpo, self._parallel, ranks, memory.micro_batch)
        frozen = [weight for weight in policy.parameters() if not weight.requires_grad]
        self._frozen = Parkable(frozen if memory.offload == "always" and not memory.sharded else ())
        self.world_seconds = 0.0

    @contextmanager
    def acting(self) -> Iterator[None]:
        """Around any use of the policy or world model but the update. All ranks must enter it."""
        self._release_memory()
        if self._memory.offload == "update":
            self._world.fetch()
        with self._parallel.acting():
            yield
        self._world.park()
        self._release_memory()

    def reset(
        self, starts: StartBatch, group_size: int = 1, seed: int = 0, place: Place | None = None
    ) -> Observation[Tensor]:
        with self._worlds_turn():
            return self._env.reset(starts, group_size, seed, place)

    def step(self, actions: Tensor) -> Step[Tensor]:
        with self._worlds_turn():
            return self._env.step(actions)

    def roll_out(
        self, take: Callable[[np.ndarray], StartBatch], chosen: np.ndarray, steps: int, seed: int
    ) -> Experience:
        """This rank's share of the groups that begin at the `chosen` initial states."""
        grpo, share = self._settings.grpo, self.ranks.share(len(chosen))
        # A rank with no share would only wait. A group to discard gives it something to pass on.
        groups = share or range(1)
        place = Place(groups.start * grpo.group_size, len(chosen) * grpo.group_size)
        self.policy.begin_rollouts(self._memory.cache_bytes)
        self.world_seconds = 0.0
        with self.acting():
            starts = take(chosen[groups.start : groups.stop])
            experience = gather_experience(self.policy, self, starts, grpo, steps, seed, place)
        by_group = self._env.world.config.counted_channels(starts.tasks)
        counted = experience.counted.new_tensor(by_group.repeat(grpo.group_size, axis=0))
        synchronize(self.ranks.device)
        return replace(experience, counted=counted, discarded=not share)

    @contextmanager
    def _worlds_turn(self) -> Iterator[None]:
        swapping = self._memory.offload == "always"
        synchronize(self.ranks.device)
        began = time.monotonic()
        if swapping:
            self._frozen.park()
            self._world.fetch()
        yield
        if swapping:
            self._world.park()
            self._frozen.fetch()
        self.world_seconds += time.monotonic() - began

    def _release_memory(self) -> None:
        """The phases use blocks of other sizes, which would otherwise all stay reserved."""
        footprint = self.policy.footprint
        if footprint and footprint.is_large and self.ranks.device.type == "cuda":
            torch.cuda.empty_cache()


def open_worker(plan: Plan, ranks: Ranks) -> Worker:
    def load_policy() -> TrainablePolicy:
        policy = plan.policy.load(ranks.device, trains_whole(plan.policy.footprint, plan.settings))
        policy.config = replace(policy.config, seen_scenes=plan.seen_scenes)
        return policy

    return Worker(_open_env(plan, ranks.device), load_policy, plan.settings, plan.memory, ranks)


def _open_env(plan: Plan, device: torch.device) -> ImaginedEnv:
    settings, graphs = plan.settings, plan.memory.offload == "never"
    world = load_world(plan.world, device, fast_dtype(device), settings.sampling_steps)
    imagination = Imagination(world, reference=settings.reference, fp8=settings.fp8, graphs=graphs)
    if settings.reference:
        return ReferenceEnv(imagination, settings.horizon)
    if settings.safety.rule == "codeworld":
        return CodeWorldEnv(imagination, settings.horizon)
    return ImaginedEnv(imagination, plan.rule, settings.horizon)


def _prepare(policy: TrainablePolicy, settings: TrainSettings, memory: MemoryPlan) -> None:
    torch.manual_seed(derive_seed(settings.seed, "adapters"))
    policy.select_trainable(settings.adapter_rank)
    policy.recompute(memory.recompute)
    policy.shared_noise = settings.grpo.shared_noise
    if not settings.grpo.train_vision:
        policy.freeze_vision()


def _parallel(
    policy: TrainablePolicy, settings: TrainSettings, memory: MemoryPlan, ranks: Ranks
) -> Alone:
    if ranks.count == 1:
        return Alone(policy.log_prob)
    if not memory.sharded:
        return Replicated(policy.log_prob, policy)
    stacks = [part for part in policy.trained_module.modules() if isinstance(part, Layers)]
    dtype = fast_dtype(ranks.device) if trains_whole(policy.footprint, settings) else torch.float32
    blocks = [block for stack in stacks for block in stack]
    return Sharded(policy.log_prob, policy.trained_module, blocks, ranks, dtype)
