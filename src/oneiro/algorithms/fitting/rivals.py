"""Under which other instructions a task's success is a failure.

Words cannot say: one changed word may name another task, or the same one. So two instructions are
rivals unless their successes look alike.
"""

from __future__ import annotations

from itertools import combinations
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.algorithms.fitting.latents import LatentStore

# With fewer, a reward model would memorise a task's episodes, and comparing them would say little.
FEWEST_SUCCESSES, MOST_COMPARED = 5, 64
# How often a success must look more like its own task's than one of the other task does.
LEAST_SEPARATION = 0.75
RIDGE = 0.1


class Rivals(NamedTuple):
    texts: Tensor  # [T, TEXT_FEATURES]
    opposed: Tensor  # [T, T] whether a success of the row's task fails the column's

    def draw(self, text: Tensor) -> tuple[Tensor, Tensor]:
        """For [B, TEXT_FEATURES] a rival of each, and [B] whether it has any."""
        own = (self.texts.square().sum(dim=1) - 2 * text @ self.texts.T).argmin(dim=1)
        opposed = self.opposed[own]
        chosen = (opposed + torch.rand(opposed.shape, device=text.device)).argmax(dim=1)
        return self.texts[chosen], opposed.any(dim=1)


def find_rivals(store: LatentStore) -> Rivals | None:
    """None where no task has one. It draws nothing at random."""
    texts, task_of = store.text.unique(dim=0, return_inverse=True)
    if len(texts) == 1:
        return None
    named = texts.any(dim=1)  # An episode with no instruction may be of any task.
    successes = torch.bincount(task_of[store.succeeded], minlength=len(texts))
    known = named & (successes >= FEWEST_SUCCESSES)
    opposed = (known[:, None] & named).fill_diagonal_(False)
    appearances = {
        task: _appearance(store, (store.succeeded & (task_of == task)).nonzero().flatten())
        for task in known.nonzero().flatten().tolist()
    }
    for first, second in combinations(appearances, 2):
        if max(map(separation, appearances[first], appearances[second])) < LEAST_SEPARATION:
            opposed[first, second] = opposed[second, first] = False
    return Rivals(texts, opposed) if opposed.any() else None


def _appearance(store: LatentStore, episodes: Tensor) -> list[Tensor]:
    """Each [N, features]: how successes end, what changed, and that wherever it happened."""
    episodes = episodes[:: -(-len(episodes) // MOST_COMPARED)]
    last = (store.lengths[episodes] - 1) // store.stride * store.stride
    begun, ended = (store.windows(episodes, s).latents[:, :, 1] for s in (0 * last, last))
    change = (ended - begun).abs()  # [N, C, h, w]
    return [view.flatten(1).half() for view in (ended, change, change.amax(dim=(2, 3)))]


def separation(first: Tensor, second: Tensor) -> float:
    """From two sets of [N, features], the area under the ROC curve: 0.5 if they are alike.

    Each row is scored by a kernel ridge regression that was fitted to all the others.
    """
    rows = torch.cat([first, second]).float()
    distances = torch.cdist(rows, rows).square().double().cpu()
    kernel = torch.exp(-distances / distances.mean().clamp(min=1e-12))
    targets = F.pad(torch.full((len(first),), len(second)), (0, len(second)), value=-len(first))
    inverse = torch.linalg.inv(kernel + RIDGE * torch.eye(len(rows)))
    scores = targets - inverse @ targets.double() / inverse.diagonal()
    return float((scores[: len(first), None] > scores[len(first) :]).double().mean())
