"""A fit's pretrained init: one of our world models, a released bundle, or stock Wan2.2."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from oneiro.algorithms.fitting.action_map import FIRST_WEIGHTS
from oneiro.algorithms.fitting.robot import RobotSettings
from oneiro.algorithms.fitting.settings import WorldFitSettings
from oneiro.backend.device import fast_dtype
from oneiro.backend.weights import load_module, read_tensors
from oneiro.config.recipes import architecture_defaults, merged
from oneiro.core.errors import OneiroError
from oneiro.core.hub import local_folder
from oneiro.core.spec import ActionSpec, Spec, require_compatible
from oneiro.data.corpus import Corpus
from oneiro.integrations.wovr import released
from oneiro.integrations.wovr.bundle import is_stock_wan, open_stock_wan
from oneiro.world_model.video.bundles import Part
from oneiro.world_model.video.codecs.config import PATCH
from oneiro.world_model.video.config import CostConfig, WorldConfig
from oneiro.world_model.video.dit import LATENTS, action_layers
from oneiro.world_model.video.loading import open_world
from oneiro.world_model.video.model import PART_FILES, World, count_weights, part_builders

LARGEST_TRAINED_WHOLE, ADAPTER_RANK = 500_000_000, 64
# Not Wan's text encoder, which is 11 GB and never used.
NEEDED_FILES = ("*.safetensors", "*.json", *released.BUNDLE_FILES)
# How far beyond a bundle's range of actions, in halves of that range, the same robot may go.
RANGE_SLACK = 0.5
# Bytes for each weight, and the tensors as wide as a block that it keeps for each token.
ADAPTED_BYTES, TRAINED_BYTES, KEPT_WIDTHS = 2, 10, 18
# For the codec, the latents and the allocator's waste.
SPARE_BYTES = 11 * 2**30


def is_large(config: WorldConfig) -> bool:
    return count_weights(config, "dynamics") > LARGEST_TRAINED_WHOLE


def adapter_rank(config: WorldConfig, given: int | None) -> int:
    if given is not None:
        return given
    return ADAPTER_RANK if is_large(config) else 0


def needs_recompute(config: WorldConfig, rank: int, batch: int, card: int | None) -> bool:
    """Whether large dynamics would outgrow `card` bytes if they kept every activation."""
    if card is None or not is_large(config):
        return is_large(config)
    size, (_, rows, columns) = config.dynamics, config.latent_shape
    tokens = batch * LATENTS * rows * columns // PATCH**2
    kept = 2 * tokens * size.blocks * (KEPT_WIDTHS * size.width + 2 * size.ffn)
    weights = count_weights(config, "dynamics") * (ADAPTED_BYTES if rank else TRAINED_BYTES)
    return weights + kept + SPARE_BYTES > card


class PretrainedInit:
    def __init__(self, name: Path) -> None:
        self._name, self.folder = name, local_folder(name, NEEDED_FILES)
        self._is_stock = is_stock_wan(self.folder)
        config, self._parts = (open_stock_wan if self._is_stock else open_world)(self.folder)
        self.config = _without_borrowed_readers(config)
        self._is_ours = not config.head.model.reads_frames

    @property
    def cameras(self) -> tuple[str, ...]:
        """Those that it is tied to. Wan's networks take any number, of any size."""
        return self.config.spec.cameras if self._is_ours else ()

    def defaults(self, rank: int | None) -> dict[str, Any]:
        """What replaces the settings that suit a small world model trained from nothing."""
        if self._is_ours and not is_large(self.config):
            return {}
        tables = ["world", "adapters" if adapter_rank(self.config, rank) else "whole"]
        if self.config.sampler.steps > 1:
            tables.append("several_steps")
        defaults: dict[str, Any] = {}
        for table in tables:
            defaults = merged(defaults, architecture_defaults("wan", table))
        return defaults

    def corpus(self, datasets: Sequence[Path], settings: WorldFitSettings) -> Corpus:
        """The datasets as the new world model will see them."""
        own, given = self.config.spec, settings.robot
        tied = self.cameras
        if given != RobotSettings() and not set(tied) <= set(Corpus(datasets[:1], ()).spec.cameras):
            tied = ()
        corpus = Corpus(datasets, tied or settings.cameras)
        if self._is_ours and given == RobotSettings():
            self._require_its_robot(corpus.spec, corpus)
        if not self._is_its_robot(spec := corpus.spec):
            return corpus.seen_as(given.applied_to(spec))
        spec = replace(spec.scaled_to(own.height, own.width), frame_stride=own.frame_stride)
        spec = given.applied_to(spec)
        unsaid = spec.action.assumed and spec.action.size == own.action.size
        alike = unsaid or spec.action.kinds == own.action.kinds
        if not own.action.assumed and alike and not _other_controller(own.action, spec.action):
            corpus.require_robot_of(own, f"The world {self._name}")
            spec = replace(spec, action=own.action)
        return corpus.seen_as(spec)

    def _require_its_robot(self, spec: Spec, offerer: object) -> None:
        """Whatever its actions are, which new layers can read."""
        needs = replace(self.config.spec.robot, state=(), action=spec.action)
        require_compatible(needs, f"The world {self._name}", spec.robot, offerer)

    def _is_its_robot(self, spec: Spec) -> bool:
        """Only our own world models know theirs."""
        try:
            self._require_its_robot(spec, "")
        except OneiroError:
            return False
        return self._is_ours

    def needs_new_actions(self, theirs: ActionSpec, settings: WorldFitSettings) -> bool:
        """Layers that are mapped count as new: they too take the new actions' own scaling."""
        own, asked = self.config.spec.action, settings.new_actions
        if settings.map_actions:
            if self._is_stock:
                raise OneiroError(f"--init {self._name} knows no actions. Leave out --map-actions.")
            return True
        if self._is_stock or theirs.size != own.size:
            if asked is False:
                raise OneiroError(
                    f"--init {self._name} has no layers for actions of {theirs.size} numbers. "
                    "Leave out --new-actions False."
                )
            return True
        if asked is not None:
            return asked
        if _other_controller(own, theirs):
            return True
        now_targets = theirs.rests_at_pose and theirs.kinds != own.kinds
        if self._is_ours or now_targets:
            return now_targets
        # Most datasets do not say what their actions are, so a bundle goes by their range.
        reach = np.abs(np.array([theirs.low, theirs.high]) - own.center) / own.scale
        return bool(reach.max() > 1 + RANGE_SLACK)

    def planned(self, corpus: Corpus, settings: WorldFitSettings, new_actions: bool) -> WorldConfig:
        """Action layers that are kept also keep their scaling."""
        config = self.config
        if settings.train_decoder and config.codec.settings.causal:
            raise OneiroError(
                f"--init {self._name} has the Wan VAE, whose decoder does not train alone. Leave "
                "out --train-decoder."
            )
        if settings.new_head:  # The cost model and the state reader keep their width.
            config = replace(config, head=replace(settings.head, width=config.head.width))
        if new_actions:
            config = replace(config, pose_gain=None, action_changes=settings.map_actions)
        action, own = corpus.spec.action, config.spec.action
        kept = action if new_actions else replace(action, low=own.low, high=own.high)
        if self._is_its_robot(corpus.spec):
            spec = replace(
                config.spec.scaled_to(corpus.spec.height, corpus.spec.width),
                action=kept if new_actions or action.rests_at_pose else own,
                frame_stride=corpus.spec.frame_stride,
            )
            needs = replace(spec, state=())
            require_compatible(needs, f"The world {self._name}", corpus.spec, corpus)
            config = replace(config, spec=spec, clip_actions=config.clip_actions or new_actions)
        else:
            config = replace(
                config,
                spec=replace(corpus.spec, action=kept),
                max_steps=corpus.max_steps,
                head=config.head if self._is_ours else settings.head,
                instructions=(),
                costs=CostConfig(),
                clip_actions=new_actions or (self._is_ours and config.clip_actions),
                robot_chunk=None,
            )
        if config.dynamics.learned_positions and config.latent_shape != self.config.latent_shape:
            theirs = self.config.spec
            raise OneiroError(
                f"--init {self._name} has learned the places in {len(theirs.cameras)} camera(s) of "
                f"{theirs.height}x{theirs.width}. Choose as many --cameras, and that --robot.size."
            )
        return config

    def load(
        self,
        config: WorldConfig,
        new_actions: bool,
        rank: int,
        device: torch.device,
        new_head: bool,
    ) -> World:
        """Large networks are held in the device's fast precision, and all else in fp32."""
        coarse = fast_dtype(device) if is_large(config) else torch.float32
        build, dynamics = part_builders(config), self._part("dynamics")
        fresh = _action_layers(config, dynamics) if new_actions else {}

        def dtype_of(name: str) -> torch.dtype:
            return torch.float32 if rank and name in fresh else coarse

        def loaded(name: str, part: Part, dtype: Any) -> Any:
            return load_module(build[name], part.path, device, dtype, part.tensors)

        own, spec = self.config.spec, config.spec
        reusable = {
            "reward_model": not new_head,
            "cost_model": own.cost_channels == spec.cost_channels and not new_actions,
            "state_reader": len(own.state) == len(spec.state),
        }
        readers = {
            name: loaded(name, self._part(name), torch.float32)
            if self._is_ours and reusable[name]
            else build[name]()
            for name in reusable
            if name in build
        }
        return World(
            config,
            loaded("codec", self._part("codec"), coarse),
            loaded("dynamics", dynamics._replace(tensors={**dynamics.tensors, **fresh}), dtype_of),
            **readers,
        ).to(device)

    def first_action_weights(self) -> tuple[torch.Tensor, ...]:
        tensors = self._part("dynamics").tensors
        return tuple(tensors[name] for name in FIRST_WEIGHTS)

    def _part(self, name: str) -> Part:
        path = self.folder / PART_FILES[name]
        return self._parts.get(name) or Part(path, read_tensors(path))


def _without_borrowed_readers(config: WorldConfig) -> WorldConfig:
    """A fit cannot train a bundle's own, and makes its own from what the episodes record."""
    if config.cost_model:
        config = config.without_costs()
    if config.state_regressor:
        config = replace(config, spec=replace(config.spec, state=()), state_regressor=False)
    return config


def _action_layers(config: WorldConfig, old: Part) -> dict[str, torch.Tensor]:
    """New ones leave the modulation undisturbed, so that what the rest has learned holds."""
    tensors = dict(action_layers(config.dynamics.width, config.action_features).state_dict())
    if config.action_changes:  # The map fills in the first weights.
        return tensors | {name: old.tensors[name] for name in tensors.keys() - FIRST_WEIGHTS}
    for name in ("action_mlp2.2.weight", "action_mlp2.2.bias"):
        tensors[name].zero_()
    return tensors


def _other_controller(own: ActionSpec, theirs: ActionSpec) -> bool:
    return bool(own.controller and theirs.controller) and own.controller != theirs.controller
