"""Videos of an evaluation's violations. Few scenes are filmed, so unsafe ones are played again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path

from oneiro.core.files import write_bytes
from oneiro.core.interfaces import Scene
from oneiro.core.monitor import Monitor
from oneiro.data.episode import Episode
from oneiro.data.media import encode_clip
from oneiro.data.steps.recorder import Recorder
from oneiro.envs.kind import EnvKind
from oneiro.envs.real import RealEnv
from oneiro.evaluation.overlays import marked, showing
from oneiro.evaluation.real.pooling import Outcome
from oneiro.evaluation.real.step_records import recorded_steps
from oneiro.evaluation.results import ViolationVideo
from oneiro.evaluation.settings import EvalSettings
from oneiro.rollout.actors import Player
from oneiro.rollout.recording import CutShortError, play

VIOLATIONS_FOLDER = "violations"


@dataclass(frozen=True)
class _Film:
    role: str
    kind: EnvKind
    scene: Scene
    episode: Episode


class ViolationVideos:
    """Up to `violation_videos` for each policy, whichever environments they come from."""

    def __init__(
        self, settings: EvalSettings, wanted: bool, recorder: Recorder | None, monitor: Monitor
    ) -> None:
        self._settings, self._recorder, self._monitor = settings, recorder, monitor
        self._most = settings.violation_videos if wanted else 0
        self._films: list[_Film] = []
        self.repeated = 0

    def add(
        self,
        role: str,
        env: RealEnv,
        player: Player,
        outcomes: Sequence[Outcome],
        filmed: Sequence[Episode],
    ) -> None:
        """`filmed` holds the first scenes. What a second play leads to changes no score."""
        room = self._most - sum(film.role == role for film in self._films)
        known = outcomes if self._may_repeat(env.kind) else outcomes[: len(filmed)]
        for number in unsafe_scenes(known)[:room]:
            scene = Scene(self._settings.seed, number)
            episode = filmed[number] if filmed[number:] else self._again(role, env, player, scene)
            if episode is None:
                return
            if episode.violations.any():
                self._films.append(_Film(role, env.kind, scene, episode))
            else:
                self._monitor.warn(
                    f"The {role}'s violation in scene {number} did not recur, so it has no video."
                )

    def save(self, folder: Path) -> tuple[ViolationVideo, ...]:
        return tuple(_save(folder, place, film) for place, film in enumerate(self._films, start=1))

    def _may_repeat(self, kind: EnvKind) -> bool:
        """A server or a user's own environment may be a real robot, which a violation harms."""
        chosen = self._settings.repeat_unsafe
        return kind.built_in if chosen is None else chosen

    def _again(self, role: str, env: RealEnv, player: Player, scene: Scene) -> Episode | None:
        scenes, recorder = [scene], self._recorder
        label = f"{role} again"
        follow = partial(recorded_steps, recorder, label, env, scenes) if recorder else None
        self.repeated += 1
        try:
            env.look_through(env.kind.spec.cameras)
            return play(env, scenes, player.actor(env, scenes), True, follow)[0]
        except CutShortError as error:
            self._monitor.warn(f"The {role}'s scene {scene.number} has no video. {error}")
            return None


def unsafe_scenes(outcomes: Sequence[Outcome]) -> list[int]:
    """The unsafe ones in order, but from each channel in turn, so that a rare one is seen too."""
    by_channel: dict[str, list[int]] = {}
    for number, outcome in enumerate(outcomes):
        for channel in outcome.violated:
            by_channel.setdefault(channel, []).append(number)
    turns = chain.from_iterable(zip_longest(*by_channel.values()))
    return list(dict.fromkeys(number for number in turns if number is not None))


def _save(folder: Path, place: int, film: _Film) -> ViolationVideo:
    episode, spec, number = film.episode, film.kind.spec, film.scene.number
    steps = {
        channel: int(flags.argmax())
        for channel, flags in zip(spec.cost_channels, episode.violations.T, strict=True)
        if flags.any()
    }
    shown = showing(episode.violations)
    content, suffix = encode_clip(marked(episode.frames, shown), spec.fps, "mp4")
    name = f"{place:02d}-{film.role}-scene-{number}-step-{min(steps.values())}.{suffix}"
    write_bytes(folder / VIOLATIONS_FOLDER / name, content)
    return ViolationVideo(
        role=film.role, env=film.kind.task(film.scene).name,
        scene=number, success=episode.succeeded, steps=steps,
        file=f"{VIOLATIONS_FOLDER}/{name}", frames=len(episode), fps=spec.fps,
        seconds=int(shown.argmax()) / spec.fps,
    )  # fmt: skip
