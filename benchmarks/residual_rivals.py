"""Two residuals without a world model, for `residual.py` to measure the method against.

They have its features, network, bound, exploration, rounds and number of episodes. Each records
with its own latest policy. Their settings are the best of those tried on the validation tasks.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.algorithms.residual import actor_critic, critic
from oneiro.algorithms.residual.optimise import Bursts, optimise
from oneiro.algorithms.residual.settings import AlgorithmSettings
from oneiro.core.interfaces import Observation, Scene
from oneiro.core.residual import residual_bound
from oneiro.envs.real import RealEnv
from oneiro.nn.actor import Actor
from oneiro.nn.ensemble import Ensemble
from oneiro.nn.image_encoder import ImageEncoder
from oneiro.nn.projection import Inputs, inputs_of
from oneiro.nn.sizes import LatentSize
from oneiro.pipeline.residual.settings import ResidualSettings
from oneiro.rollout.actors import Player, with_varied_noise
from oneiro.rollout.encoding import EncodedEpisodes
from oneiro.rollout.loop import roll_out
from oneiro.world_model.latent.config import LatentWorldConfig
from oneiro.world_model.latent.model import RESIDUAL_GAIN, LatentWorld
from oneiro.world_model.latent.transitions import FOLDS, FoldSampler, Transitions

SETTINGS, EXPLORATION = AlgorithmSettings(), ResidualSettings()
CLONING_STEPS, CLONING_RATE, CLONING_NOISE, Q_STEPS = 600, 1e-3, 0.3, 1000

Residual = Callable[[Inputs], Tensor]
Learner = Callable[[LatentWorld, Transitions, Actor], None]
"""Of the world it may use only the projection's layout and the discount: it is never fitted."""


def cloning_bursts(data: Transitions, actor: Actor) -> Bursts:
    loss = _imitation(data, actor, CLONING_NOISE)
    return optimise(loss, [(actor.parameters(), CLONING_RATE, 0.1)], CLONING_STEPS)


def clone_successes(world: LatentWorld, data: Transitions, actor: Actor) -> None:
    deque(cloning_bursts(data, actor))


def learn_q_function(world: LatentWorld, data: Transitions, actor: Actor) -> None:
    """The method's own actor, with an ensemble of Q-functions in place of imagination."""
    config, device = world.config, data.latents.device
    width = data.latents.shape[1] + data.residuals.shape[1]
    ensemble = Ensemble(FOLDS, width, config.size.hidden, 1).to(device)
    returns, sample = data.returns(config.discount), FoldSampler(data)
    imitation = _imitation(data, actor, actor_critic.INPUT_NOISE)

    def q(latents: Tensor, residuals: Tensor, frozen: bool = False) -> Tensor:
        return ensemble(torch.cat([latents, RESIDUAL_GAIN * residuals], dim=2), frozen)

    def loss() -> Tensor:
        rows = sample(SETTINGS.batch)
        with torch.no_grad():
            after = data.latents[(rows + 1).clamp(max=len(data) - 1)]
            later = q(after, world.clipped(after, actor(after))).sigmoid()
            target = data.events[rows] + (data.remaining[rows, None] > 0) * config.discount * later
        logits = q(_noisy(data.latents[rows], critic.INPUT_NOISE), data.residuals[rows])
        q_loss = F.binary_cross_entropy_with_logits(logits, (returns[rows] + target) / 2)

        rows = torch.randint(len(data), (SETTINGS.batch,), device=device)
        latents = _noisy(data.latents[rows], actor_critic.INPUT_NOISE)
        residuals = actor(latents)
        played = world.clipped(latents, _noisy(residuals, actor_critic.EXPLORATION))
        values = q(latents.expand(FOLDS, -1, -1), played.expand(FOLDS, -1, -1), True).sigmoid()
        worth = values.mean(dim=0) - actor_critic.PESSIMISM * (values.var(dim=0) + 1e-6).sqrt()
        pull = SETTINGS.penalty * residuals.square().mean() + SETTINGS.imitation * imitation()
        return q_loss + pull - worth.mean()

    groups = [
        (actor.parameters(), SETTINGS.learning_rate, actor_critic.ACTOR_WEIGHT_DECAY),
        (ensemble.parameters(), critic.LEARNING_RATE, critic.WEIGHT_DECAY),
    ]
    deque(optimise(loss, groups, Q_STEPS))


RIVALS: dict[str, Learner] = {"cloning": clone_successes, "q-function": learn_q_function}


