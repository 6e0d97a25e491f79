"""Kills, full disks, Ctrl-C, SIGTERM and second writers, at random moments of the long commands.

python benchmarks/faults.py --seed 0

Each trial runs one command on `tabletop` at a tiny size, does one thing to it, resumes it, and
compares it with a run that nothing happened to. Every other trial strikes at a random time, and the
rest just before a random change to a file, since a clock would seldom find those moments. It needs
Linux. It prints one JSON object, and exits with 1 if `faults` is not empty.
"""

from __future__ import annotations

import errno
import hashlib
import importlib
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SECONDS_TO_HANG, SECONDS_FOR_WORKERS = 300, 30
# Before this, the command has not been entered.
SECONDS_TO_BEGIN = 0.05
# A real fit saves once a minute, which these would never reach.
SAVE_EVERY_SECONDS = 0.2
STOPS = {"kill": signal.SIGKILL, "ctrl-c": signal.SIGINT, "sigterm": signal.SIGTERM}
STATUS = {"kill": -signal.SIGKILL, "ctrl-c": 130, "sigterm": 143, "full disk": 1}
HIDDEN = ".fitted.json", ".oneiro-files"
FORK = multiprocessing.get_context("fork")
# The commands are forked from a process that has these, so that no moment falls in an import.
IMPORTS = (
    "torch._dynamo", "matplotlib.figure", "matplotlib.backends.backend_svg", "av", "mujoco",
    "tensorboard.summary.writer.record_writer", "oneiro.cli.flags", "oneiro.cli.improve",
    "oneiro.envs.tabletop.simulator", "oneiro.pipeline.finetune.stages", "oneiro.pipeline.improve",
)  # fmt: skip

RESIDUAL = """
budget = 52
rounds = 2
cameras = ["front"]
eval = { episodes = 6, videos = 0 }
residual.fit = { steps = 100, critic_steps = 20, batch = 32 }
residual.train = { iterations = 20, batch = 16 }
"""
FINETUNE = """
extends = "tabletop"
budget = 26
rounds = 1
clone_rounds = [1]
clone = {{ steps = 4, batch = 8 }}
eval = {{ episodes = 8, videos = 0 }}
audit = {{ videos = 0 }}
keyframes = {{ keyframes = 0 }}
collect = {{ noise = [0.06, 0.06, 0.08, 0.25] }}

[fit]
init = {world}
videos = 0
dynamics_fit = {{ steps = 4, batch = 16, rate = 1e-6 }}
head_fit = {{ steps = 4, batch = 16, rate = 1e-6 }}

[train]
iterations = 2
checkpoint_every = 1
keyframe_share = 0.0
eval = {{ episodes = 2 }}
grpo = {{ groups = 2, group_size = 4 }}
"""


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    kills: int = 10
    """Trials of each command, as are the next four."""
    full_disks: int = 4
    interrupts: int = 2
    terminations: int = 2
    rivals: int = 1
    commands: tuple[str, ...] = ()
    """All of them by default."""


@dataclass(frozen=True)
class Command:
    words: tuple[object, ...]
    results: tuple[str, ...]
    """Patterns of the files that must equal those of an undisturbed run."""
    finished: Callable[[Path], list[Path]]
    """The files of finished work, which resuming must neither lose nor write again."""
    unsaved_steps: int = 0
    """Those of its longest stage that keeps no checkpoint, and so begins again after Ctrl-C."""


