"""Showing recorded frames to the image encoder and the base policy, to make transitions of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation, Policy, Scene
from oneiro.core.interrupts import stop_if_asked
from oneiro.core.monitor import SILENT, Monitor
from oneiro.data.corpus import Corpus
from oneiro.data.dataset import Dataset
from oneiro.data.episode import Episode, episode_hash
from oneiro.data.recorded_proposals import read_proposals
from oneiro.nn.image_encoder import ImageEncoder, feature_size
from oneiro.nn.projection import InputRows, Inputs, Projection, inputs_of
from oneiro.policies.acting import episode_actor
from oneiro.policies.frozen import FrozenPolicy
from oneiro.world_model.latent.config import LatentWorldConfig
from oneiro.world_model.latent.feature_cache import CachedValues
from oneiro.world_model.latent.transitions import FOLDS, Transitions

MAX_FEATURE_BYTES = 8 * 2**30
EPISODES_PER_BATCH, PIXELS_PER_BATCH = 64, 2**26
ROWS_PER_PROJECTION = 1024
# In units of the bound. Further departures, as in demonstrations, would swamp the other inputs.
MOST_RESIDUAL = 3.0


def require_history_in(datasets: Iterable[Dataset], base: FrozenPolicy) -> None:
    for dataset in datasets:
        if base.history > 1 and dataset.observed_every > 1:
            raise OneiroError(
                f"{base.title} reads {base.history} consecutive steps, but {dataset.root} holds a "
                f"new frame only every {dataset.observed_every}. Record with `oneiro collect "
                "--observe steps`."
            )


@dataclass(frozen=True)
class StoredInputs:
    """The image features stay in their cache, so that memory does not grow with the episodes."""

    features: CachedValues
    places: Tensor
    """[N, 2] each row's episode and call"""
    others: Inputs
    """With no features."""

    @property
    def proposal(self) -> Tensor:
        return self.others.proposal

    def rows(self, chosen: Tensor, device: torch.device) -> Inputs:
        episodes, calls = self.places[chosen].unbind(1)
        first = self.features.found[int(episodes[0])]
        features = first.new_empty(len(chosen), *first.shape[1:])
        for number in episodes.unique().tolist():
            own = episodes == number
            features[own] = self.features.read(number)[calls[own]]
        return self.others.rows(chosen, device)._replace(features=features.to(device))


@dataclass(frozen=True)
class EncodedEpisodes:
    inputs: InputRows
    labels: dict[str, Tensor]
    """Every field of `Transitions` but the latent states."""

    def transitions(self, projection: Projection) -> Transitions:
        device, rows = projection.state_mean.device, torch.arange(len(self.inputs.proposal))
        parts = (self.inputs.rows(part, device) for part in rows.split(ROWS_PER_PROJECTION))
        labels = {name: values.to(device) for name, values in self.labels.items()}
        return Transitions(torch.cat([projection(part) for part in parts]), **labels)


