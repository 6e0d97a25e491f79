"""Damages small valid inputs, and reads each under a cap on memory and time. It needs Linux.

python benchmarks/fuzzing.py --cases 1000 --seed 0
python benchmarks/fuzzing.py --kinds starts --first 17 --cases 1 --keep DIR   # one case again
"""

from __future__ import annotations

import resource
import shutil
import signal
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import fuzzing_models
import fuzzing_samples
import numpy as np
import tyro
from fuzzing_mutations import damaged
from fuzzing_samples import MisreadError, Target, require

from oneiro.core.errors import OneiroError
from oneiro.core.processes import CONTEXT

TARGETS = fuzzing_samples.TARGETS | fuzzing_models.TARGETS
MEMORY_BYTES, CPU_SECONDS, WAITING_SECONDS = 2 * 2**30, 2, 60
# These are whole after any line.
OPEN_ENDED = (".toml", ".csv", ".jsonl")


class Outcome(NamedTuple):
    verdict: str
    """`read`, `refused`, or what the fault is."""
    detail: str = ""
    seconds: float = 0.0


def comparable(value: Any) -> Any:
    if is_dataclass(value):
        return [comparable(getattr(value, field.name)) for field in fields(value)]
    if isinstance(value, (list, tuple)):
        return list(map(comparable, value))
    return (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


def judged(target: Target, folder: Path, expected: Any) -> tuple[str, str]:
    """`expected`, unless it is None, is the only thing that may be read."""
    try:
        found = target.read(folder)
        require(expected is None or comparable(found) == expected, "a cut file gave other values")
    except MisreadError as error:
        return f"misread: {error}", ""
    except OneiroError as error:
        said, cause = str(error), error.__context__
        while cause and not isinstance(cause, MemoryError):
            cause = cause.__context__
        if cause:
            return "memory: refused only at the cap", said
        named = str(folder) in said or not target.names_file
        return "refused" if named else "unclear: no file is named", said
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        last = [frame for frame in frames if "/oneiro/" in frame.filename][-1:] or frames[-1:]
        place = f"{Path(last[0].filename).name}, {last[0].name}"
        return f"traceback: {type(error).__name__} in {place}", str(error)
    return "read", ""


def work(kind: str, folder: Path, seed: int, cases: range, pipe: Connection) -> None:
    """In a process of its own, which a timer ends even inside a library's C code."""
    warnings.simplefilter("ignore")
    target = TARGETS[kind]
    paths, clean = target.paths(folder), comparable(target.read(folder))
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + MEMORY_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for case in cases:
        chance = Random(f"{seed} {kind} {case}")
        path = chance.choice(paths)
        whole = path.read_bytes()
        content, how = damaged(path.name, whole, chance)
        path.unlink() if content is None else path.write_bytes(content)
        pipe.send(f"{path.name}, {how}")
        began, must_match = time.process_time(), how == "cut" and path.suffix not in OPEN_ENDED
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        signal.alarm(WAITING_SECONDS)
        verdict, said = judged(target, folder, clean if must_match else None)
        signal.setitimer(signal.ITIMER_PROF, 0)
        pipe.send((verdict, said, time.process_time() - began))
        if case != cases[-1]:  # The last is left to be looked at.
            path.write_bytes(whole)


def outcomes(kind: str, place: Path, seed: int, cases: range) -> Iterator[Outcome]:
    """A worker that dies is replaced, and goes on from the next case."""
    sample, folder = place / "sample", place / "damaged"
    sample.mkdir(parents=True)
    TARGETS[kind].write(sample)
    while cases:
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(sample, folder)
        ours, theirs = CONTEXT.Pipe(duplex=False)
        worker = CONTEXT.Process(target=work, args=(kind, folder, seed, cases, theirs), daemon=True)
        worker.start()
        theirs.close()
        damage = None
        with ours, suppress(EOFError):
            while damage := ours.recv():
                verdict, said, seconds = ours.recv()
                yield Outcome(verdict, f"{damage}: {said!r:.300}", seconds)
                cases, damage = cases[1:], None
        worker.join()
        if damage:
            hung = worker.exitcode in (-signal.SIGPROF, -signal.SIGALRM)
            yield Outcome("hang" if hung else f"crash: exit code {worker.exitcode}", damage)
            cases = cases[1:]
        elif cases:
            raise RuntimeError(f"The fuzzer itself failed before case {cases[0]} of {kind}.")


def main(
    cases: int = 1000,
    seed: int = 0,
    kinds: tuple[str, ...] = tuple(TARGETS),
    first: int = 0,
    keep: Path | None = None,
) -> None:
    """`cases` of each kind. `keep` is a new folder for each kind's sample and its last case."""
    faulty = False
    print(f"{'kind':<22}{'read':>7}{'refused':>9}{'faults':>8}{'slowest':>10}")
    with tempfile.TemporaryDirectory() as scratch:
        for kind in kinds:
            place = (keep or Path(scratch)).absolute() / kind
            found = list(outcomes(kind, place, seed, range(first, first + cases)))
            faults = Counter(outcome.verdict for outcome in found)
            read, refused = faults.pop("read", 0), faults.pop("refused", 0)
            slowest = max(outcome.seconds for outcome in found)
            print(
                f"{kind:<22}{read:>7}{refused:>9}{faults.total():>8}{slowest:>8.2f} s", flush=True
            )
            for verdict, count in faults.most_common():
                case = [outcome.verdict for outcome in found].index(verdict)
                print(f"  {count} x {verdict}\n    case {first + case}, {found[case].detail}")
            faulty |= bool(faults)
    raise SystemExit(faulty)


if __name__ == "__main__":
    tyro.cli(main)
