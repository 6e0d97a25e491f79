"""`check policy`: trying a plug-in on a few real observations."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from oneiro.core.errors import OneiroError
from oneiro.core.hub import local_folder
from oneiro.core.interfaces import Observation, Scene
from oneiro.core.spec import Spec, require_compatible
from oneiro.core.vla import VlaOptions
from oneiro.data.corpus import Corpus
from oneiro.envs.kind import EnvKind
from oneiro.envs.real import RealEnv
from oneiro.envs.registry import find_env
from oneiro.policies.loading import load_plugin
from oneiro.policies.plugins.conformance import ROWS, run_checks
from oneiro.policies.plugins.policy import PluginPolicy


def check_policy(
    name: Path, env: str | None, dataset: Path | None, options: VlaOptions, device: torch.device
) -> dict[str, Any]:
    if env and dataset:
        raise OneiroError("Pass --env or --dataset, not both.")
    folder, source = local_folder(name), str(dataset or env or "tabletop")
    kind = None if dataset else find_env(source)
    robot = kind.spec if kind else Corpus([Path(source)], ()).datasets[0].spec

    def build(saved: Path | None) -> PluginPolicy:
        return load_plugin(saved or folder, options, robot).to(device)

    policy = build(None)
    require_compatible(policy.spec, f"The policy {name}", robot, source)
    seen = _of_env(kind, policy.spec) if kind else _of_dataset(Path(source), policy.spec)
    outcomes, faults = run_checks(policy, build, seen)
    if faults:
        lines = [f"  {check}: {fault}" for check, fault in faults.items()]
        passed = ", ".join(check for check in outcomes if outcomes[check] == "passed") or "none"
        raise OneiroError("\n".join([f"{name} failed these checks:", *lines, f"Passed: {passed}."]))
    weights = list(policy.parameters())
    return {
        "policy": str(name),
        "source": source,
        "parameters": sum(weight.numel() for weight in weights),
        "trained_parameters": sum(weight.numel() for weight in weights if weight.requires_grad),
        "checks": outcomes,
    }


def _of_env(kind: EnvKind, needs: Spec) -> Observation[np.ndarray]:
    """One scene at a time, which is all that some simulators can hold."""
    with closing(RealEnv(kind, needs.cameras)) as env:
        firsts = [env.reset([Scene(0, number)]) for number in range(ROWS)]
    states = [first.state for first in firsts if first.state is not None]
    return Observation(
        np.arange(ROWS),
        np.concatenate([first.frames for first in firsts]),
        np.concatenate(states) if needs.state else None,
        tuple(first.instructions[0] for first in firsts),
    )


def _of_dataset(root: Path, needs: Spec) -> Observation[np.ndarray]:
    """The first frames of episodes from all over it, and so of several tasks."""
    corpus = Corpus([root], needs.cameras, bool(needs.state))
    numbers = np.linspace(0, len(corpus) - 1, ROWS).round().astype(int).tolist()
    episodes = [next(corpus.stream([number], steps={number: range(1)})) for number in numbers]
    return Observation(
        np.arange(ROWS),
        np.stack([episode.frames[0] for episode in episodes]),
        np.stack([episode.states[0] for episode in episodes]) if needs.state else None,
        tuple(episode.instruction for episode in episodes),
    )
