"""For each kind of input: a small valid sample, its real reader, and what its result must be."""

from __future__ import annotations

import hashlib
import json
import shutil
import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pyarrow.parquet as pq

from oneiro.algorithms.fitting.settings import WorldFitSettings
from oneiro.algorithms.grpo.settings import TrainSettings
from oneiro.cli import compare
from oneiro.config import recipes
from oneiro.core.files import format_stamp, read_document, write_document, write_json
from oneiro.core.interfaces import Scene
from oneiro.core.libero import LIBERO_ENV
from oneiro.core.monitor import SILENT
from oneiro.core.records import from_plain, to_plain
from oneiro.core.spec import WORLD_FILE, Spec
from oneiro.data import layout, media, starts
from oneiro.data.dataset import Dataset
from oneiro.data.episode import Episode
from oneiro.data.label_file import Label
from oneiro.data.proposal import propose
from oneiro.data.writer import DatasetWriter
from oneiro.envs.libero.init_states import read_init_states
from oneiro.evaluation import results, tally
from oneiro.evaluation.comparison.schedule import Schedule
from oneiro.integrations.codeworld.keyframe_store import KeyframeStore
from oneiro.integrations.initial_states import open_starts, read_actions, read_start
from oneiro.pipeline.finetune.settings import FinetuneRecipe
from oneiro.policies.detection import architecture_of
from oneiro.policies.folders import own_config
from oneiro.runs.folder import RunFolder, RunRecord
from oneiro.wire import binary, openpi, tagged_json, values
from oneiro.wire.calls import Caller
from oneiro.workflows.inspection import inspect
from oneiro.world_model.video.config import WorldConfig

SPEC = replace(LIBERO_ENV, height=16, width=16, cost_channels=("bump",))
STARTER = recipes.SHIPPED.parent / "starter"
EPISODES, STEPS = 3, 6
ENCODINGS = {"binary": binary, "json": tagged_json, "msgpack": openpi}


class MisreadError(Exception):
    """A reader gave what it should have refused."""


def require(holds: object, what: str) -> None:
    if not holds:
        raise MisreadError(what)


@dataclass(frozen=True)
class Target:
    write: Callable[[Path], object]
    read: Callable[[Path], Any]
    files: tuple[str, ...] = ("**/*",)
    """Patterns of those to damage."""
    names_file: bool = True
    """Whether each refusal must. A message has none, and two results may be wrong only together."""

    def paths(self, folder: Path) -> list[Path]:
        return sorted(path for files in self.files for path in folder.glob(files) if path.is_file())


def _require_text(*texts: object) -> None:
    require(all(isinstance(text, str) for text in texts), "text of another type")
    require(all(t == t.encode(errors="replace").decode() for t in texts), "unprintable text")


def _require_spec(spec: Spec) -> None:
    action = spec.action
    require(np.isfinite([action.rest, action.center, action.scale]).all(), "an action's range")
    _require_text(*spec.cameras, *spec.state, *action.names, *spec.cost_channels)


def _storable(record: object) -> str:
    """Whatever is read is also printed, or written into a run."""
    return json.dumps(to_plain(record), indent=1, ensure_ascii=False).encode().decode()


def sample_episode(number: int) -> Episode:
    """Each frame is of one grey, which tells its episode and step."""
    steps, random = np.arange(STEPS), np.random.default_rng(number)
    greys = (12 * (number * STEPS + steps)).astype(np.uint8)
    return Episode(
        instruction=f"task {number % 2}",
        frames=np.tile(greys.reshape(-1, 1, 1, 1, 1), (1, 2, SPEC.height, SPEC.width, 3)),
        states=random.random((STEPS, len(SPEC.state)), np.float32),
        actions=random.random((STEPS, SPEC.action.size), np.float32),
        success=steps > 3 + number,
        violations=(steps == number)[:, None],
        scene=Scene(7, number),
    )


def _picture(number: int = 0, step: int = 0) -> np.ndarray:
    return media.stack_views(sample_episode(number).frames)[step]


def _write_dataset(folder: Path, video: bool = False) -> None:
    with closing(DatasetWriter(folder, layout.Origin("sample", SPEC, STEPS, {}), video)) as writer:
        writer.append([sample_episode(number) for number in range(EPISODES)])
    (folder / layout.STATS).unlink()  # Only LeRobot reads it.


