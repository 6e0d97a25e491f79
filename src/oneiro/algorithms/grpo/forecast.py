"""Planning a run's memory, and calculating its time, from sizes alone."""

from __future__ import annotations

import math
from dataclasses import dataclass

from oneiro.algorithms.grpo.settings import Offload, TrainSettings
from oneiro.core.errors import OneiroError
from oneiro.policies.footprint import Footprint
from oneiro.world_model.video.config import CHUNK, WorldConfig
from oneiro.world_model.video.model import count_weights

GIB = 2**30
USABLE_SHARE, CACHE_SHARE = 0.85, 0.3
# A micro-batch gets no faster with more tokens, and is too slow with fewer rows.
MOST_TOKENS, MOST_ROWS, FEWEST_ROWS, CPU_ROWS = 4500, 256, 4, 64
KEPT_MARGIN, RECOMPUTED_SHARE = 1.15, 1 / 6
SMALLEST_ROLLOUT_BYTES = 4 * GIB
# The plain networks' arithmetic, over the times on an H100 that docs/speed.md gives.
WORLD_FLOP_PER_SECOND, POLICY_FLOP_PER_SECOND, TUNED_POLICY_FLOP_PER_SECOND = 690e12, 285e12, 390e12
REFERENCE_SLOWDOWN = 1.75
RELEASED_VAE_FLOP, RELEASED_VAE_SIZE = 14.3e12, 256**2 * 256**2


@dataclass(frozen=True)
class MemoryPlan:
    offload: Offload = "never"
    micro_batch: int | None = None
    """None is a whole minibatch."""
    recompute: bool = False
    cache_bytes: int = 0
    sharded: bool = False
    peak_bytes: int = 0
    """A calculation."""


def trains_whole(footprint: Footprint | None, settings: TrainSettings) -> bool:
    return bool(footprint and footprint.adapter_weights_per_rank) and not settings.adapter_rank


def plan_memory(
    footprint: Footprint | None,
    world: WorldConfig,
    settings: TrainSettings,
    card_bytes: int | None,
    ranks: int,
) -> MemoryPlan:
    """For each of `ranks` GPUs of that size, or for a CPU. What the user has set, stands."""
    given, world_bytes = settings.memory, _world_bytes(world, settings.fp8)
    if footprint is None:
        return MemoryPlan(given.offload or "never", given.micro_batch, peak_bytes=2 * world_bytes)
    whole = trains_whole(footprint, settings)
    sharded = ranks > 1 and (whole if given.sharded is None else given.sharded)
    if sharded and footprint.adapter_weights_per_rank and not whole:
        raise OneiroError(
            "Adapters are too small to be worth sharding. Leave out --memory.sharded."
        )
    adapter_weights = footprint.adapter_weights_per_rank * settings.adapter_rank
    trained = adapter_weights or footprint.trained_weights
    # A trained weight is four numbers in fp32: itself, its gradient and Adam's two moments.
    policy = 16 * trained // (ranks if sharded else 1)
    if sharded or not whole:
        policy += 2 * footprint.weights
    row = KEPT_MARGIN * 2 * footprint.kept_numbers
    if card_bytes is None:
        rows = given.micro_batch or (1 if footprint.is_large else CPU_ROWS)
        offload, peak = given.offload or "never", int(2 * (policy + world_bytes + rows * row))
        return MemoryPlan(offload, rows, bool(given.recompute), GIB, sharded, peak)

    usable = USABLE_SHARE * card_bytes
    if policy + RECOMPUTED_SHARE * row > card_bytes:
        remedy = "Train adapters (--adapter-rank 32), or run" if whole else "Run"
        raise OneiroError(
            f"Training this policy needs {policy / GIB:.0f} GiB on each GPU before any "
            f"activations, and this one has {card_bytes / GIB:.0f}. {remedy} on more or larger "
            "GPUs, with torchrun."
        )
    working = min(world_bytes, 12 * GIB)
    offload = given.offload or _offload(usable - policy - world_bytes, working, row)
    beside = working / 2 + (world_bytes if offload == "never" else 0)
    cache_share = 0 if footprint.adapter_weights_per_rank else CACHE_SHARE
    cache = cache_share * max(0, usable - policy - beside)
    room = usable - policy - beside - cache
    recompute = room < FEWEST_ROWS * row if given.recompute is None else given.recompute
    row *= RECOMPUTED_SHARE if recompute else 1
    most = 4 * MOST_ROWS
    if footprint.is_large:
        most = min(MOST_ROWS, MOST_TOKENS // footprint.scored_tokens)
    rows = given.micro_batch or max(1, min(most, int(room // row)))
    rollout = max(policy, world_bytes) if offload == "always" else policy + world_bytes
    peak = int(max(min(usable, rollout + working + cache), policy + beside + cache + rows * row))
    return MemoryPlan(offload, rows, recompute, int(cache), sharded, peak)


def _offload(spare: float, working: float, row: float) -> Offload:
    if spare < min(working, SMALLEST_ROLLOUT_BYTES):
        return "always"
    return "update" if spare < working / 2 + FEWEST_ROWS * row else "never"


def h100_seconds(
    footprint: Footprint | None, world: WorldConfig, settings: TrainSettings, memory: MemoryPlan
) -> float | None:
    """An iteration on one H100, if every episode ran to its limit and every group were useful.

    None for small models, whose time is not their arithmetic.
    """
    if footprint is None or not footprint.is_large:
        return None
    grpo = settings.grpo
    per_call = world.robot_chunk or CHUNK * world.spec.frame_stride
    calls = math.ceil(world.steps_within(settings.horizon) / per_call)
    chunks = math.ceil(world.frames_within(settings.horizon) / CHUNK)
    whole = trains_whole(footprint, settings)
    passes = grpo.epochs * (2 + whole + memory.recompute) + bool(grpo.kl)
    tuned = footprint.adapter_weights_per_rank and not whole
    rate = TUNED_POLICY_FLOP_PER_SECOND if tuned else POLICY_FLOP_PER_SECOND
    policy = (footprint.acting_flop + passes * footprint.scoring_flop) / rate
    imagining = _world_flop(world) / WORLD_FLOP_PER_SECOND
    imagining *= REFERENCE_SLOWDOWN if settings.reference else 1
    return grpo.groups * grpo.group_size * (calls * policy + chunks * imagining)


def _world_bytes(world: WorldConfig, fp8: bool) -> int:
    """The tuned decoder's derived weights add about a byte for each of the codec's own."""
    return (2 + fp8) * count_weights(world, "dynamics") + 3 * count_weights(world, "codec")


def _world_flop(world: WorldConfig) -> float:
    tokens = math.prod(world.latent_shape[1:])  # Four frames, in patches of four cells.
    dynamics = 1.8 * count_weights(world, "dynamics") * tokens * world.sampler.steps
    vae = world.codec.settings.video_decoder_width**2 * world.spec.pixels
    return dynamics + RELEASED_VAE_FLOP * vae / RELEASED_VAE_SIZE
