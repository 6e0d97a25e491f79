"""A latent world model's folder."""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path

import torch

from oneiro.backend.weights import (
    load_module,
    misfits,
    non_finite,
    read_tensors,
    refuse_faults,
    save_weights,
    write_tensors,
)
from oneiro.core.files import write_document
from oneiro.core.residual import LATENT_WORLD
from oneiro.core.spec import WORLD_FILE
from oneiro.nn.image_encoder import ENCODER_FILE, ImageEncoder, load_encoder
from oneiro.world_model.latent.config import read_latent_config
from oneiro.world_model.latent.model import LatentWorld
from oneiro.world_model.latent.transitions import FOLDS, Transitions

MODEL_FILE, TRANSITIONS_FILE = "model.safetensors", "transitions.safetensors"


@dataclass(frozen=True)
class FittedWorld:
    """The model, the encoder that it reads through, and the episodes that it was fitted to."""

    model: LatentWorld
    encoder: ImageEncoder
    data: Transitions

    def save(self, folder: Path) -> None:
        self.encoder.save(folder)
        save_weights(self.model, folder / MODEL_FILE)
        tensors = {field.name: getattr(self.data, field.name) for field in fields(self.data)}
        write_tensors(folder / TRANSITIONS_FILE, tensors)
        write_document(folder / WORLD_FILE, LATENT_WORLD, self.model.config)


def load_latent_world(folder: Path, device: torch.device) -> FittedWorld:
    config = read_latent_config(folder)
    model = load_module(lambda: LatentWorld(config), folder / MODEL_FILE, device)
    size = config.size
    encoder = load_encoder(folder / ENCODER_FILE, size.encoder, device, filmed=size.filmed)
    return FittedWorld(model, encoder, _read_transitions(folder / TRANSITIONS_FILE, model, device))


def _read_transitions(path: Path, model: LatentWorld, device: torch.device) -> Transitions:
    stored, config = read_tensors(path), model.config
    rows = stored.get("remaining", torch.zeros(0)).numel()
    expected = {
        "latents": torch.zeros(rows, model.projection.size),
        "residuals": torch.zeros(rows, config.spec.action.size),
        "events": torch.zeros(rows, len(config.events)),
        "labelled": torch.zeros(rows, len(config.events), dtype=torch.bool),
        "remaining": torch.zeros(rows, dtype=torch.long),
        "folds": torch.zeros(rows, dtype=torch.long),
        "tasks": torch.zeros(rows, dtype=torch.long),
        "datasets": torch.zeros(rows, dtype=torch.long),
    }
    missing = [f"{name} is missing" for name in expected if name not in stored]
    refuse_faults(path, missing + misfits(stored, expected) + non_finite(stored))
    data = Transitions(**{n: stored[n].to(device, expected[n].dtype) for n in expected})
    numbers = torch.arange(rows, device=device)
    is_whole = (
        len(data.last_rows) == len(config.episodes) > 0
        and data.last_rows[-1] == rows - 1
        and torch.equal(data.remaining, data.last_rows[data.episodes] - numbers)
        and ((data.events == 0) | (data.events == 1)).all()
        and 0 <= data.folds.min() <= data.folds.max() < FOLDS
    )
    if not is_whole:
        refuse_faults(path, ["its episodes are not those of the world model"])
    return data