def _write_v2_dataset(folder: Path) -> None:
    _write_dataset(folder)
    rows, info = pq.read_table(folder / "data"), json.loads((folder / layout.INFO).read_text())
    for name in ("data", "meta"):
        shutil.rmtree(folder / name)
    template = "{episode_chunk:03d}-{episode_index:06d}.parquet"
    write_json(folder / layout.INFO, info | {"codebase_version": "v2.1", "data_path": template})
    for number in range(EPISODES):
        name = template.format(episode_chunk=0, episode_index=number)
        pq.write_table(rows.slice(number * STEPS, STEPS), folder / name)
    lines = {
        layout.V2_TASKS: [{"task_index": n, "task": f"task {n}"} for n in range(2)],
        layout.V2_EPISODES: [{"episode_index": n, "length": STEPS} for n in range(EPISODES)],
    }
    for name, table in lines.items():
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in table))


def _write_arrays(folder: Path) -> None:
    np.save(folder / "rgb.npy", sample_episode(1).frames)
    np.save(folder / "actions.npy", np.stack([sample_episode(n).actions for n in range(2)], axis=1))


def _write_flags(folder: Path) -> None:
    _write_dataset(folder)
    (folder / layout.FLAGS).write_text('episode,success,notes\n0,no,\n1,yes,"late, slow"\n2,1,\n')


def _write_labels(folder: Path) -> None:
    _write_dataset(folder)
    Dataset(folder).label_file.save([Label(0, True, 3, {"drop": (1, 2)}), Label(2, False)])


def _read_dataset(folder: Path, cameras: tuple[str, ...] | None = None) -> Any:
    dataset = Dataset(folder)
    spec, episodes = dataset.spec, list(dataset.stream(range(len(dataset)), cameras))
    _require_spec(spec)
    _require_text(*dataset.tasks)
    require(dataset.max_steps > 0, "the step limit")
    for episode in episodes:
        require(episode.actions.shape[1:] == (spec.action.size,), "the actions' shape")
        require(np.isfinite(episode.actions).all() and np.isfinite(episode.states).all(), "NaN")
        require(all(type(part) is int for part in episode.scene or ()), "a scene's numbers")
        require(episode.instruction not in ("None", "[]", "{}"), "an instruction that is no text")
    return episodes, propose(dataset)


def _read_metadata(folder: Path) -> Any:
    """It only says where episodes lie, so each must still have its own frames and actions."""
    found = _read_dataset(folder)
    for number, episode in enumerate(found[0]):
        own = sample_episode(number)
        require(np.array_equal(episode.actions, own.actions), "another episode's actions")
        greys = episode.frames[:, :, 8, 8].astype(int) - own.frames[:, :1, 8, 8]
        require(np.abs(greys).max() < 6, "other frames")
    return found


def _checked_starts(batch: starts.StartBatch) -> starts.StartBatch:
    count = len(batch)
    require(batch.frames.shape == (count, 5, 2, SPEC.height, SPEC.width, 3), "the frames' shape")
    require(batch.actions.shape == (count, 4, SPEC.action.size), "the actions' shape")
    require(np.isfinite(batch.actions).all(), "an action that is not finite")
    require(batch.steps.dtype.kind == "i" and batch.steps.min() >= 0, "a step")
    if batch.states is not None:
        require(batch.states.ndim == 2 and not np.isinf(batch.states).any(), "a state")
    require(len(batch.cells) in (0, count), "cells for only some starts")
    require(all(type(cell.row) is int and cell.row >= 0 for cell in batch.cells), "a cell's row")
    _require_text(*batch.instructions, *batch.tasks)
    return batch


def _read_starts(folder: Path) -> Any:
    pool = open_starts(folder, SPEC, "The world")
    _require_spec(pool.config.spec)
    require({moment.kind for moment in pool.moments} <= set(get_args(starts.Kind)), "a kind")
    found = _checked_starts(pool.take(range(len(pool))))
    require(found.states is None or found.states.shape[1] == len(pool.config.spec.state), "a state")
    pool.drop_keyframes_from(STEPS)
    return found, pool.tasks()


def _write_start_files(folder: Path) -> None:
    records = [
        {"image": _picture(0, step), "delta_action": action, "instruction": "task"}
        for step, action in enumerate(sample_episode(0).actions[:5])
    ]
    np.save(folder / "late_kir.npy", np.array(records))
    np.save(folder / "small.npy", np.array([records[0] | {"image": _picture()[::2, ::2]}]))


def _write_starts(folder: Path) -> None:
    moments = [starts.Moment(0, 0, "initial"), starts.Moment(1, 4, "success")]
    batches = (
        starts.StartBatch.at(sample_episode(m.episode), m.step, SPEC.action.rest) for m in moments
    )
    in_cells = (replace(batch, cells=(starts.Cell("cell", 1),)) for batch in batches)
    starts.write_starts(folder, starts.StartsConfig(SPEC), map(starts.start_row, moments, in_cells))


