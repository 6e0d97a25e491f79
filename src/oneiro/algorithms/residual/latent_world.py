"""`fit world --kind latent`: from datasets to a latent world model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

import torch

from oneiro.algorithms.residual.critic import fit_critic
from oneiro.algorithms.residual.dynamics import fit_dynamics
from oneiro.algorithms.residual.optimise import Bursts
from oneiro.algorithms.residual.prior import refit_prior, with_prior
from oneiro.algorithms.residual.settings import DynamicsSettings, LatentFitSettings
from oneiro.core.errors import NothingToLearnError, OneiroError
from oneiro.core.files import beside, remove, staged_folder
from oneiro.core.interrupts import deferred_interrupt
from oneiro.core.limits import MotionLimits
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.records import from_known, to_plain
from oneiro.core.residual import MOST_CHUNK
from oneiro.core.spec import WORLD_FILE, Spec, require_compatible
from oneiro.data.corpus import Corpus
from oneiro.data.dataset import Dataset
from oneiro.data.demonstrations import motion_limits
from oneiro.data.episode import episode_hash
from oneiro.data.instructions import one_wording
from oneiro.nn.dinov2 import open_encoder
from oneiro.nn.image_encoder import ImageEncoder
from oneiro.nn.sizes import LatentSize
from oneiro.policies.frozen import FrozenPolicy, open_base
from oneiro.rollout.encoding import EpisodeEncoder
from oneiro.runs.fit_folder import is_begun
from oneiro.runs.resume import check_output_folder, check_own_output, require_same
from oneiro.world_model.latent.config import LatentWorldConfig, read_latent_config
from oneiro.world_model.latent.folder import FittedWorld
from oneiro.world_model.latent.model import LatentWorld
from oneiro.world_model.latent.transitions import FOLDS, Transitions

FEWEST_EPISODES = 2 * FOLDS
MOST_TASK_COMPONENTS = 8
USUAL_CHUNK = 8
# A robot gives fewer episodes than a simulator does.
ROBOT_HIDDEN = 128


def fit_latent_world(
    datasets: Sequence[Path],
    settings: LatentFitSettings,
    out: Path,
    device: torch.device,
    *,
    robot: Spec | None = None,
    max_steps: int | None = None,
    limits: MotionLimits | None = None,
    workers: int = 1,
    resume: bool = False,
    overwrite: bool = False,
    monitor: Monitor = SILENT,
) -> LatentWorldConfig:
    """`robot`, `max_steps` and `limits` are the environment's, where that is known.

    Episodes that no environment recorded are a real robot's, whose motion must be limited.
    """
    check_output_folder(out, WORLD_FILE, overwrite, resume)
    unfinished = beside(out, "fitting")
    if is_begun(out):  # By a video world model, whose checkpoints this would remove.
        check_own_output(unfinished, overwrite)
    corpus, spec, base = open_datasets(datasets, settings, robot)
    monitor.warn_each(corpus.warnings)
    torch.manual_seed(settings.seed)
    if robot is None and not any(dataset.origin for dataset in corpus.datasets):
        limits = motion_limits(corpus, spec)
    files = open_encoder(settings.encoder)
    encoder = (files.for_robot(max(spec.height, spec.width)) if limits else files).load(device)
    config = _planned(corpus, spec, base, encoder, settings, max_steps)
    if limits:
        size = replace(config.size, hidden=ROBOT_HIDDEN, filmed=True)
        config = replace(config, size=size, limits=limits)
    if resume and (out / WORLD_FILE).is_file():
        finished = read_latent_config(out)
        require_same(out, _identity(finished), _identity(config))
        return finished

    cache = settings.cache or unfinished
    reader = EpisodeEncoder(corpus, config, encoder, base, cache, monitor, workers)
    encoded = reader.encode(_distinct(corpus))
    model = LatentWorld(config).to(device)
    model.projection.fit(encoded.inputs)
    if limits:
        model = with_prior(model, reader)
    data = encoded.transitions(model.projection)
    fit_model(model, data, settings, monitor)
    with deferred_interrupt(), staged_folder(out) as folder:
        FittedWorld(model, encoder, data).save(folder)
    remove(unfinished)
    return model.config


def fit_model(
    model: LatentWorld, data: Transitions, settings: DynamicsSettings, monitor: Monitor = SILENT
) -> None:
    def follow(name: str, total: int, bursts: Bursts) -> None:
        with monitor.task(name, total) as progress:
            for done, loss in bursts:
                progress(done, f"loss {loss:.4g}", {"loss": loss})

    follow("dynamics", settings.steps, fit_dynamics(model, data, settings))
    follow("critic", settings.critic_steps, fit_critic(model, data, settings))


def fitted_for(base: FrozenPolicy, world: FittedWorld, name: Path, monitor: Monitor) -> FittedWorld:
    """The model predicts one policy's proposals, so another policy needs it fitted again.

    The projection is kept, and with it the meaning of a latent state.
    """
    config = world.model.config
    if config.base and config.base.is_same(base.record):
        return world
    refit = f"`oneiro fit world DATASET --kind latent --policy {base.record.policy}`"
    if gone := [root for root in config.datasets if not (name / root).is_dir()]:
        raise OneiroError(
            f"The world model {name} was not fitted for this policy, and its dataset {gone[0]} is "
            f"gone. Run {refit}."
        )
    roots = [(name / root).absolute() for root in config.datasets]
    chunk = _chunk([Dataset(root) for root in roots], base)
    corpus = Corpus(roots, config.spec.cameras, bool(config.spec.state), chunk)
    if corpus.digest() != config.settings.get("data"):
        raise OneiroError(f"{corpus} has changed since {name} was fitted. Run {refit}.")
    monitor.info(f"Fitting the world model {name} again, for {base.record.policy}.")
    settings = from_known(LatentFitSettings, config.settings, name / WORLD_FILE)
    config = replace(config, base=base.record, chunk=chunk)
    reader = EpisodeEncoder(corpus, config, world.encoder, base, None, monitor)
    encoded = reader.encode(_distinct(corpus))
    world.model.projection.find_free_actions(encoded.inputs)
    data = encoded.transitions(world.model.projection)
    torch.manual_seed(settings.seed)
    model = LatentWorld(config).to(data.latents.device)
    model.projection = world.model.projection
    if model.prior:
        refit_prior(model, reader)
    fit_model(model, data, settings, monitor)
    return FittedWorld(model, world.encoder, data)


def open_datasets(
    datasets: Sequence[Path], settings: LatentFitSettings, robot: Spec | None = None
) -> tuple[Corpus, Spec, FrozenPolicy | None]:
    """The episodes, what the model will read of them, and the base policy."""
    if not datasets:
        raise OneiroError("Name at least one dataset. `oneiro collect` records one.")
    opened = [Dataset(root) for root in datasets]
    first, named = opened[0].spec, opened[0].root
    shared = [name for name in first.cameras if all(name in d.spec.cameras for d in opened)]
    cameras = first.with_cameras(settings.cameras or shared, named).cameras
    state = settings.state and all(dataset.spec.state for dataset in opened)
    every = max(dataset.observed_every for dataset in opened)
    corpus = Corpus(datasets, cameras, state, every)
    corpus.require_success_labels()
    if corpus.spec != corpus.spec.robot:
        raise OneiroError(f"{corpus} holds imagined frames. Give the robot's own episodes.")
    if robot:
        require_compatible(corpus.spec, corpus, robot, "the environment")
    action = robot.action if robot else corpus.spec.action.stated_as(settings.actions)
    channels = dict.fromkeys(name for dataset in opened for name in dataset.cost_channels)
    spec = replace(corpus.spec, action=action, cost_channels=tuple(channels))

    base = open_base(settings.policy, settings.vla, spec, corpus) if settings.policy else None
    for dataset in opened:
        dataset.require_observed(_chunk(opened, base))
    if base and action.assumed:
        spec = replace(spec, action=base.spec.action)
    if spec.action.assumed and "absolute" in (kinds := opened[0].recognition.action.kinds):
        raise OneiroError(
            f"{named} does not say what its actions are, and its state follows some of them as "
            f"targets. If that is so, pass --actions {' '.join(kinds)}; if not, --actions delta."
        )
    if spec.action.assumed:
        corpus.require_known_actions("--actions")
    return corpus, spec, base


def _planned(
    corpus: Corpus,
    spec: Spec,
    base: FrozenPolicy | None,
    encoder: ImageEncoder,
    settings: LatentFitSettings,
    max_steps: int | None,
) -> LatentWorldConfig:
    episodes = list(corpus.stream(_distinct(corpus), frames=False))
    if not any(episode.succeeded for episode in episodes):
        raise NothingToLearnError(
            f"None of the {len(episodes)} episodes in {corpus} succeeds, so there is no reward to "
            "learn. Add a dataset with successes, such as demonstrations."
        )
    if len(episodes) < FEWEST_EPISODES:
        raise NothingToLearnError(
            f"{corpus} holds {len(episodes)} different episodes, and cross-validation takes "
            f"{FEWEST_EPISODES}. Record more."
        )
    instructions = tuple(dict.fromkeys(one_wording([e.instruction for e in episodes])))
    learned = {f.name: getattr(settings, f.name) for f in fields(DynamicsSettings)}
    fingerprints = {"data": corpus.digest(), "encoder_weights": encoder.fingerprint}
    return LatentWorldConfig(
        spec,
        LatentSize(encoder.vit.size, min(len(instructions) - 1, MOST_TASK_COMPONENTS)),
        chunk=_chunk(corpus.datasets, base),
        max_steps=max_steps or corpus.max_steps,
        base=base.record if base else None,
        datasets=tuple(str(dataset.root.resolve()) for dataset in corpus.datasets),
        episodes=tuple(map(episode_hash, episodes)),
        instructions=instructions,
        seen_scenes=tuple(sorted(corpus.seen_scenes)),
        settings=learned | {"seed": settings.seed} | fingerprints,
    )


def _chunk(datasets: Sequence[Dataset], base: FrozenPolicy | None) -> int:
    """Actions in one step of the model. A step can begin only where a frame was recorded."""
    every = max(dataset.observed_every for dataset in datasets)
    if base is None:
        return every if every > 1 else USUAL_CHUNK
    shortened = min(base.chunk, MOST_CHUNK)
    return shortened if shortened % every == 0 else base.chunk


def _distinct(corpus: Corpus) -> list[int]:
    """A copy of an episode would be tested by a member that had learned the original."""
    return corpus.distinct(range(len(corpus)))


def _identity(config: LatentWorldConfig) -> dict[str, object]:
    """The settings and the inputs that decide the fit."""
    base = config.base and config.base.fingerprint
    return config.settings | {"policy": base, "spec": to_plain(config.spec)}