def commands(inputs: Path, starter: Path) -> dict[str, Command]:
    baseline, episodes, alone = starter / "baseline", inputs / "episodes", ("--workers", 1)
    stages = [
        word for part in ("codec", "dynamics", "head")
        for word in (f"--{part}-fit.steps", 6, f"--{part}-fit.batch", 16)
    ]  # fmt: skip
    return {
        "collect": Command(
            ("collect", "tabletop", "--policy", "expert", "--noise", 0.25, "--episodes", 20,
             "--cameras", "front", "--workers", 2),
            ("data/**/*", "videos/**/*", "meta/**/*"),
            counted_shards,
        ),
        "fit policy": Command(
            ("fit", "policy", episodes, "--steps", 30, "--batch", 4, *alone),
            ("*.safetensors", "policy.json"),
            lambda out: [],
        ),
        "fit world": Command(
            ("fit", "world", episodes, "--recipe", "tabletop", *stages, "--videos", 1,
             "--dynamics.width", 32, "--dynamics.blocks", 1, "--dynamics.ffn", 32,
             "--dynamics.heads", 2, *alone),
            ("*.safetensors", "videos/*"),
            lambda out: [],
        ),
        "train": Command(
            ("train", "--policy", baseline, "--world", starter / "world", "--iterations", 4,
             "--grpo.groups", 3, "--grpo.group-size", 4, "--checkpoint-every", 2,
             "--eval.every", 3, "--eval.episodes", 2, "--keyframe-share", 0, *alone),
            ("policy/*", "checkpoints/000004/**/*.safetensors", "metrics.jsonl"),
            lambda out: files(out, "checkpoints/[0-9]*/**/*"),
        ),
        "distill": Command(
            ("distill", starter / "world", "--policy", baseline, "--rollouts", 8,
             "--fidelity-groups", 1, *stages, *alone),
            ("*.safetensors", "starts/*"),
            lambda out: [],
        ),
        "eval": Command(
            ("eval", "tabletop", "--policy", baseline, "--baseline", "random", "--episodes", 6,
             "--videos", 1, "--violation-videos", 1, *alone),
            ("result.json", "episodes/*/data/**/*", "videos/*", "violations/*",
             "records/*/*.png", "records/*/*.mp4"),
            lambda out: [],
        ),
        "residual": Command(
            ("improve", inputs / "residual.toml", "--env", "tabletop", "--policy", baseline,
             "--encoder", inputs / "encoder", *alone),
            ("rounds/*/episodes/data/**/*", "rounds/*/world/*.safetensors", "rounds/*/round.json",
             "rounds/*/train/policy/*.safetensors", "rounds/*/train/metrics.jsonl"),
            finished_stages,
            unsaved_steps=120,
        ),
        "finetune": Command(
            ("improve", inputs / "finetune.toml", *alone),
            ("rounds/*/episodes/data/**/*", "rounds/*/[cw]*/*.safetensors", "rounds/*/round.json",
             "rounds/*/train/policy/*.safetensors", "rounds/*/train/metrics.jsonl"),
            finished_stages,
        ),
    }  # fmt: skip


def files(folder: Path, *patterns: str) -> list[Path]:
    found = (path for pattern in patterns for path in folder.glob(pattern))
    return sorted(path for path in found if path.is_file() and path.name[0] != ".")


def counted_shards(dataset: Path) -> list[Path]:
    if not (info := dataset / "meta/info.json").is_file():
        return []
    count = -(-json.loads(info.read_text())["total_episodes"] // 16)
    return files(dataset, *(f"**/file-{number:03d}.*" for number in range(count)))


def finished_stages(run: Path) -> list[Path]:
    stages = "clone/*", "world/*.safetensors", "audit/*", "train/policy/*", "evaluation/result.json"
    shards = [path for own in run.glob("rounds/*/episodes") for path in counted_shards(own)]
    return shards + files(run, "rounds/*/round.json", *(f"rounds/*/{stage}" for stage in stages))


def contents(out: Path, patterns: tuple[str, ...]) -> dict[str, str]:
    """A hash of each file, less the timings in a log."""

    def untimed(path: Path) -> bytes:
        if path.suffix != ".jsonl":
            return path.read_bytes()
        rows = map(json.loads, path.read_text().splitlines())
        timed = "time/", "speed/"
        return repr(
            [sorted(i for i in r.items() if not i[0].startswith(timed)) for r in rows]
        ).encode()

    return {
        str(path.relative_to(out)): hashlib.sha256(untimed(path)).hexdigest()
        for path in files(out, *patterns)
    }


def stamps(paths: list[Path]) -> dict[Path, tuple[int, int]]:
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths if path.exists()}


@dataclass(frozen=True)
class Blow:
    kind: str
    seconds: float | None = None
    """Of the command's own CPU time, so that a busy machine shifts no moment."""
    change: int | None = None
    """The number of the change to a file before which it strikes."""
    size_limit: int = 0
    """Of files, once the disk is full. With none, creating a file or folder fails instead."""


