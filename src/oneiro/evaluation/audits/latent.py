"""`audit` of a latent world model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch

from oneiro.core.files import read_document, staged_folder, write_document
from oneiro.core.hub import local_folder
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.spec import AUDIT_FILE, require_compatible
from oneiro.data.corpus import Corpus
from oneiro.data.episode import episode_hash
from oneiro.evaluation.audits.cross_validation import LatentAudit, cross_validate
from oneiro.policies.frozen import find_base
from oneiro.rollout.encoding import EpisodeEncoder
from oneiro.runs.resume import check_output_folder
from oneiro.world_model.latent.folder import FittedWorld, load_latent_world
from oneiro.world_model.latent.transitions import Transitions, joined

LATENT_AUDIT = "latent_audit"


def audit_latent_world(
    name: Path,
    datasets: Sequence[Path],
    out: Path | None,
    device: torch.device,
    *,
    overwrite: bool = False,
    monitor: Monitor = SILENT,
) -> LatentAudit:
    """With no `datasets`, on the episodes that it was fitted to."""
    if out:
        check_output_folder(out, AUDIT_FILE, overwrite)
    folder = local_folder(name)
    world = load_latent_world(folder, device)
    data = _transitions(world, folder, datasets, monitor) if datasets else world.data
    result = cross_validate(world.model, data)
    if out:
        with staged_folder(out) as aside:
            write_document(aside / AUDIT_FILE, LATENT_AUDIT, result)
    return result


def read_latent_audit(folder: Path) -> LatentAudit:
    return read_document(folder / AUDIT_FILE, LATENT_AUDIT, LatentAudit)


def _transitions(
    world: FittedWorld, folder: Path, datasets: Sequence[Path], monitor: Monitor
) -> Transitions:
    """An episode that it was fitted to keeps its fold. No member has seen any other."""
    config = world.model.config
    corpus = Corpus(datasets, config.spec.cameras, bool(config.spec.state), config.chunk)
    require_compatible(config.spec, f"The world model {folder}", corpus.spec, corpus)
    corpus.require_success_labels()
    episodes = corpus.stream(range(len(corpus)), frames=False)
    given = {episode_hash(episode): number for number, episode in enumerate(episodes)}
    fitted = torch.tensor([own in given for own in config.episodes])
    parts = [world.data.of_episodes(fitted)]
    if new := [number for own, number in given.items() if own not in config.episodes]:
        base = find_base(config.base, folder, config.spec) if config.base else None
        reader = EpisodeEncoder(corpus, config, world.encoder, base, None, monitor)
        parts.append(reader.encode(new).transitions(world.model.projection))
    return joined(parts)
