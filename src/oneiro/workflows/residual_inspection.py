"""What `inspect` says of a residual policy and of a latent world model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from oneiro.core.files import fingerprint
from oneiro.core.naming import is_named
from oneiro.core.vla import VlaOptions
from oneiro.policies.config import PolicyConfig
from oneiro.policies.plugins.naming import factory_in
from oneiro.policies.plugins.saved import unnamed_plugin
from oneiro.policies.residual.naming import named_base
from oneiro.wire.urls import is_url


def inspect_residual(path: Path, config: PolicyConfig, options: VlaOptions) -> dict[str, Any]:
    from oneiro.backend.weights import CPU
    from oneiro.nn.image_encoder import ENCODER_FILE, load_encoder
    from oneiro.policies.frozen import find_base
    from oneiro.policies.residual.correction import load_network

    assert config.residual is not None
    base, network = config.residual.base, load_network(config, path, CPU)
    load_encoder(path / ENCODER_FILE, config.residual.size.encoder, CPU)
    facts = {
        "kind": "policy",
        "architecture": "residual",
        "parameters": sum(weight.numel() for weight in network.parameters()),
        "base": base.policy,
        "bounds": {change.name: round(change.bound, 6) for change in config.residual.changes},
        "fingerprint": fingerprint(path),
        "chunk": config.chunk,
    }
    if flag := _missing_flag(base.policy, path):
        return facts | {"warnings": [f"Its base was not checked. If you trust it, add {flag}."]}
    return facts | {"base": find_base(base, path, config.spec, options).record.policy}


def _missing_flag(base: str, residual: Path) -> str | None:
    """What would let a base be opened that needs a server or a plug-in's code."""
    if named_base():
        return None
    if is_url(base):
        return f"--base {base}"
    saved = unnamed_plugin(residual / base)
    factory = saved.factory if saved else factory_in(Path(base))
    return f"--plugin {factory}" if factory and not is_named(factory) else None


def inspect_latent_world(path: Path) -> dict[str, Any]:
    from oneiro.backend.weights import CPU
    from oneiro.evaluation.audits.cross_validation import cross_validate
    from oneiro.world_model.latent.folder import load_latent_world

    world = load_latent_world(path, CPU)
    config, audit = world.model.config, cross_validate(world.model, world.data)
    return {
        "kind": "world",
        "world_kind": "latent",
        "parameters": sum(weight.numel() for weight in world.model.parameters()),
        "latent_size": world.model.projection.size,
        "fingerprint": fingerprint(path),
        "policy": config.base and config.base.policy,
        "episodes": len(config.episodes),
        "chunk": config.chunk,
        "max_steps": config.max_steps,
        "action_kinds": list(config.spec.action.kinds),
        "instructions": list(config.instructions),
        "cost_channels": list(config.spec.cost_channels),
        "audit": {"trusted": audit.trusted, "reasons": list(audit.reasons)},
    }
