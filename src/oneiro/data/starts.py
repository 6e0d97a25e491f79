"""Initial states, from which a world model imagines, and the folder that stores them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from oneiro.core.errors import OneiroError
from oneiro.core.files import check_stamp, format_stamp, read_document, write_document
from oneiro.core.spec import MEMORY_FRAMES, Spec
from oneiro.data.episode import Episode
from oneiro.data.faults import reading
from oneiro.data.npy import as_float32

_MINE_AGAIN = "Mine the starts again with `oneiro keyframes`."
STARTS_FILE, STARTS_TABLE = "starts.json", "starts.parquet"
MAX_STORE_BYTES, GROUP_BYTES = 8 * 2**30, 4 * 2**20
# What is copied of a pool that is too large for a store.
SAMPLE_BYTES = 2**30

Kind = Literal["initial", "success", "failure", "violation", "keyframe"]

_COLUMNS = {
    "kind": pa.string(),
    "episode": pa.int64(),
    "step": pa.int64(),
    "instruction": pa.string(),
    "frames": pa.binary(),
    "actions": pa.list_(pa.float64()),
    "state": pa.list_(pa.float64()),
}
# Empty in every row or in none. Older stores lack them.
_CELL_COLUMNS = {"cell": pa.string(), "cell_row": pa.int64()}


class Cell(NamedTuple):
    """A benchmark's task at one level."""

    name: str
    row: int
    """Of the task in a cost model's table."""


@dataclass(frozen=True)
class StartBatch:
    frames: np.ndarray
    """[N, 5, V, H, W, 3] the episode's first frame, then the four that end at the initial state"""
    actions: np.ndarray
    """[N, 4, D] the actions that led to those four"""
    steps: np.ndarray
    """[N] how far into its episode each initial state lies"""
    instructions: tuple[str, ...]
    states: np.ndarray | None = None
    """[N, S] the robot's true state at each initial state, where it is known, and otherwise NaN"""
    cells: tuple[Cell, ...] = ()
    """One for each initial state, or none at all."""

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def tasks(self) -> tuple[str, ...]:
        """What a channel mask is looked up by."""
        return tuple(cell.name for cell in self.cells) or self.instructions

    @classmethod
    def joined(cls, batches: Sequence[StartBatch]) -> StartBatch:
        states = [batch.states for batch in batches if batch.states is not None]
        known = len(states) == len(batches) and len({part.shape[1] for part in states}) == 1
        return cls(
            np.concatenate([batch.frames for batch in batches]),
            np.concatenate([batch.actions for batch in batches]),
            np.concatenate([batch.steps for batch in batches]),
            tuple(text for batch in batches for text in batch.instructions),
            np.concatenate(states) if known else None,
            tuple(cell for batch in batches for cell in batch.cells),
        )

    @classmethod
    def at(cls, episode: Episode, step: int, rest: tuple[float, ...]) -> StartBatch:
        """Before the episode began, the robot is taken to have held still at frame 0.

        `rest` counts only for an episode that has none of its own.
        """
        held = rest if episode.rest is None else episode.rest
        memory = np.maximum(np.arange(step - MEMORY_FRAMES + 1, step + 1), 0)
        frames = episode.frames[[0, *memory]]
        led_there = episode.actions[np.maximum(memory - 1, 0)]
        actions = np.where((memory > 0)[:, None], led_there, held).astype(np.float32)
        state = episode.states[None, step] if episode.states.size else None
        return cls(frames[None], actions[None], np.array([step]), (episode.instruction,), state)

    @classmethod
    def from_picture(
        cls, views: np.ndarray, instruction: str, rest: tuple[float, ...]
    ) -> StartBatch:
        """An episode's start, from its [V, H, W, 3] first frame."""
        frames = np.stack([views] * (1 + MEMORY_FRAMES))
        actions = np.array([rest] * MEMORY_FRAMES, np.float32)
        return cls(frames[None], actions[None], np.array([0]), (instruction,))


@dataclass(frozen=True)
class Moment:
    """Where an initial state comes from."""

    episode: int
    step: int
    kind: Kind


@dataclass(frozen=True)
class StartsConfig:
    spec: Spec
    seen_scenes: tuple[str, ...] = ()


