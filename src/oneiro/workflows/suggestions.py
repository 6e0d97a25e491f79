"""The outcomes that a reward model suggests for recorded episodes. They are model-labelled.

They are never stored, and only the labelling page is given them. Whatever measures a policy lies
in a lower layer, and cannot import this. Only a person's key makes a label of one.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch

from oneiro.backend.device import fast_dtype
from oneiro.core.hub import local_folder
from oneiro.core.residual import is_latent_world
from oneiro.core.spec import require_compatible
from oneiro.data.corpus import Corpus
from oneiro.data.episode import Episode
from oneiro.data.label_changes import Outcome
from oneiro.nn.projection import inputs_of
from oneiro.report.labelling.server import Suggestions
from oneiro.world_model.latent.config import read_latent_config
from oneiro.world_model.latent.folder import FittedWorld, load_latent_world
from oneiro.world_model.latent.transitions import FOLDS
from oneiro.world_model.video.codecs.clips import window_frames
from oneiro.world_model.video.config import CHUNK
from oneiro.world_model.video.loading import load_world, read_world_config
from oneiro.world_model.video.model import World
from oneiro.world_model.video.success import lasting_success

FAILURE = Outcome(success=False)


class Suggester:
    """Refuses a world model of another robot before any weights are loaded."""

    _suggest: Callable[[Episode], Outcome | None]

    def __init__(self, world: Path, dataset: Path, device: torch.device) -> None:
        folder, named = local_folder(world), f"The world model {world}"
        if is_latent_world(folder):
            config = read_latent_config(folder)
            spec, self._every = config.spec, config.chunk
            self._corpus = Corpus([dataset], spec.cameras, bool(spec.state), config.chunk)
            require_compatible(spec, named, self._corpus.spec, self._corpus)
            self._suggest = partial(_latent_outcome, load_latent_world(folder, device))
        else:
            self._corpus = Corpus.of_world([dataset], read_world_config(folder).spec, named)
            self._every = 1
            self._suggest = partial(_video_outcome, load_world(folder, device, fast_dtype(device)))

    def outcome(self, number: int) -> Outcome | None:
        """None for a task that the model has not learned."""
        corpus = self._corpus
        steps = {number: range(0, corpus.entries[number].length, self._every)}
        (episode,) = corpus.stream([number], steps=steps)
        with torch.no_grad():
            outcome = self._suggest(episode)
        if outcome is None or outcome.success_frame is None:
            return outcome
        stride = corpus.spec.frame_stride // corpus.datasets[0].spec.frame_stride
        last = corpus.listed_entries[number].length - 1
        return Outcome(True, min(outcome.success_frame * stride, last) or None)


@contextmanager
def suggesting(suggester: Suggester, numbers: Sequence[int]) -> Iterator[Suggestions]:
    """Works through these episodes on a thread, so that labelling can begin at once."""
    suggestions, stopping = Suggestions(waiting=len(numbers)), threading.Event()

    def work() -> None:
        for number in numbers:
            if stopping.is_set():
                return
            try:
                if outcome := suggester.outcome(number):
                    suggestions.outcomes[number] = outcome
            except Exception as error:  # A person can label without it, so the page stays up.
                suggestions.failure = f"Episode {number} has no suggestion. {error}"
            suggestions.waiting -= 1

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield suggestions
    finally:
        stopping.set()
        thread.join()


def _latent_outcome(world: FittedWorld, episode: Episode) -> Outcome | None:
    """The actions that ran stand for the proposal, with no residual, so no policy is needed."""
    model, config = world.model, world.model.config
    if config.task_of(episode.instruction) < 0:
        return None
    frames = torch.tensor(episode.frames)  # Only each call's was decoded.
    calls, size = len(frames), config.spec.action.size
    actions = config.spec.action.pad(episode.actions, calls * config.chunk).reshape(calls, -1, size)
    state = episode.states[:: config.chunk] if config.spec.state else None
    inputs = inputs_of(world.encoder(frames), state, actions, [episode.instruction] * calls)
    latents = model.projection(inputs).expand(FOLDS, -1, -1)  # [M, calls, Z]
    logits = model(latents, latents.new_zeros(FOLDS, calls, size))[1][..., 0]
    succeeds = logits.sigmoid().mean(dim=0) > 0.5
    if not succeeds.any():
        return FAILURE
    return Outcome(True, (int(succeeds.nonzero()[0]) + 1) * config.chunk)


def _video_outcome(world: World, episode: Episode) -> Outcome:
    """By the rule that scores an imagined episode."""
    tasks, scores = world.reward_model.tasks([episode.instruction], world.device), []
    for window in window_frames(np.arange(0, len(episode), CHUNK), len(episode)):
        frames = torch.tensor(episode.frames[window], device=world.device)[None]
        scores.append(world.success(world.encode(frames), frames[:, -CHUNK:], tasks))
    probabilities, rule = torch.cat(scores, dim=1), world.config.success  # [1, T], from frame 1
    if probabilities.shape[1] < rule.frames:
        return FAILURE
    lasts = lasting_success(probabilities, rule)[0]
    return Outcome(True, int(lasts.nonzero()[0]) + 1) if lasts.any() else FAILURE
