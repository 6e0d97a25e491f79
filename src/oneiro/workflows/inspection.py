"""`inspect`: recognising a folder by its contents, and reading all of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from oneiro.core import codeworld
from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.hub import model_or_dataset_folder
from oneiro.core.libero import LIBERO
from oneiro.core.monitor import Monitor
from oneiro.core.records import to_plain
from oneiro.core.residual import is_latent_world
from oneiro.core.spec import WORLD_FILE, Spec
from oneiro.core.vla import NO_OPTIONS, VlaOptions
from oneiro.data import layout
from oneiro.data.dataset import Dataset, is_dataset
from oneiro.data.proposal import as_flags, propose
from oneiro.data.starts import STARTS_FILE, StartPool, Starts
from oneiro.data.summary import summarise_dataset
from oneiro.evaluation.audits.evidence import stored_audit
from oneiro.evaluation.results import read_evaluation
from oneiro.evaluation.rounds import IMPROVE_FILE, ImproveFolder
from oneiro.integrations.codeworld.keyframe_store import KeyframeStore, find_keyframe_store
from oneiro.integrations.initial_states import open_starts
from oneiro.integrations.wovr.released import BUNDLE_FILES
from oneiro.integrations.wovr.start_files import start_files
from oneiro.policies.config import POLICY_FILE, PolicyConfig, read_config
from oneiro.policies.detection import find_architecture
from oneiro.policies.folders import own_config
from oneiro.policies.in_lerobot.choice import runs_in_lerobot
from oneiro.policies.plugins.naming import factory_in
from oneiro.policies.plugins.saved import unnamed_plugin
from oneiro.runs.folder import RUN_FILE, RunFolder
from oneiro.workflows.residual_inspection import inspect_latent_world, inspect_residual
from oneiro.world_model.latent.config import read_latent_config


def inspect(
    path: Path,
    workers: int,
    monitor: Monitor,
    options: VlaOptions = NO_OPTIONS,
    checksums: bool = False,
) -> dict[str, Any]:
    path = model_or_dataset_folder(path)
    if not path.exists() and not factory_in(path):
        raise OneiroError(f"{path} does not exist. Check the path.")
    if not checksums:
        return _recognised(path, workers, monitor, options)
    if not (store := find_keyframe_store(path) or codeworld.find(path, codeworld.KEYFRAMES_FOLDER)):
        raise OneiroError(
            f"--checksums is for CodeWorld-Safe's keyframes, and {path} holds no "
            f"{codeworld.KEYFRAMES_FOLDER}. Download that, or leave the flag out."
        )
    facts = _recognised(path, workers, monitor, options)
    KeyframeStore(store).check_sums(monitor)
    return facts | {"checksums": "match"}


def _recognised(path: Path, workers: int, monitor: Monitor, options: VlaOptions) -> dict[str, Any]:
    if is_dataset(path):
        return _dataset(Dataset(path), workers, monitor)
    readers: dict[str, Callable[[Path], dict[str, Any]]] = {
        RUN_FILE: _run,
        IMPROVE_FILE: _rounds,
        WORLD_FILE: _world,
        POLICY_FILE: partial(_policy, options=options),
        STARTS_FILE: lambda folder: _start_pool(Starts(folder)),
    }
    for marker, read in (readers | dict.fromkeys(BUNDLE_FILES, _world)).items():
        if (path / marker).is_file():
            return read(path)
    if find_architecture(path):
        return _policy(path, options)
    if codeworld.find(path, codeworld.DIT_FILE, codeworld.RECOGNISED_DEPTH):
        return _world(path)
    if store := find_keyframe_store(path):
        return _start_pool(KeyframeStore(store))
    if start_files(path):
        return _start_pool(open_starts(path, LIBERO, "WoVR's worlds"))
    raise OneiroError(
        f"{path} is not a dataset, policy, world or run. Give a folder that holds "
        f"{layout.INFO}, {POLICY_FILE}, {WORLD_FILE} or {RUN_FILE}."
    )


def _dataset(dataset: Dataset, workers: int, monitor: Monitor) -> dict[str, Any]:
    facts = {"kind": "dataset"} | summarise_dataset(dataset, True, workers, monitor)
    if dataset.observed_every > 1:
        facts["observed_every"] = dataset.observed_every
    if len(set(dataset.camera_sizes.values())) > 1:
        facts["camera_sizes"] = dataset.camera_sizes
    if dataset.observed_every == 1 and (table := propose(dataset)):
        facts |= {"proposed": table, "proposed_flags": as_flags(table)}
    facts["action_kinds"] = list(dataset.spec.action.kinds)
    if dataset.spec.action.assumed and dataset.recognition.in_doubt:
        facts["action_kinds"] = None
        facts["actions"] = "may be targets or deltas: no state shows which, so a fit asks"
    elif dataset.spec.action.assumed and not dataset.spec.state:
        facts["actions"] = "judged by their names and ranges, since there is no state"
    return facts | ({"warnings": dataset.warnings} if dataset.warnings else {})


def _spec(spec: Spec) -> dict[str, Any]:
    return {
        "cameras": list(spec.cameras),
        "frame_size": [spec.height, spec.width],
        "fps": spec.fps,
        "action_dim": spec.action.size,
        "state_dim": len(spec.state),
    }


def _policy(path: Path, options: VlaOptions = NO_OPTIONS) -> dict[str, Any]:
    from oneiro.policies.loading import open_policy

    if (own := own_config(path)) and own.residual:
        return inspect_residual(path, own, options) | _spec(own.spec)
    if saved := unnamed_plugin(path):
        config = read_config(path)
        warning = f"Its weights were not read. If you trust the code, add --plugin {saved.factory}."
        facts = _policy_facts(config, {"parameters": saved.parameters}, fingerprint(path))
        return facts | {"warnings": [warning]}
    if runs_in_lerobot(path):
        from oneiro.policies.in_lerobot.checkpoint import open_checkpoint

        foreign = open_checkpoint(path, options, None)
        facts = _policy_facts(foreign.config, foreign.describe(), foreign.fingerprint)
        facts["fps"] = None  # Its files do not say.
        return facts if foreign.picture_sizes else facts | {"frame_size": None}
    checkpoint = open_policy(path, options)
    return _policy_facts(checkpoint.config, checkpoint.describe(), checkpoint.fingerprint)


def _policy_facts(config: PolicyConfig, own: dict[str, Any], weights: str) -> dict[str, Any]:
    """`own` is what only its kind of policy says, and `weights` is their fingerprint."""
    facts = {"kind": "policy", "architecture": config.architecture} | own
    return facts | {"fingerprint": weights, "chunk": config.chunk} | _spec(config.spec)


def _world(path: Path) -> dict[str, Any]:
    import torch

    from oneiro.world_model.video.loading import load_world, own_starts, require_known_tasks

    if is_latent_world(path):
        return inspect_latent_world(path) | _spec(read_latent_config(path).spec)
    world, folder = load_world(path, torch.device("cpu"), torch.bfloat16), own_starts(path)
    config, starts, audit = world.config, None, stored_audit(path)
    if folder.exists():
        starts = open_starts(folder, config.spec, f"The world {path}")
        require_known_tasks(config, starts)
    return {
        "kind": "world",
        "parameters": sum(parameter.numel() for parameter in world.parameters()),
        "fingerprint": fingerprint(path),
        **_spec(config.spec),
        "max_steps": config.max_steps,
        "frame_stride": config.spec.frame_stride,
        "robot_size": list(config.spec.robot_size) or None,
        "robot_chunk": config.robot_chunk,
        "action_kinds": list(config.spec.action.kinds),
        "codec": config.codec.kind,
        "sampler": to_plain(config.sampler),
        "instructions": list(config.instructions),
        "cost_channels": list(config.spec.cost_channels),
        "starts": None if starts is None else _kinds(starts),
        **_of_keyframe_store(starts),
        "held_out": config.fit.get("held_out"),
        "audit": audit and {"trusted": audit.trusted, "reasons": list(audit.reasons)},
        "fidelity": to_plain(config.fidelity),
    }


def _start_pool(starts: StartPool) -> dict[str, Any]:
    facts = {"kind": "starts", "starts": len(starts), "kinds": _kinds(starts)}
    return facts | _spec(starts.config.spec) | _of_keyframe_store(starts)


def _of_keyframe_store(starts: StartPool | None) -> dict[str, Any]:
    if not isinstance(starts, KeyframeStore):
        return {}
    cells = {cell for _, cell in starts.tasks()}
    return {"keyframes": len(starts.keyframes), "cells": len(cells), "checksums": "not checked"}


def _kinds(starts: StartPool) -> dict[str, int]:
    starts.instructions()  # Reads every start.
    return dict(Counter(moment.kind for moment in starts.moments))


def _run(path: Path) -> dict[str, Any]:
    run = RunFolder(path)
    record, rows = run.read(), run.read_metrics()
    results = {folder.name: read_evaluation(folder) for folder in run.saved_evaluations()}
    checkpoints = run.saved_checkpoints()
    for folder in checkpoints:
        _policy(folder)
    return {
        "kind": "run",
        "iterations": rows[-1]["iteration"] if rows else 0,
        "planned_iterations": record.settings.get("iterations"),
        "device": record.device,
        "policy": _policy(run.policy)["fingerprint"] if run.policy.exists() else None,
        "checkpoints": [folder.name for folder in checkpoints],
        "evaluations": {
            name: {"measured_success": r.success, "episodes": r.episodes, "verdict": r.verdict}
            for name, r in results.items()
        },
    }


def _rounds(path: Path) -> dict[str, Any]:
    run = ImproveFolder(path)
    record, rounds = run.read(), run.finished_rounds()
    return {
        "kind": "run",
        "rounds": len(rounds),
        "planned_rounds": record.settings["rounds"],
        "promoted_rounds": [result.number for result in rounds if result.promoted],
        "real_episodes": run.real_episodes(),
        "device": record.device,
        "policy": _policy(run.policy)["fingerprint"] if run.policy.exists() else None,
    }