class Run:
    """One command in a process group of its own, as a shell would start it."""

    def __init__(self, words: tuple[object, ...], out: Path, blow: Blow | None = None) -> None:
        self._changes, self._steps = FORK.RawValue("i"), FORK.RawValue("i")
        self._struck_at, self._blow, self._place = FORK.RawValue("d"), blow, str(out.parent)
        reading, writing = os.pipe()
        line = [*map(str, words), "--out", str(out)]
        self._seconds = FORK.RawValue("d")
        self._process = FORK.Process(target=self._main, args=(line, writing))
        self._process.start()
        os.close(writing)
        self.pid, self._output = self._process.pid or 0, os.fdopen(reading, errors="replace")

    @property
    def changes(self) -> int:
        return self._changes.value

    def wait(self) -> Run:
        self._process.join(SECONDS_TO_HANG)
        ended = time.monotonic()
        self.status, self.seconds = self._process.exitcode, self._seconds.value
        self.steps, self.struck = self._steps.value, bool(self._struck_at.value)
        self.seconds_to_stop = ended - self._struck_at.value
        # Every worker holds the pipe, so it ends when the last of them does.
        said: list[str] = []
        reader = threading.Thread(target=lambda: said.append(self._output.read()))
        reader.start()
        reader.join(SECONDS_FOR_WORKERS)
        if orphans := reader.is_alive():
            os.killpg(self.pid, signal.SIGKILL)
        reader.join()
        self._output.close()
        self.orphans, self.said = orphans, said[0]
        return self

    def _main(self, line: list[str], output: int) -> None:
        import torch
        from torch.optim.optimizer import register_optimizer_step_post_hook

        from oneiro.cli.main import main
        from oneiro.training import fit_loop

        os.setpgid(0, 0)
        for stream in (1, 2):
            os.dup2(output, stream)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        torch.seed()  # As in a new process.
        fit_loop.SAVE_EVERY_SECONDS = SAVE_EVERY_SECONDS
        register_optimizer_step_post_hook(self._count_step)
        self._is_full = False
        sys.addaudithook(self._watch)
        if self._blow and self._blow.seconds is not None:
            threading.Thread(
                target=self._strike_at, args=(self._blow.seconds,), daemon=True
            ).start()
        status = main(line)
        self._blow, self._seconds.value = None, time.process_time()
        sys.exit(status)

    def _strike_at(self, seconds: float) -> None:
        while (left := seconds - time.process_time()) > 0:
            time.sleep(max(left, 0.002))
        self._strike()

    def _count_step(self, *_: object) -> None:
        self._steps.value += 1

    def _watch(self, event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if not (writes or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")):
            return
        # Only `rmtree` names a file without its folder.
        if (path := str(arguments[0])).startswith(self._place) or event == "os.remove":
            self._changes.value += 1
            if self._blow and self._blow.change == self.changes:
                self._strike()
            if self._is_full and (writes or event == "os.mkdir") and not os.path.exists(path):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)

    def _strike(self) -> None:
        if (blow := self._blow) is None:
            return
        self._struck_at.value = time.monotonic()
        if blow.kind == "kill":  # It alone, so that its workers must notice.
            os.kill(os.getpid(), signal.SIGKILL)
        elif blow.kind in STOPS:
            os.killpg(0, STOPS[blow.kind])
        elif blow.size_limit:
            resource.setrlimit(resource.RLIMIT_FSIZE, (blow.size_limit, blow.size_limit))
        else:
            self._is_full = True


class Trials:
    """Those of one command."""

    def __init__(self, command: Command, place: Path) -> None:
        self._command, self._place, self._out = command, place, place / "out"
        self._whole = succeeding(self._fresh(None).wait())
        print(
            f"Undisturbed: {self._whole.seconds:.1f} s, {self._whole.changes} changes",
            file=sys.stderr,
        )
        self._expected = contents(self._out, command.results)
        assert all(files(self._out, pattern) for pattern in command.results)

    def blow(self, kind: str, timed: bool, chance: random.Random) -> Blow:
        limit = chance.choice([0, int(2 ** chance.uniform(6, 13))]) if kind == "full disk" else 0
        if timed:
            return Blow(
                kind,
                seconds=chance.uniform(SECONDS_TO_BEGIN, self._whole.seconds),
                size_limit=limit,
            )
        return Blow(kind, change=chance.randint(1, self._whole.changes), size_limit=limit)

    def suffer(self, blow: Blow) -> tuple[Run, list[str]] | None:
        """None if the command was over before the blow could matter."""
        run = self._fresh(blow).wait()
        unharmed = not run.struck or (blow.kind == "full disk" and run.status == 0)
        if unharmed and not (run.status or list(self._differences())):
            return None
        return run, [*self._faults_of_stopping(run, blow), *self._faults_of_resuming(run, blow)]

    def meet_rival(self, change: int) -> list[str]:
        """The first is held still meanwhile, or it might end before the second began."""
        first = self._fresh(None)
        while first.changes < change:
            time.sleep(0.001)
        os.kill(first.pid, signal.SIGSTOP)
        faults = []
        for flags in ((), ("--resume",), ("--overwrite",)):
            second = Run((*self._command.words, *flags), self._out).wait()
            if second.status != 1 or "still writing" not in second.said or second.changes:
                faults.append(f"a second run with {flags} was not refused: {second.said[-200:]}")
        os.kill(first.pid, signal.SIGCONT)
        if first.wait().status:
            return [*faults, f"the first run failed: {first.said[-300:]}"]
        return [*faults, *self._differences()]

    def early_change(self, chance: random.Random) -> int:
        return chance.randint(1, self._whole.changes // 3)

    def _fresh(self, blow: Blow | None) -> Run:
        shutil.rmtree(self._place, ignore_errors=True)
        self._place.mkdir()
        return Run((*self._command.words, "--resume"), self._out, blow)

    def _faults_of_stopping(self, run: Run, blow: Blow) -> Iterator[str]:
        if run.status != STATUS[blow.kind]:
            yield f"it ended with status {run.status}: {run.said[-300:]}"
        if blow.kind != "kill" and "Traceback" in run.said:
            yield f"it showed a traceback: {run.said[-1500:]}"
        if run.orphans:
            yield "a worker outlived it"
        told = run.said.rpartition("error: ")[2]
        if blow.kind == "full disk" and not (str(self._place) in told and "--resume" in told):
            yield f"its message lacks the path or the remedy: {told[-300:]}"

    def _faults_of_resuming(self, run: Run, blow: Blow) -> Iterator[str]:
        before = stamps(self._command.finished(self._out))
        resumed = Run((*self._command.words, "--resume"), self._out).wait()
        if resumed.status:
            yield f"it did not resume: {resumed.said[-600:]}"
            return
        if changed := before.items() - stamps(list(before)).items():
            yield f"finished work was lost or redone: {min(changed)[0]}"
        repeated = run.steps + resumed.steps - self._whole.steps
        if blow.kind in ("ctrl-c", "sigterm") and not 0 <= repeated <= self._command.unsaved_steps:
            yield f"{repeated} optimiser steps were not saved"
        yield from self._differences()

    def _differences(self) -> Iterator[str]:
        if changed := contents(self._out, self._command.results).items() ^ self._expected.items():
            yield f"the result differs in {sorted({name for name, _ in changed})}"
        if litter := [path for path in self._place.rglob(".*") if path.name not in HIDDEN]:
            yield f"it left {litter[0]}"


def succeeding(run: Run) -> Run:
    if run.status != 0:
        raise SystemExit(f"An undisturbed command failed:\n{run.said}")
    return run


def campaign(settings: Settings, scratch: Path) -> dict[str, Any]:
    from fuzzing_models import write_encoder

    from oneiro.workflows.demo import STARTER

    known = commands(scratch, STARTER)
    recording = *known["collect"].words, "--frames", "png", "--episodes", 10, "--workers", 1
    succeeding(Run(recording, scratch / "episodes").wait())
    world = json.dumps(str(STARTER / "world"))
    (scratch / "finetune.toml").write_text(FINETUNE.format(world=world))
    (scratch / "residual.toml").write_text(RESIDUAL)
    write_encoder(scratch / "encoder")
    wanted = settings.kills, settings.full_disks, settings.interrupts, settings.terminations
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    slowest: dict[str, float] = defaultdict(float)
    faults: list[str] = []

    def note(name: str, kind: str, trial: object, found: list[str]) -> None:
        counts[name][kind] += 1
        faults.extend(f"{name}, {trial}: {fault}" for fault in found)
        print(name, trial, *(found or ["passed"]), sep=" | ", file=sys.stderr, flush=True)

    for name in settings.commands or known:
        trials = Trials(known[name], scratch / "trial")
        for kind, count in zip(("kill", "full disk", "ctrl-c", "sigterm"), wanted, strict=True):
            chance = random.Random(f"{settings.seed} {name} {kind}")
            while (done := counts[name][kind]) < count:
                if outcome := trials.suffer(blow := trials.blow(kind, done % 2 == 0, chance)):
                    note(name, kind, blow, outcome[1])
                    if kind in ("ctrl-c", "sigterm"):
                        slowest[name] = max(slowest[name], round(outcome[0].seconds_to_stop, 2))
        chance = random.Random(f"{settings.seed} {name} rival")
        for _ in range(settings.rivals):
            change = trials.early_change(chance)
            note(name, "second run", f"second run at change {change}", trials.meet_rival(change))
    return {"trials": counts, "most_seconds_to_stop": slowest, "faults": faults}


def main() -> None:
    import tyro  # Not above, since every worker imports this file.

    settings = tyro.cli(Settings, description=__doc__)
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    for name in IMPORTS:
        importlib.import_module(name)
    with tempfile.TemporaryDirectory(prefix="oneiro-faults-") as scratch:
        result = campaign(settings, Path(scratch).resolve())
    print(json.dumps(result, indent=1))
    sys.exit(bool(result["faults"]))


if __name__ == "__main__":
    main()
