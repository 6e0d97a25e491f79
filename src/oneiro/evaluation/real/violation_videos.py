"""Videos of an evaluation's violations. Few scenes are filmed, so unsafe ones are played again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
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
from oneiro.evaluation.real.step_records import film
from oneiro.evaluation.results import ViolationVideo
from oneiro.evaluation.settings import EvalSettings
from oneiro.rollout.actors import Player
from oneiro.rollout.recording import CutShortError

VIOLATIONS_FOLDER = "violations"


@dataclass(frozen=True)
class _Violation:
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
        self._violations: list[_Violation] = []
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
        room = self._most - sum(one.role == role for one in self._violations)
        # A server or a user's own environment may be a real robot, which a violation harms.
        chosen = self._settings.repeat_unsafe
        may_repeat = env.kind.built_in if chosen is None else chosen
        known = outcomes if may_repeat else outcomes[: len(filmed)]
        for number in unsafe_scenes(known)[:room]:
            scene = Scene(self._settings.seed, number)
            if number < len(filmed):
                episode = filmed[number]
            else:
                self.repeated += 1
                try:
                    (episode,) = film(env, player, [scene], self._recorder, f"{role} again")
                except CutShortError as error:
                    self._monitor.warn(f"The {role}'s scene {number} has no video. {error}")
                    return
            if episode.violations.any():
                self._violations.append(_Violation(role, env.kind, scene, episode))
            else:
                self._monitor.warn(
                    f"The {role}'s violation in scene {number} did not recur, so it has no video."
                )

    def save(self, folder: Path) -> tuple[ViolationVideo, ...]:
        numbered = enumerate(self._violations, start=1)
        return tuple(_save(folder, place, violation) for place, violation in numbered)


def unsafe_scenes(outcomes: Sequence[Outcome]) -> list[int]:
    """The unsafe ones in order, but from each channel in turn, so that a rare one is seen too."""
    by_channel: dict[str, list[int]] = {}
    for number, outcome in enumerate(outcomes):
        for channel in outcome.violated:
            by_channel.setdefault(channel, []).append(number)
    turns = chain.from_iterable(zip_longest(*by_channel.values()))
    return list(dict.fromkeys(number for number in turns if number is not None))


def _save(folder: Path, place: int, violation: _Violation) -> ViolationVideo:
    episode, spec, number = violation.episode, violation.kind.spec, violation.scene.number
    steps = {
        channel: int(flags.argmax())
        for channel, flags in zip(spec.cost_channels, episode.violations.T, strict=True)
        if flags.any()
    }
    shown = showing(episode.violations)
    content, suffix = encode_clip(marked(episode.frames, shown), spec.fps, "mp4")
    name = f"{place:02d}-{violation.role}-scene-{number}-step-{min(steps.values())}.{suffix}"
    write_bytes(folder / VIOLATIONS_FOLDER / name, content)
    return ViolationVideo(
        role=violation.role, env=violation.kind.task(violation.scene).name,
        scene=number, success=episode.succeeded, steps=steps,
        file=f"{VIOLATIONS_FOLDER}/{name}", frames=len(episode), fps=spec.fps,
        seconds=int(shown.argmax()) / spec.fps,
    )  # fmt: skip