def start_row(moment: Moment, start: StartBatch) -> dict[str, object]:
    clip = start.frames[0]
    row: dict[str, object] = {
        "kind": moment.kind,
        "episode": moment.episode,
        "step": moment.step,
        "instruction": start.instructions[0],
        # Raw pixels, since neighbouring initial states compress better together than as PNGs.
        "frames": (clip[0] if (clip == clip[0]).all() else clip).tobytes(),
        "actions": start.actions.ravel().tolist(),
        "state": start.states[0].tolist() if start.states is not None else [],
    }
    if start.cells:
        row["cell"], row["cell_row"] = start.cells[0]
    return row


def write_starts(folder: Path, config: StartsConfig, rows: Iterable[dict[str, Any]]) -> None:
    """A group of rows at a time, so that no more than that is ever in memory."""
    stamp = {key: str(value) for key, value in format_stamp("starts").items()}
    schema = pa.schema(_COLUMNS | _CELL_COLUMNS, stamp)
    with pq.ParquetWriter(
        folder / STARTS_TABLE, schema, compression="zstd", compression_level=17,
        use_dictionary=False, write_statistics=False, write_page_checksum=True,
    ) as writer:  # fmt: skip
        group: list[dict[str, Any]] = []
        for row in rows:
            group.append(row)
            if sum(len(member["frames"]) for member in group) >= GROUP_BYTES:
                writer.write_table(pa.Table.from_pylist(group, schema))
                group = []
        if group:
            writer.write_table(pa.Table.from_pylist(group, schema))
    write_document(folder / STARTS_FILE, "starts", config)


def read_starts_config(folder: Path) -> StartsConfig:
    if not (folder / STARTS_FILE).is_file():
        raise OneiroError(
            f"{folder} holds no starts. Mine some with `oneiro keyframes DATASET --out {folder}`, "
            "or name others with --starts."
        )
    return read_document(folder / STARTS_FILE, "starts", StartsConfig)


class StartPool:
    """Initial states to draw from. `files` is the pattern of the folder's files that hold them."""

    def __init__(
        self, folder: Path, config: StartsConfig, moments: list[Moment], files: str
    ) -> None:
        self.folder, self.config, self.moments, self.files = folder, config, moments, files
        self.cameras = config.spec.cameras
        is_initial = np.array([moment.kind == "initial" for moment in moments], bool)
        self.initial, self.keyframes = np.flatnonzero(is_initial), np.flatnonzero(~is_initial)

    def __len__(self) -> int:
        return len(self.moments)

    def instructions(self) -> list[str]:
        return list(dict.fromkeys(instruction for instruction, _ in self.tasks()))

    def tasks(self) -> list[tuple[str, Cell | None]]:
        """Each instruction and cell that go together in an initial state."""
        starts = (self.take([n]) for n in range(len(self)))
        return list(dict.fromkeys((s.instructions[0], next(iter(s.cells), None)) for s in starts))

    def drop_keyframes_from(self, step: int) -> None:
        """Never draw a keyframe that would have no steps left."""
        self.keyframes = self.keyframes[[self.moments[n].step < step for n in self.keyframes]]

    def take(self, positions: Sequence[int] | np.ndarray) -> StartBatch:
        raise NotImplementedError

    def choose(self, count: int, keyframe_share: float, seed: int) -> np.ndarray:
        """Positions for `take`. Each is a keyframe with probability `keyframe_share`."""
        random = np.random.default_rng(seed)
        from_keyframes = random.binomial(count, keyframe_share)
        pools = ((self.initial, count - from_keyframes), (self.keyframes, from_keyframes))
        drawn = [
            random.choice(pool, size, replace=size > len(pool)) for pool, size in pools if size
        ]
        return np.concatenate(drawn)

    def draw(self, count: int, keyframe_share: float, seed: int) -> StartBatch:
        return self.take(self.choose(count, keyframe_share, seed))


