"""Recording real episodes as a dataset."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_document
from oneiro.core.interfaces import Scene
from oneiro.core.interrupts import deferred_interrupt
from oneiro.core.migrations import with_assumptions_stated
from oneiro.core.monitor import SILENT, Monitor, report_success
from oneiro.core.records import to_plain
from oneiro.core.spec import ActionSpec
from oneiro.data import layout
from oneiro.data.dataset import Dataset
from oneiro.data.episode import Episode
from oneiro.data.flags import find_flags
from oneiro.data.media import has_video_support, require_video_support
from oneiro.data.writer import DatasetWriter
from oneiro.envs.kind import EnvKind
from oneiro.envs.real import RealEnv
from oneiro.rollout.actors import Player, open_player
from oneiro.rollout.lanes import Lanes
from oneiro.rollout.recording import CutShortError
from oneiro.rollout.scene_episodes import play_families
from oneiro.rollout.settings import NOISES, CollectSettings
from oneiro.runs.resume import check_output_folder, require_same

# Scenes that are played together and stored as one file. An interruption costs only these.
SCENES_PER_WORKER = 8
SCENES_PER_FILE = 16
# One core encodes a file, so large frames make for fewer scenes, or all would wait for the last.
PIXELS_PER_FILE = 2**24
# Such episodes take little memory, and their time goes on calling the policy.
SCENES_OBSERVED_AT_CALLS = 128
# How far a lane may get ahead of the oldest episode under way. Its frames wait in memory.
BATCHES_AHEAD = 4


def check_collection(kind: EnvKind, settings: CollectSettings) -> None:
    action = kind.spec.action
    for name in NOISES:
        if len(getattr(settings, name)) not in (1, action.size):
            raise OneiroError(
                f"{name} needs one number, or one for each of {', '.join(action.names)}."
            )
    if settings.detours and not kind.spec.cost_channels:
        raise OneiroError(
            f"--detours avoid violations, and {kind.name} reports none. Leave it out."
        )
    if settings.frames == "video":
        require_video_support("pass --frames png")


def collect(
    kind: EnvKind,
    settings: CollectSettings,
    out: Path,
    *,
    workers: int = 1,
    device: str = "auto",
    resume: bool = False,
    overwrite: bool = False,
    monitor: Monitor = SILENT,
) -> Dataset:
    kind = kind.with_training_layouts()
    spec = kind.spec.with_cameras(settings.cameras, kind.name)
    check_collection(kind, settings)
    monitor.warn_each(kind.warnings)
    video = settings.frames != "png" and has_video_support()
    check_output_folder(out, layout.ORIGIN, overwrite, resume)
    if overwrite:
        _require_unlabelled(out)
    player = open_player(settings.policy, kind, device, settings.chunk, settings.vla, monitor)
    if player.history > 1:  # It is also shown frames from between its calls.
        settings = replace(settings, observe="steps")

    # A resumed collection may ask for more episodes, and find its policy in another place.
    fixed = to_plain(settings) | {
        "policy": player.fingerprint,
        "frames": "video" if video else "png",
        "chunk": None if player.whole_chunk else settings.chunk,
    }
    del fixed["episodes"], fixed["limit"], fixed["observe"]
    fixed["versions"] = kind.versions
    origin = layout.Origin(
        kind.name, spec, kind.max_steps, fixed, settings.every(player.chunk),
        chunk=player.chunk if player.policy else None,
    )  # fmt: skip
    start, played = (0, 0) if overwrite else _done(out, origin)
    limit = settings.limit or settings.episodes * settings.episodes_per_scene

    workers = min(workers, settings.episodes)
    batch = SCENES_PER_FILE * -(-workers * SCENES_PER_WORKER // SCENES_PER_FILE)
    if settings.observe == "calls":
        batch = SCENES_OBSERVED_AT_CALLS
    cameras = (*spec.cameras, *player.cameras)
    with (
        closing(DatasetWriter(out, origin, video, workers, overwrite)) as writer,
        closing(RealEnv(kind, cameras, workers, monitor)) as env,
        monitor.task("collect", 1.0, max(start / settings.episodes, played / limit)) as progress,
        Lanes(env, player) as lanes,
    ):

        @deferred_interrupt()
        def store(families: list[list[Episode]]) -> None:
            for file in _in_files(families):
                episodes = [
                    replace(episode, frames=episode.frames[:, : len(spec.cameras)])
                    for family in file
                    for episode in family
                ]
                if not kind.built_in:
                    writer.cover(episodes)
                writer.append(episodes)

        successes: list[bool] = []
        unstored: list[list[Episode]] = []
        try:
            for families in _in_order(lanes, player, settings, batch, start, limit - played):
                start, played = start + len(families), played + sum(map(len, families))
                successes += [family[0].succeeded for family in families]
                unstored += families
                if len(unstored) >= lanes.count or _pixels(unstored) >= PIXELS_PER_FILE:
                    store(unstored)
                    unstored = []
                done = max(start / settings.episodes, played / limit)
                report_success(progress, done, successes)
        except CutShortError as error:
            # A dataset holds its scenes in order, each with all its replays.
            has_replays = settings.episodes_per_scene > 1
            whole = [] if has_replays else takewhile(error.finished.__contains__, count())
            families = [[error.finished[row]] for row in whole]
            store(unstored + families)
            raise OneiroError(
                f"{error}\n{played + len(families)} episodes are kept in {out}; "
                "continue with --resume."
            ) from None
        store(unstored)
    return Dataset(out)


def _in_order(
    lanes: Lanes, player: Player, settings: CollectSettings, batch: int, start: int, room: int
) -> Iterator[list[list[Episode]]]:
    """Each batch's families from scene `start` on, with at most `room` episodes in all."""
    most_pending, per_scene = 1 + BATCHES_AHEAD * (lanes.count - 1), settings.episodes_per_scene
    pending: deque[Callable[[], list[list[Episode]]]] = deque()
    while pending or (start < settings.episodes and room > 0):
        # Near the limit, only as many scenes as may all be replayed, so that none is wasted.
        affordable = room // per_scene if pending else max(1, room // per_scene)
        size = min(lanes.capacity or batch, affordable, settings.episodes - start)
        if size > 0 and len(pending) < most_pending:
            scenes = [Scene(settings.seed, number) for number in range(start, start + size)]
            pending.append(lanes.submit(play_families, player, scenes, settings, room))
            start, room = start + size, room - size * per_scene
        else:
            families = pending.popleft()()
            room += len(families) * per_scene - sum(map(len, families))
            yield families


