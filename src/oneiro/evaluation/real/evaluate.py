"""`eval`: a policy and its baseline on the same real scenes, and the saved result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_json, staged_folder, write_bytes, write_json
from oneiro.core.migrations import hashed_vla_options
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.records import to_plain
from oneiro.core.vla import VlaOptions
from oneiro.data import layout
from oneiro.data.episode import Episode
from oneiro.data.media import encode_clip
from oneiro.data.writer import DatasetWriter
from oneiro.envs.kind import EnvKind
from oneiro.envs.real import RealEnv
from oneiro.evaluation.comparison.safety import check_budgets, measurable_budgets
from oneiro.evaluation.comparison.verdict import with_verdict
from oneiro.evaluation.overlays import marked, showing
from oneiro.evaluation.real.journal import Journal
from oneiro.evaluation.real.measure import play_scenes
from oneiro.evaluation.real.pooling import Outcome, pool, protocol_of
from oneiro.evaluation.real.preflight import preflight
from oneiro.evaluation.real.step_records import keep_records, live_records
from oneiro.evaluation.real.violation_videos import ViolationVideos
from oneiro.evaluation.results import RESULT_FILE, Evaluation, read_evaluation
from oneiro.evaluation.settings import EvalSettings
from oneiro.rollout.actors import Player, is_scripted, open_player
from oneiro.runs.resume import check_output_folder, require_same
from oneiro.wire.urls import is_url

REQUEST_FILE = "request.json"


def recordings_folder(evaluation: Path, role: str) -> Path:
    """The filmed episodes of `policy` or `baseline`, as a dataset."""
    return evaluation / "episodes" / role


def evaluate(
    envs: EnvKind | Sequence[EnvKind],
    settings: EvalSettings,
    out: Path | None,
    *,
    workers: int = 1,
    device: str = "auto",
    overwrite: bool = False,
    resume: bool = False,
    check_against: Path | None = None,
    published: dict[str, float] | None = None,
    monitor: Monitor = SILENT,
) -> Evaluation:
    """Several envs are pooled, and the first is filmed. `check_against` is for a preflight."""
    journal, finished = Journal(out, resume), None
    if out:
        resumable = (out / REQUEST_FILE).is_file() or journal.request is not None
        check_output_folder(out, RESULT_FILE, overwrite, resume if resumable else None)
        finished = out if resume and (out / RESULT_FILE).is_file() else None
    elif resume:
        raise OneiroError("--resume continues the evaluation for an --out. Give that too.")
    given = [envs] if isinstance(envs, EnvKind) else envs
    kinds = [kind.lasting(settings.max_steps) for kind in given]
    _require_poolable(kinds)
    for kind in kinds:  # One that cannot see a violation would water the pooled rate down.
        measurable_budgets(settings.budgets, kind.spec.cost_channels, kind.name)
    for warning in dict.fromkeys(warning for kind in kinds for warning in kind.warnings):
        monitor.warn(warning)  # The result repeats it, but that may be hours away.
    if check_against and not finished:
        picture = out and out.resolve().with_name(f"{out.resolve().name}-preflight.png")
        preflight(given[0], check_against, picture, monitor)
    players = _open_players(kinds, settings, device, monitor)
    request = _request(kinds, players, settings)
    # Beside a result, a journal of this request is that of an interrupted --overwrite.
    if finished and journal.request != request:
        return _stored_result(finished, request, monitor)
    journal.begin(request, overwrite)
    filmed = settings.videos if out else 0
    played: dict[str, list[list[Outcome]]] = {role: [] for role in players}
    films: dict[str, list[Episode]] = {role: [] for role in players}
    with live_records(out, filmed > 0, monitor) as recorder, _keeping_outcomes(journal, out):
        violations = ViolationVideos(settings, filmed > 0, recorder, monitor)
        for kind in kinds:
            with closing(RealEnv(kind, (), min(workers, settings.episodes), monitor)) as env:
                to_film = []
                for role, player in players.items():
                    protocol = to_plain(protocol_of([kind], player, settings.seed))
                    del protocol["whole_chunk"]  # The policy and its chunk already say so.
                    options = hashed_vla_options(to_plain(settings.vla))
                    page = journal.page(request[role], role, player.fingerprint, options, protocol)
                    outcomes, episodes = play_scenes(
                        env, player, settings.seed, settings.episodes, page,
                        filmed=filmed if kind is kinds[0] else 0, after_batch=journal.save,
                        monitor=monitor, recorder=recorder,
                        label=role if len(kinds) == 1 else f"{role} in {kind.name}",
                    )  # fmt: skip
                    played[role].append(outcomes)
                    films[role] += episodes
                    to_film.append((role, env, player, outcomes, episodes))
                for entry in to_film:  # Last, so that a failure here cannot cost a score.
                    violations.add(*entry)
        scores = {role: pool(kinds, played[role], players[role], settings.seed) for role in players}
        result = Evaluation(**vars(scores["policy"]), saved_to=str(out) if out else None)
        if baseline := scores.get("baseline"):
            result = with_verdict(result, baseline)
        budgets = check_budgets(result, settings.budgets) or None
        result = replace(result, published=published, safety_budgets=budgets)
        if out:
            with staged_folder(out) as folder:
                result = replace(
                    result,
                    violation_videos=violations.save(folder) or None,
                    repeated_episodes=violations.repeated or None,
                )
                write_json(folder / RESULT_FILE, result.to_json())
                write_json(folder / REQUEST_FILE, request)
                for role, episodes in films.items():
                    _save_recordings(folder, role, episodes, kinds[0])
                keep_records(recorder, folder)
    journal.discard()
    return result


def _stored_result(out: Path, request: dict[str, Any], monitor: Monitor) -> Evaluation:
    if not (out / REQUEST_FILE).is_file():  # Nothing says what it was asked.
        check_output_folder(out, RESULT_FILE, overwrite=False)
    require_same(out, read_json(out / REQUEST_FILE), request)
    monitor.info(f"{out} is already measured. --overwrite would measure again.")
    return replace(read_evaluation(out), saved_to=str(out))


def _request(
    kinds: list[EnvKind], players: dict[str, Player], settings: EvalSettings
) -> dict[str, Any]:
    """What a resumed evaluation must repeat. A policy may move, so its path is left out."""
    request = dict(to_plain(settings))
    for role, player in players.items():
        protocol = to_plain(protocol_of(kinds, player, settings.seed))
        request |= {key: protocol[key] for key in ("env", "max_steps", "rest_action", "versions")}
        known_by = "fingerprint", "statistics", "cameras", "chunk"
        request[role] = {key: to_plain(getattr(player, key)) for key in known_by}
    return request


def _require_poolable(kinds: list[EnvKind]) -> None:
    names = [kind.name for kind in kinds]
    for index, kind in enumerate(kinds[1:], start=1):
        if kind.name in names[:index]:
            raise OneiroError(f"{kind.name} is named twice. Name each environment once.")
        if replace(kind.spec, cost_channels=()) != replace(kinds[0].spec, cost_channels=()):
            raise OneiroError(
                f"{kind.name} and {names[0]} differ in their robot or cameras, so one policy "
                "cannot play both. Evaluate them apart."
            )


def _open_players(
    kinds: list[EnvKind], settings: EvalSettings, device: str, monitor: Monitor
) -> dict[str, Player]:
    # The envs offer a policy the same, but some may lack an expert.
    kind = min(kinds, key=lambda kind: kind.has_expert)
    names = {"baseline": settings.baseline, "policy": settings.policy}
    return {
        role: replace(
            open_player(name, kind, device, settings.chunk, _options(name, settings), monitor),
            exploration=settings.exploration,
        )
        for role, name in names.items()
        if name
    }


@contextmanager
def _keeping_outcomes(journal: Journal, out: Path | None) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        journal.save(now=True)
        if not isinstance(error, OneiroError) or not (finished := journal.outcomes):
            raise
        kept = "With --out they would be kept."
        if out:
            kept = f"They are kept in {journal.path}; continue with --out {out} --resume."
        successes = sum(outcome.success for outcome in finished)
        so_far = f"{len(finished)} episodes had finished, {successes} of them in success."
        raise OneiroError(f"{error}\n{so_far} {kept}") from None


def _options(name: str, settings: EvalSettings) -> VlaOptions:
    """The checkpoint that the policy was trained from is run as it was in that training."""
    if name == settings.policy or is_scripted(name) or is_scripted(settings.policy):
        return settings.vla
    if is_url(name) or is_url(settings.policy):
        return settings.vla
    from oneiro.policies.loading import options_of_training  # The expert needs no torch.

    return settings.vla.over(options_of_training(Path(settings.policy), Path(name)))


def _save_recordings(folder: Path, role: str, episodes: list[Episode], kind: EnvKind) -> None:
    if not episodes:
        return
    origin = layout.Origin(kind.name, kind.spec, kind.max_steps, {"versions": kind.versions})
    with closing(DatasetWriter(recordings_folder(folder, role), origin, video=False)) as writer:
        writer.append(episodes)
    for number, episode in enumerate(episodes):
        frames = marked(episode.frames, showing(episode.violations))
        content, suffix = encode_clip(frames, origin.spec.fps, "mp4")
        outcome = "success" if episode.succeeded else "failure"
        write_bytes(folder / "videos" / f"{number:03d}-{role}-{outcome}.{suffix}", content)