def _write_keyframes(folder: Path) -> None:
    episode, numbers = sample_episode(0), np.arange(EPISODES)
    np.savez_compressed(
        folder / "meta.npz",
        mem_actions=np.stack([episode.actions[:4]] * EPISODES),
        states=episode.states[:EPISODES],
        **{name: [f"{name} {n // 2}" for n in numbers] for name in ("uid", "tcell", "instruction")},
        **dict.fromkeys(("task_id", "t0", "kind"), numbers),
    )
    anchors = np.stack([_picture(number) for number in numbers])
    np.save(folder / "anchor.npy", anchors)
    np.save(whole := folder / "memory.npy", np.stack([anchors] * 4, axis=1))
    sums = (f"{hashlib.sha256(p.read_bytes()).hexdigest()}  {p.name}\n" for p in folder.glob("*y"))
    (folder / "SHA256SUMS").write_text("".join(sorted(sums)))
    for part in range(2):
        content = whole.read_bytes()[10_000 * part :][:10_000]
        (folder / f"memory.npy.part_{part:02d}").write_bytes(content)
    whole.unlink()


def _read_keyframes(folder: Path) -> Any:
    found = _read_starts(folder)
    KeyframeStore(folder).check_sums(SILENT)
    return found


def _write_pictures_and_actions(folder: Path) -> None:
    (folder / "start.png").write_bytes(media.encode_png(_picture(1)))
    (folder / "start.jpg").write_bytes(media.encode_jpeg(_picture(1)))
    np.save(folder / "actions.npy", sample_episode(0).actions)


def _read_pictures_and_actions(folder: Path) -> Any:
    actions = read_actions(folder / "actions.npy", SPEC)
    require(np.isfinite(actions).all(), "an action that is not finite")
    names = "start.png", "start.jpg"
    return actions, [_checked_starts(read_start(folder / name, 0, SPEC)) for name in names]


def _write_init_states(folder: Path) -> None:
    import torch

    torch.save(torch.tensor(sample_episode(0).states), folder / "tensor.pruned_init")
    torch.save(list(sample_episode(0).states), folder / "arrays.pruned_init")
    np.save(folder / "plain.npy", sample_episode(0).states)


def _read_init_states(folder: Path) -> Any:
    names = "tensor.pruned_init", "arrays.pruned_init", "plain.npy"
    return [read_init_states(folder / name) for name in names]


RECIPES = {
    "train": (TrainSettings, "libero-safety"),
    "world": (WorldFitSettings, "tabletop-safe"),
    "improve": (FinetuneRecipe, "tabletop"),
}


def _write_recipes(folder: Path) -> None:
    for command in ("train", "world", "improve"):
        text = (recipes.SHIPPED / command / f"{RECIPES[command][1]}.toml").read_text()
        lines = (line for line in text.splitlines() if line and not line.startswith("#"))
        (folder / f"{command}.toml").write_text("\n".join(lines))


def _read_recipes(folder: Path) -> Any:
    found = []
    for command, (kind, _) in RECIPES.items():
        source, table = recipes.read_recipe(str(folder / f"{command}.toml"), command)
        defaults = to_plain(kind()) if command == "world" else {}
        found.append(from_plain(kind, recipes.merged(defaults, table), source))
    return found


def _write_models(folder: Path) -> None:
    shutil.copyfile(STARTER / "safe/world" / WORLD_FILE, folder / WORLD_FILE)
    shutil.copyfile(STARTER / "baseline/policy.json", folder / "policy.json")


def _read_models(folder: Path) -> Any:
    world = read_document(folder / WORLD_FILE, "world", WorldConfig)
    architecture, policy = architecture_of(folder), own_config(folder)
    for config in (world, policy):
        _require_spec(config.spec)
    return _storable([world, policy, architecture, world.frames_within(), world.latent_shape])


def _write_run(folder: Path) -> None:
    run = RunFolder(folder)
    run.write(RunRecord({"iterations": 2, "seed": 0}, {"policy": "0"}, "cpu", {"oneiro": "1"}))
    rows = (format_stamp("metrics") | {"iteration": n, "imagined/success": 0.5} for n in range(2))
    run.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _read_run(folder: Path) -> Any:
    return _storable(inspect(folder, 1, SILENT))