def _in_files(families: list[list[Episode]]) -> Iterator[list[list[Episode]]]:
    """A video's pixels depend on its file's other episodes, so a larger batch is cut alike."""
    file: list[list[Episode]] = []
    for number, family in enumerate(families):
        if file and (number % SCENES_PER_FILE == 0 or _pixels([*file, family]) > PIXELS_PER_FILE):
            yield file
            file = []
        file.append(family)
    if file:
        yield file


def _pixels(families: list[list[Episode]]) -> int:
    return sum(episode.frames.size // 3 for family in families for episode in family)


def _require_unlabelled(out: Path) -> None:
    """Outcomes that a person gave the old episodes would pass for those of the new ones."""
    labels = find_flags(out) if out.is_dir() else None
    if labels or (labels := out / layout.LABELS).exists():
        raise OneiroError(
            f"{labels} labels the episodes that --overwrite would replace. Move it, or choose "
            "another --out."
        )


def _done(out: Path, origin: layout.Origin) -> tuple[int, int]:
    """The scenes that the dataset holds, and its episodes."""
    if not (out / layout.INFO).is_file():
        return 0, 0
    earlier = read_document(out / layout.ORIGIN, "dataset", layout.Origin)
    if isinstance(vla := earlier.settings.get("vla"), dict):
        vla = with_assumptions_stated(vla, origin.settings["vla"])
        earlier = replace(earlier, settings=earlier.settings | {"vla": vla})
    spec = replace(origin.spec, action=_as_stored(origin.spec.action, earlier.spec.action))
    stored, current = (
        to_plain(one) | {"versions": one.settings.get("versions", {})}
        for one in (earlier, replace(origin, spec=spec))
    )
    require_same(out, stored, current, may_change=("chunk", "settings.versions"))
    entries = Dataset(out).entries
    return sum(not entry.replay for entry in entries), len(entries)


def _as_stored(action: ActionSpec, stored: ActionSpec) -> ActionSpec:
    """Without the differences that are no sign of another robot."""
    if action.size != stored.size:
        return action
    return replace(
        action.covering(np.array([stored.low, stored.high])),
        kinds=stored.kinds if stored.assumed else action.kinds,
        assumed=stored.assumed,
        rest=stored.rest if action.rests_at_pose else action.rest,
        rests_at_pose=stored.rests_at_pose,
        controller=stored.controller and action.controller,
    )
