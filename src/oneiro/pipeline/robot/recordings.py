"""Looking at what a person has recorded and labelled so far. Nothing here writes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_json
from oneiro.data import layout
from oneiro.data.corpus import Corpus
from oneiro.data.dataset import Dataset
from oneiro.data.instructions import task_key
from oneiro.evaluation.comparison.datasets import watched_channels
from oneiro.robot.agenda import episode_count
from oneiro.robot.checks import same_make


def recorded_tasks(root: Path, known: Sequence[Path], state: bool) -> list[str]:
    """The `task_key` of each episode so far. They must be of the `known` datasets' robot."""
    if not (root / layout.INFO).is_file():
        if not root.exists():
            return []
        raise OneiroError(
            f"{root} has no {layout.INFO}, and lerobot records only into a folder that does not "
            "exist yet. Put the dataset's own top folder there, or move this one away."
        )
    if read_json(root / layout.INFO).get("total_episodes") == 0:
        return []
    try:
        *theirs, dataset = Corpus([*known, root], (), state).datasets
        _require_same_robot(dataset, theirs)
    except OneiroError as error:
        raise OneiroError(f"{error}\nNothing was changed. To record anew, move {root}.") from None
    return [task_key(episode.instruction) for episode in dataset.stream(range(len(dataset)), ())]


def missing_labels(root: Path, channels: Sequence[str] = ()) -> str | None:
    """What the episodes lack, if anything."""
    dataset = Dataset(root)
    if not dataset.has_success:
        labelled = dataset.labelled_outcomes
        first = min(set(range(len(dataset))) - labelled)
        return (
            f"{root} has no outcome for {len(dataset) - len(labelled)} of its {len(dataset)} "
            f"episodes, from episode {first} on."
        )
    watched = {name.casefold() for name in watched_channels(dataset)}
    if unwatched := [name for name in channels if name.casefold() not in watched]:
        return f"Not every episode of {root} was checked for {', '.join(unwatched)}."
    return None


def marked_channels(roots: Iterable[Path]) -> list[str]:
    """Those in which an episode has a violation, whether or not the recipe names them."""
    return [name for root in roots if episode_count(root) for name in Dataset(root).cost_channels]


def _require_same_robot(dataset: Dataset, theirs: Sequence[Dataset]) -> None:
    """Two makes of arm may have the same joints and cameras."""
    own = dataset.info.robot_type
    for other in theirs:
        if own and (known := other.info.robot_type) and not same_make(own, known):
            raise OneiroError(
                f"{dataset.root} was recorded on a {own!r:.80}, and {other.root} on a "
                f"{known!r:.80}. If they are one robot, give them the same robot_type in "
                f"{layout.INFO}."
            )