@dataclass(frozen=True)
class EpisodeEncoder:
    corpus: Corpus
    config: LatentWorldConfig
    encoder: ImageEncoder
    base: FrozenPolicy | None
    cache: Path | None = None
    monitor: Monitor = SILENT
    workers: int = 1

    def encode(self, numbers: Sequence[int]) -> EncodedEpisodes:
        self._require_room(numbers)
        if self.base:
            require_history_in(self.corpus.datasets, self.base)
        episodes = dict(zip(numbers, self.corpus.stream(numbers, frames=False), strict=True))
        features, proposals = self._features_and_proposals(episodes)
        scenes: dict[object, int] = {}
        inputs, labels, places = [], [], []
        for number, episode in episodes.items():
            calls = self._calls(episode)
            state = episode.states[:: self.config.chunk][:calls] if self.config.spec.state else None
            proposal = proposals.found[number][:calls].numpy()
            instructions = [episode.instruction] * calls
            inputs.append(inputs_of(torch.empty(calls, 0), state, proposal, instructions))
            places += [(number, call) for call in range(calls)]
            # Replays of one scene share a fold, or each would give the others away.
            place = scenes.setdefault(episode.scene or episode_hash(episode), len(scenes))
            labels.append(self._labels(number, episode, proposal, place % FOLDS))
        others = Inputs(*map(torch.cat, zip(*inputs, strict=True)))
        return EncodedEpisodes(
            StoredInputs(features, torch.tensor(places), others),
            {name: torch.cat([own[name] for own in labels]) for name in labels[0]},
        )

    def _require_room(self, numbers: Sequence[int]) -> None:
        config = self.config
        rows = sum(-(-self.corpus.entries[number].length // config.chunk) for number in numbers)
        size = 2 * rows * len(config.spec.cameras) * feature_size(config.size.encoder)
        if size > MAX_FEATURE_BYTES:
            raise OneiroError(
                f"The image features of {self.corpus} would take {size / 2**30:.0f} GiB, and the "
                f"limit is {MAX_FEATURE_BYTES >> 30}. Use fewer episodes or fewer --cameras."
            )

    def _calls(self, episode: Episode) -> int:
        """Up to the one that first succeeds."""
        return -(-episode.steps_until_success // self.config.chunk)

    def _features_and_proposals(
        self, episodes: dict[int, Episode]
    ) -> tuple[CachedValues, CachedValues]:
        """Each episode's [calls, V, F] features and [calls, K, D] proposals."""
        config = self.config
        frames = {
            number: (episode_hash(episode), self.corpus.stored_as(number), config.chunk)
            for number, episode in episodes.items()
        }
        seen_by = self.encoder.fingerprint, config.size.filmed, config.spec.cameras
        features = CachedValues(self.cache, frames, seen_by)
        asked = {n: (frames[n], episodes[n].instruction, episodes[n].scene) for n in episodes}
        proposals = CachedValues(self.cache, asked, (self.base and self.base.record, config.spec))
        proposals.found |= self._recorded_proposals(episodes)

        missing = [n for n in episodes if n not in features.found or n not in proposals.found]
        steps = {number: self._shown_steps(episodes[number]) for number in missing}
        read = self.corpus.stream(missing, workers=self.workers, steps=steps)
        stream = zip(missing, read, strict=True)
        affordable = PIXELS_PER_BATCH // (config.horizon * self._history * config.spec.pixels)
        together, done = min(EPISODES_PER_BATCH, max(1, affordable)), len(episodes) - len(missing)
        with self.monitor.task("encode", len(episodes), done) as progress:
            while batch := dict(islice(stream, together)):
                stop_if_asked()
                features.fill(batch, self._features)
                proposals.fill(batch, self._proposals)
                progress(done := done + len(batch))
        return features, proposals

    @property
    def _history(self) -> int:
        return self.base.history if self.base else 1

    def _shown_steps(self, episode: Episode) -> list[int]:
        """Those whose frames are decoded: each call's, and the earlier ones that the base reads."""
        calls = range(0, len(episode), self.config.chunk)
        return sorted({max(0, step - back) for step in calls for back in range(self._history)})

    def _recorded_proposals(self, episodes: dict[int, Episode]) -> dict[int, Tensor]:
        if self.base is None:
            return {}
        corpus, recorded = self.corpus, {}
        for number in episodes:
            dataset, own = corpus.dataset_of(number), corpus.entries[number].number
            chunks = read_proposals(dataset, own, self.base.fingerprint, self.config.chunk)
            if chunks is not None:
                recorded[number] = torch.from_numpy(chunks)
        return recorded

    def _features(self, episodes: dict[int, Episode]) -> Sequence[Tensor]:
        frames = [
            episode.frames[np.array(self._shown_steps(episode)) % self.config.chunk == 0]
            for episode in episodes.values()
        ]
        features = self.encoder(torch.from_numpy(np.concatenate(frames))).cpu()
        return features.split([len(own) for own in frames])

    def _proposals(self, episodes: dict[int, Episode]) -> Sequence[Tensor]:
        """The base meets each episode's frames in order, and with that scene's noise."""
        spec, chunk, given = self.config.spec, self.config.chunk, list(episodes.values())
        if self.base is None:
            padded = (spec.action.pad(e.actions, len(e.frames) * chunk) for e in given)
            return [torch.from_numpy(actions).unflatten(0, (-1, chunk)) for actions in padded]
        scenes = [episode.scene or Scene(0, number) for number, episode in episodes.items()]
        propose = episode_actor(self._policy, scenes, chunk)
        proposals = [torch.zeros(-(-len(e) // chunk), chunk, spec.action.size) for e in given]
        shown = self._shown_steps(max(given, key=len))  # A shorter episode has the first of these.

        def observed(rows: list[int], step: int) -> Observation[np.ndarray]:
            return Observation(
                np.array(rows),
                np.stack([given[row].frames[shown.index(step)] for row in rows]),
                np.stack([given[row].states[step] for row in rows]) if spec.state else None,
                tuple(given[row].instruction for row in rows),
            )

        for call in range(max(map(len, proposals))):
            rows = [row for row, own in enumerate(proposals) if call < len(own)]
            steps = range(call * chunk + 1)[-self._history :]
            *earlier, latest = (observed(rows, step) for step in steps)
            observation = replace(latest, earlier=tuple(earlier))
            chunks = propose(observation.narrowed(spec, self.base.spec))
            if not np.isfinite(chunks).all():
                raise OneiroError(
                    f"{self.base.title} gave a NaN or infinite action for a recorded frame of "
                    f"{self.corpus}. Check that it is a policy for that robot."
                )
            for row, actions in zip(rows, chunks, strict=True):
                proposals[row][call] = torch.tensor(actions)
        return proposals

    @cached_property
    def _policy(self) -> Policy:
        assert self.base is not None
        return self.base.load(str(self.encoder.mean.device))

    def _labels(
        self, number: int, episode: Episode, proposal: np.ndarray, fold: int
    ) -> dict[str, Tensor]:
        config, action, calls = self.config, self.config.spec.action, len(proposal)
        steps, firsts = min(len(episode), calls * config.chunk), config.chunk * np.arange(calls)
        dataset, channels = self.corpus.dataset_of(number), config.spec.cost_channels
        # A recording's range is wider than the env's own where that took more than it declared.
        run = (dataset.spec.action if dataset.origin else action).clip(proposal)
        added = episode.actions[:steps] - run.reshape(-1, action.size)[:steps]
        mean = np.add.reduceat(added, firsts) / np.diff(firsts, append=steps)[:, None]
        residuals = mean / (config.bound * action.scale)

        # An episode says nothing of the channels that it was not watched for.
        flags = dict(zip(self.corpus.watched_in(number), episode.violations.T, strict=True))
        columns = [flags.get(name, np.zeros(len(episode), bool)) for name in channels]
        known = [name in flags for name in channels]
        if channels:
            columns, known = [np.any(columns, axis=0), *columns], [all(known), *known]
        events = np.logical_or.reduceat(np.stack([episode.success, *columns], 1)[:steps], firsts)

        return {
            "residuals": torch.tensor(residuals).float().clamp(-MOST_RESIDUAL, MOST_RESIDUAL),
            "events": torch.tensor(events).float(),
            "labelled": torch.tensor([True, *known]).expand(calls, -1),
            "remaining": torch.arange(calls).flip(0),
            "folds": torch.full((calls,), fold),
            "tasks": torch.full((calls,), config.task_of(episode.instruction)),
            "datasets": torch.full((calls,), self.corpus.datasets.index(dataset)),
        }