class Starts(StartPool):
    """A store of initial states, seen through the given cameras."""

    def __init__(self, folder: Path, cameras: Sequence[str] = ()) -> None:
        config = read_starts_config(folder)
        spec, path = config.spec, folder / STARTS_TABLE
        self._views = spec.views(spec.with_cameras(cameras, folder).cameras)
        self._frame_shape = (len(spec.cameras), spec.height, spec.width, 3)
        with reading(path, remedy=_MINE_AGAIN):
            file = pq.ParquetFile(path.absolute(), page_checksum_verification=True)
            stamp = {k.decode(): v.decode() for k, v in (file.schema_arrow.metadata or {}).items()}
            check_stamp(stamp, "starts", path)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if sum(group.total_byte_size for group in groups) > MAX_STORE_BYTES:
                raise OneiroError(
                    f"{path} unpacks to more than the limit of {MAX_STORE_BYTES >> 30} GiB. "
                    "Mine fewer starts."
                )
            self._table = _checked(file.read(), spec)
            columns = (self._table[name].to_pylist() for name in ("episode", "step", "kind"))
            moments = [Moment(*values) for values in zip(*columns, strict=True)]
        super().__init__(folder, config, moments, STARTS_TABLE)
        self.cameras = tuple(spec.cameras[view] for view in self._views)

    def take(self, positions: Sequence[int] | np.ndarray) -> StartBatch:
        with reading(self.folder / STARTS_TABLE, remedy=_MINE_AGAIN):
            rows = [self._table.slice(position, 1).to_pylist()[0] for position in positions]
            clips = (np.frombuffer(row["frames"], np.uint8) for row in rows)
            whole = (1 + MEMORY_FRAMES, *self._frame_shape)
            frames = [np.broadcast_to(c.reshape(-1, *self._frame_shape), whole) for c in clips]
            actions = np.array([row["actions"] for row in rows], np.float32)
            states = np.array([row["state"] for row in rows], np.float32)
            return StartBatch(
                frames=np.stack(frames)[:, :, self._views],
                actions=actions.reshape(len(rows), MEMORY_FRAMES, self.config.spec.action.size),
                steps=np.array([row["step"] for row in rows]),
                instructions=tuple(row["instruction"] for row in rows),
                states=states if self.config.spec.state else None,
                cells=tuple(Cell(row["cell"], row["cell_row"]) for row in rows if "cell" in row),
            )


def _checked(table: pa.Table, spec: Spec) -> pa.Table:
    """So that a damaged start is refused now, and not when it is first drawn."""
    has_cells = "cell" in table.column_names and table["cell"].null_count < len(table)
    types = _COLUMNS | _CELL_COLUMNS if has_cells else _COLUMNS
    table = table.select(list(types))

    def require(name: str, holds: object, what: str) -> None:
        if not holds:
            raise ValueError(f"'{name}' must hold {what} for each start")

    def numbers(name: str, size: int) -> np.ndarray:
        sizes = pc.list_value_length(table[name]).unique().to_pylist()
        require(name, set(sizes) <= {size}, f"{size} numbers")
        return as_float32(pc.list_flatten(table[name]).to_numpy())

    for name in types:
        require(name, not table[name].null_count, "a value")
    table = table.cast(pa.schema(types))
    require("kind", set(table["kind"].to_pylist()) <= set(get_args(Kind)), "a known kind")
    for name, kind in types.items():
        if kind == pa.int64():
            require(name, (table[name].to_numpy() >= 0).all(), "a whole number from 0")
    actions = numbers("actions", MEMORY_FRAMES * spec.action.size)
    require("actions", np.isfinite(actions).all(), "finite numbers")
    if spec.state:  # NaN stands for a state that is not known.
        require("state", not np.isinf(numbers("state", len(spec.state))).any(), "finite numbers")
    sizes = set(pc.binary_length(table["frames"]).unique().to_pylist())
    whole = {3 * spec.pixels * count for count in (1, 1 + MEMORY_FRAMES)}
    require("frames", sizes <= whole, f"pictures of the size in {STARTS_FILE}")
    return table


def copy_starts(pool: StartPool, folder: Path) -> None:
    """Store any pool in our own format, with the cameras that it is seen through.

    Of one that is too large for that, an evenly spread sample is stored.
    """
    folder.mkdir()
    state = pool.config.spec.state if len(pool) and pool.take([0]).states is not None else ()
    spec = replace(pool.config.spec, cameras=pool.cameras, state=state)
    size = 3 * spec.pixels * (len(pool) + MEMORY_FRAMES * len(pool.keyframes))
    every = -(-size // SAMPLE_BYTES) if size > MAX_STORE_BYTES else 1
    rows = (start_row(pool.moments[n], pool.take([n])) for n in range(0, len(pool), every))
    write_starts(folder, replace(pool.config, spec=spec), rows)