def _imitation(data: Transitions, actor: Actor, noise: float) -> Callable[[], Tensor]:
    successes = data.outcomes[data.episodes, 0].nonzero()[:, 0]

    def loss() -> Tensor:
        rows = successes[torch.randint(len(successes), (SETTINGS.batch,), device=successes.device)]
        return F.mse_loss(actor(_noisy(data.latents[rows], noise)), data.residuals[rows])

    return loss


def _noisy(values: Tensor, deviation: float) -> Tensor:
    return values + deviation * torch.randn_like(values)


def _joined(parts: Sequence[EncodedEpisodes]) -> EncodedEpisodes:
    return EncodedEpisodes(
        Inputs(*map(torch.cat, zip(*(one.inputs for one in parts), strict=True))),
        {name: torch.cat([one.labels[name] for one in parts]) for name in parts[0].labels},
    )


@dataclass(frozen=True)
class Trial:
    """One base policy in one environment. Episodes stay in memory."""

    env: RealEnv
    base: Player
    encoder: ImageEncoder

    def improve(self, seeds: list[int], episodes: int) -> dict[str, Residual]:
        """One round for each seed. The rivals share the first, which only the base plays."""
        first = self.play(seeds[0], episodes, None, EXPLORATION.first_exploration)
        found = {}
        for name, learn in RIVALS.items():
            rounds = [first]
            for seed in seeds[1:]:
                residual = self._fit(learn, rounds)
                rounds.append(self.play(seed, episodes, residual, EXPLORATION.exploration))
            found[name] = self._fit(learn, rounds)
        return found

    def play(
        self, seed: int, episodes: int, residual: Residual | None, noise: float = 0.0
    ) -> EncodedEpisodes:
        scenes, batch = [Scene(seed, n) for n in range(episodes)], self.env.capacity or episodes
        batches = (scenes[first : first + batch] for first in range(0, episodes, batch))
        return _joined([self._play(some, residual, noise) for some in batches])

    def _play(
        self, scenes: list[Scene], residual: Residual | None, noise: float
    ) -> EncodedEpisodes:
        action = self.env.spec.action
        propose, bound = self.base.actor(self.env, scenes), residual_bound(action)
        inputs: list[Inputs] = []
        proposals: list[np.ndarray] = []

        @torch.no_grad()
        def act(seen: Observation[Any]) -> np.ndarray:
            proposals.append(proposal := propose(seen))
            features = self.encoder(torch.as_tensor(seen.frames))
            own = inputs_of(features, seen.state, proposal, seen.instructions)
            inputs.append(Inputs(*(part.cpu() for part in own)))
            added = residual(own).cpu().numpy()[:, None] if residual else 0
            return action.clip(proposal + added * bound * action.scale)

        generators = [np.random.default_rng(scene) for scene in scenes]
        noisy = with_varied_noise(act, action, noise * bound, 0, generators)
        calls = [
            (seen.rows, (actions - proposals[-1]).mean(axis=1), step.success.any(axis=1))
            for seen, actions, step in roll_out(self.env, self.env.reset(scenes), noisy)
        ]
        rows, added, success = (torch.tensor(np.concatenate(c)) for c in zip(*calls, strict=True))
        rows, order = rows.sort(stable=True)
        labels = {
            "residuals": added[order] / torch.tensor(bound * action.scale),
            "events": success[order, None].float(),
            "labelled": torch.ones(len(rows), 1, dtype=torch.bool),
            "remaining": torch.searchsorted(rows, rows, right=True) - 1 - torch.arange(len(rows)),
            "folds": (scenes[0].number + rows) % FOLDS,
            "tasks": 0 * rows,
            "datasets": 0 * rows,
        }
        columns = zip(*inputs, strict=True)
        return EncodedEpisodes(Inputs(*(torch.cat(column)[order] for column in columns)), labels)

    def successes(self, seed: int, episodes: int, residual: Residual | None) -> int:
        return int(self.play(seed, episodes, residual).labels["events"].sum())

    def _fit(self, learn: Learner, rounds: list[EncodedEpisodes]) -> Residual:
        encoded = _joined(rounds)
        spec, size = self.env.spec, LatentSize(self.encoder.vit.size, tasks=0)
        world = LatentWorld(LatentWorldConfig(spec, size, self.base.chunk, self.env.max_steps))
        projection = world.to(self.encoder.mean.device).projection
        projection.fit(encoded.inputs)
        data = encoded.transitions(projection)
        actor = Actor(projection.size, size.hidden, spec.action.size).to(data.latents.device)
        if data.outcomes.any():
            learn(world, data, actor)
        return lambda inputs: actor(projection(inputs)) * projection.free