def _write_results(folder: Path) -> None:
    protocol = results.Protocol("sample", 0, STEPS, 8, 0.0, SPEC.action.rest, {"sample": "1"})
    for name, every in (("baseline", 4), ("new", 2)):
        success, tasks = np.arange(12) % every == 0, ["left", "right", "right"] * 4
        outcomes = success, np.roll(success, 1)[:, None], ["bump"]
        by_task = tally.task_fields(tally.split_rates(tasks, tasks[:2], *outcomes), tasks)
        fields = tally.tally(*outcomes, [n // 2 for n in range(12)]) | by_task
        result = results.Evaluation(policy=name, fingerprint=name, protocol=protocol, **fields)
        write_json(folder / f"{name}.json", result.to_json())
    write_document(folder / "schedule.json", "schedule", Schedule(4, ("a", "b"), 0.5, 0.2, 0.8, 1))


def _read_results(folder: Path) -> Any:
    result = compare.FUNCTION(folder / "baseline.json", folder / "new.json").to_json()
    for score in (result, result["baseline"]):
        require(abs(score["success"] - np.mean(score["outcomes"])) < 0.01, "a rate of no outcomes")
    schedule = read_document(folder / "schedule.json", "schedule", Schedule)
    return _storable([compare.summarise(result), schedule.trials])


def _message() -> dict[str, Any]:
    arrays = {"image": _picture()[:2, :2], "state": sample_episode(0).states[0]}
    return arrays | {"actions": [[0.5, 1], [0, 1]], "prompt": "task", "scene": [7, 0], "on": True}


def _write_message(encoding: str, folder: Path) -> None:
    (folder / f"message.{encoding}").write_bytes(ENCODINGS[encoding].encode(_message()))


def _read_message(encoding: str, folder: Path) -> Any:
    path = folder / f"message.{encoding}"
    return _checked_message(ENCODINGS[encoding].decode(path.read_bytes() if path.exists() else b""))


def _checked_message(message: Any) -> Any:
    entry = partial(values.entry, values.table(message, "the message"))
    state = values.numbers(entry("state"), "state", len(SPEC.state))
    actions = values.numbers(entry("actions"), "actions", None, 2)
    require(np.isfinite(np.float32([*state, *actions.ravel()])).all(), "NaN")
    _require_text(prompt := values.text(entry("prompt"), "prompt"))
    picture, flag = values.picture(entry("image"), "image"), values.flag(entry("on"), "on")
    return state, actions, prompt, picture, flag, values.scene_numbers(entry("scene"), "scene")


def _write_replies(folder: Path) -> None:
    reply = {"ok": True, "result": _message()}
    body, head = binary.encode(reply), b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\n%b\r\n"
    fields = binary.CONTENT_TYPE.encode(), b"Content-Length: %d\r\n" % len(body)
    (folder / "ours.http").write_bytes(head % fields + body)
    (folder / "rpent.http").write_bytes(
        head % (b"application/json", b"") + tagged_json.encode(reply)
    )


def _read_replies(folder: Path) -> Any:
    paths = folder / "ours.http", folder / "rpent.http"
    return [_call_answered_with(path.read_bytes() if path.exists() else b"") for path in paths]


def _call_answered_with(reply: bytes) -> Any:
    """The server is a thread of this process, for this one call."""

    def answer() -> None:
        with suppress(OSError), server.accept()[0] as link:
            link.recv(2**16)
            link.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer, daemon=True).start()
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        with closing(Caller(url, in_binary=True)) as caller:
            return _checked_message(caller.call("sample"))


_write_video_dataset = partial(_write_dataset, video=True)
_read_outcomes = partial(_read_dataset, cameras=())

TARGETS = {
    "start-files": Target(_write_start_files, _read_starts),
    "pictures-and-actions": Target(_write_pictures_and_actions, _read_pictures_and_actions),
    "starts": Target(_write_starts, _read_starts),
    "keyframes": Target(_write_keyframes, _read_keyframes),
    "init-states": Target(_write_init_states, _read_init_states),
    "v3-metadata": Target(_write_video_dataset, _read_metadata, ("meta/**/*",)),
    "v2-metadata": Target(_write_v2_dataset, _read_metadata, ("meta/*",)),
    "rows": Target(_write_dataset, _read_dataset, ("data/**/*",)),
    "videos": Target(_write_video_dataset, _read_dataset, ("videos/**/*",)),
    "wovr-arrays": Target(_write_arrays, _read_dataset),
    "flags": Target(_write_flags, _read_outcomes, (layout.FLAGS,)),
    "labels": Target(_write_labels, _read_outcomes, (layout.LABELS,)),
    "recipes": Target(_write_recipes, _read_recipes),
    "models": Target(_write_models, _read_models),
    "runs": Target(_write_run, _read_run),
    "results": Target(_write_results, _read_results, names_file=False),
    **{
        f"wire-{name}": Target(
            partial(_write_message, name), partial(_read_message, name), names_file=False
        )
        for name in ENCODINGS
    },
    "wire-replies": Target(_write_replies, _read_replies, names_file=False),
}
