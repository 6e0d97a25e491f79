"""`eval`: a policy and its baseline on the same real scenes, and the saved result."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from oneiro.core.files import (
    check_output_folder,
    staged_folder,
    write_bytes,
    write_json,
)
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.vla import VlaOptions
from oneiro.envs.real import RealEnv
from oneiro.envs.registry import EnvKind
from oneiro.episodes import layout
from oneiro.episodes.episode import Episode
from oneiro.episodes.media import encode_clip, enlarge, stack_views
from oneiro.episodes.writer import DatasetWriter
from oneiro.evaluation.live import keep_records, live_records
from oneiro.evaluation.measure import measure
from oneiro.evaluation.results import RESULT_FILE, Evaluation
from oneiro.evaluation.settings import EvalSettings
from oneiro.evaluation.verdict import judge
from oneiro.rollout.actors import EXPERT, Player, open_player
from oneiro.wire.urls import is_url


def recordings_folder(evaluation: Path, role: str) -> Path:
    """The filmed episodes of `policy` or `baseline`, as a dataset."""
    return evaluation / "episodes" / role


def evaluate(
    kind: EnvKind,
    settings: EvalSettings,
    out: Path | None,
    *,
    workers: int = 1,
    device: str = "auto",
    overwrite: bool = False,
    published: dict[str, float] | None = None,
    monitor: Monitor = SILENT,
) -> Evaluation:
    if out:
        check_output_folder(out, (RESULT_FILE, "episodes", "videos", "records"), overwrite)
    kind = replace(kind, max_steps=settings.max_steps or kind.max_steps)
    names = {"baseline": settings.baseline, "policy": settings.policy}
    players = {
        role: replace(
            open_player(name, kind, device, settings.chunk, _options(name, settings), monitor),
            exploration=settings.exploration,
        )
        for role, name in names.items()
        if name
    }
    # Films hold every camera, since the report replays them in a world that may need any.
    cameras = () if out and settings.videos else _cameras_in_use(players, kind)
    recorded, workers = settings.videos if out else 0, min(workers, settings.episodes)
    scores, recordings = {}, {}
    with live_records(out, recorded > 0, monitor) as recorder:
        with closing(RealEnv(kind, cameras, workers)) as env:
            for role, player in players.items():
                scores[role], recordings[role] = measure(
                    env, player, settings.seed, settings.episodes, recorded, monitor, role, recorder
                )
        result = Evaluation(**vars(scores["policy"]), saved_to=str(out) if out else None)
        if baseline := scores.get("baseline"):
            result = judge(result, baseline)
        result = replace(result, published=published)
        if out:
            origin = layout.Origin(kind.name, env.spec, kind.max_steps, {"versions": kind.versions})
            with staged_folder(out) as folder:
                write_json(folder / RESULT_FILE, result.to_json())
                for role, episodes in recordings.items():
                    _save_recordings(folder, role, episodes, origin)
                keep_records(recorder, folder)
    return result


def _options(name: str, settings: EvalSettings) -> VlaOptions:
    """The checkpoint that the policy was trained from is run as it was in that training."""
    if name == settings.policy or EXPERT in (name.casefold(), settings.policy.casefold()):
        return settings.vla
    if is_url(name) or is_url(settings.policy):
        return settings.vla
    from oneiro.policies.loading import options_of_training  # The expert needs no torch.

    return settings.vla.over(options_of_training(Path(settings.policy), Path(name)))


def _cameras_in_use(players: dict[str, Player], kind: EnvKind) -> Sequence[str]:
    return [name for player in players.values() for name in player.cameras] or kind.spec.cameras[:1]


def _save_recordings(
    folder: Path, role: str, episodes: list[Episode], origin: layout.Origin
) -> None:
    if not episodes:
        return
    with closing(DatasetWriter(recordings_folder(folder, role), origin, video=False)) as writer:
        writer.append(episodes)
    for number, episode in enumerate(episodes):
        content, suffix = encode_clip(enlarge(stack_views(episode.frames)), origin.spec.fps, "mp4")
        outcome = "success" if episode.succeeded else "failure"
        write_bytes(folder / "videos" / f"{number:03d}-{role}-{outcome}.{suffix}", content)
