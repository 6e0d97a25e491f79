"""Kills, full disks, Ctrl-C and second writers. benchmarks/faults.py does the same at random."""

import ctypes
import errno
import os
import platform
import resource
import shutil
import signal
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from paying import pays_pushing
from scenes import TINY_WORLD, dot_episode

from oneiro.algorithms.fitting.rotation import Rotation
from oneiro.algorithms.grpo import trainer
from oneiro.algorithms.grpo.update import Grpo
from oneiro.algorithms.grpo.worker import Worker
from oneiro.api.claims import claimed
from oneiro.backend.weights import write_tensors
from oneiro.core.files import (
    beside,
    read_document,
    staged_folder,
    write_bytes,
)
from oneiro.core.interrupts import deferred_interrupt, sigterm_as_interrupt
from oneiro.core.monitor import SILENT
from oneiro.core.ownership import RECORD, begin_record, foreign_files
from oneiro.core.pools import worker_pool
from oneiro.core.space import NoRoomError
from oneiro.data import layout
from oneiro.data.dataset import Dataset
from oneiro.data.media import encode_video
from oneiro.data.writer import DatasetWriter
from oneiro.pipeline.loop import remove_leftovers
from oneiro.policies.vla import stored
from oneiro.runs.fit_folder import FitFolder
from oneiro.runs.folder import RunFolder
from oneiro.training.fit_loop import Schedule, Setup, fit
from oneiro.training.logs import MetricLog
from oneiro.training.optimizers import FitOptimizer

pytestmark = pytest.mark.slow

M_PERTURB = -6


class Killed(BaseException):
    pass


def kills(monkeypatch, prepare, work):
    """Yields once for each change that `work` makes to a folder, having killed it there."""
    for fatal in count():
        prepare()
        changes = count()

        def mortal(change, changes=changes, fatal=fatal):
            def changed(*arguments, **options):
                if next(changes) >= fatal:
                    raise Killed
                return change(*arguments, **options)

            return changed

        with monkeypatch.context() as patch, suppress(Killed):
            for name in ("rename", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, mortal(getattr(os, name)))
            work()
            assert fatal > 1
            return
        yield


@contextmanager
def size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def signal_at(monkeypatch, owner, name, call, number=signal.SIGINT):
    """Sends the signal as that call begins. Returns a list that grows with each call."""
    original, calls = getattr(owner, name), []

    def signalling(*arguments):
        calls.append(None)
        if len(calls) == call:
            signal.raise_signal(number)
        return original(*arguments)

    monkeypatch.setattr(owner, name, signalling)
    return calls


def weights(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def emptied(folder):
    shutil.rmtree(folder)
    folder.mkdir()


def test_a_folder_is_old_or_new_wherever_its_replacement_is_killed(tmp_path, monkeypatch):
    out = tmp_path / "out"

    def write(text):
        with staged_folder(out) as folder:
            for name in "ab":
                (folder / name).write_text(text)

    for _ in kills(monkeypatch, lambda: (emptied(tmp_path), write("old")), lambda: write("new")):
        with claimed(out):
            assert (out / "a").read_text() == (out / "b").read_text()


def test_a_dataset_resumes_wherever_overwriting_it_is_killed(dots, tmp_path, monkeypatch):
    origin = read_document(dots / layout.ORIGIN, "dataset", layout.Origin)
    monkeypatch.setattr("oneiro.data.writer.dataset_statistics", lambda *_: {})

    def write(files, afresh=False):
        with closing(DatasetWriter(tmp_path, origin, False, afresh=afresh)) as writer:
            for number in range(files):
                writer.append([dot_episode(number, 2)])

    for _ in kills(monkeypatch, lambda: (emptied(tmp_path), write(3)), lambda: write(1, True)):
        assert (tmp_path / layout.ORIGIN).is_file()  # Without it, the folder is a stranger's.
        write(1)
        assert len(list(tmp_path.glob("data/*/*.parquet"))) == len(Dataset(tmp_path))


@pytest.mark.parametrize("ending", ["finished", "overwritten"])
def test_a_fit_keeps_all_its_checkpoints_or_none(tmp_path, monkeypatch, ending):
    place, stages = FitFolder(tmp_path / "out", {}), {"codec.safetensors", "head.safetensors"}

    def begin():
        place.open(resume=False, overwrite=True)
        for name in stages:
            (place.work / name).touch()

    end = place.discard if ending == "finished" else lambda: place.open(False, True)
    for _ in kills(monkeypatch, begin, end):
        place.open(resume=True, overwrite=False)
        assert set(weights(place.work)) in (stages, set())


def test_a_run_that_is_being_cleared_has_no_checkpoint_without_its_log(tmp_path, monkeypatch):
    run = RunFolder(tmp_path)
    checkpoint = [run.checkpoints / "000001" / name for name in "ab"]

    def fill():
        begin_record(tmp_path)
        for path in (run.metrics, *checkpoint):
            write_bytes(path, b"")

    for _ in kills(monkeypatch, fill, run.clear):
        assert not run.saved_checkpoints() or all(map(Path.exists, (run.metrics, *checkpoint)))


def test_only_the_leftovers_of_finished_outputs_are_removed(tmp_path):
    for name in ("world/a", ".world.fitting/a", ".student.fitting/a"):
        write_bytes(tmp_path / name, b"")
    remove_leftovers(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"world", ".student.fitting"}


def save_as_torch_does(path):
    stored._write(path, path, {"a": torch.zeros(2**15)}, {})


WRITERS = {
    "a.json": lambda path: write_bytes(path, bytes(2**17)),
    "a.safetensors": lambda path: write_tensors(path, {"a": torch.zeros(2**15)}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_names_the_file_and_keeps_the_old_one(tmp_path, name):
    (path := tmp_path / name).write_text("old")
    with pytest.raises(NoRoomError) as lack, size_limit(2**16):
        WRITERS[name](path)
    assert lack.value.filename == str(path)
    assert [found.read_text() for found in tmp_path.iterdir()] == ["old"]


def test_a_full_disk_is_recognised_under_a_torch_file(tmp_path):
    out = tmp_path / "out"
    with pytest.raises(NoRoomError, match="out"), size_limit(2**16), staged_folder(out) as folder:
        save_as_torch_does(folder / "a.pt")
    assert list(tmp_path.iterdir()) == []


def test_a_file_is_not_begun_if_only_part_of_its_name_fits_in_the_record(tmp_path):
    begin_record(tmp_path)
    with pytest.raises(NoRoomError), size_limit((tmp_path / RECORD).stat().st_size + 3):
        write_bytes(tmp_path / "small.txt", b"a")
    assert foreign_files(tmp_path) == []


@pytest.mark.parametrize("nested", [False, True])
def test_a_full_disk_names_the_output_whose_record_it_stopped(tmp_path, nested):
    if nested:
        begin_record(tmp_path)
    with pytest.raises(NoRoomError) as lack, size_limit(1):
        begin_record(tmp_path / "out")
    assert lack.value.filename == str(tmp_path / "out")


def test_a_full_disk_under_tensorboard_fails_the_caller_and_no_thread(tmp_path):
    log = MetricLog(RunFolder(tmp_path), 0)
    (events,) = tmp_path.glob("tensorboard/*")
    events.write_bytes(bytes(2**16))
    with pytest.raises(NoRoomError, match="tfevents"), size_limit(2**16):
        log.add(1, {"a": 1.0})


@pytest.fixture
def clone(dots):
    return "fit", "policy", dots, "--steps", 4, "--batch", 2, "--workers", 1


def test_a_fit_that_ends_on_a_full_disk_says_so_and_is_not_trained_again(
    oneiro, clone, tmp_path, monkeypatch
):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    line = *clone, "--out", tmp_path / "policy"
    steps = signal_at(monkeypatch, FitOptimizer, "step", call=0)
    with monkeypatch.context() as patch:
        patch.setattr("oneiro.policies.mini.MiniPolicy.export", refuse)
        message = oneiro.refuses(*line)
    assert f"no room to write {tmp_path / 'policy'} (No space left" in message
    assert "--resume" in message
    assert oneiro(*line)["steps"] == len(steps) == 4


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_cloning_saves_when_told_to_stop(oneiro, clone, tmp_path, monkeypatch, number, status):
    oneiro(*clone, "--out", tmp_path / "whole")
    assert "--overwrite" in oneiro.refuses(*clone, "--out", tmp_path / "whole", "--resume")
    line = *clone, "--out", tmp_path / "parts", "--resume"
    steps = signal_at(monkeypatch, FitOptimizer, "step", 2, number)
    assert (oneiro.call(*line), len(steps)) == (status, 2)
    assert "seed: 0 against 1" in oneiro.refuses(*line, "--seed", 1)
    assert oneiro(*line) == oneiro(*line)
    assert len(steps) == 4
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole")
    assert "seed: 0 against 1" in oneiro.refuses(*line, "--seed", 1)
    assert not beside(tmp_path / "parts", "fitting").exists()


def test_another_clone_takes_the_place_of_an_unfinished_one(oneiro, clone, tmp_path, monkeypatch):
    steps = signal_at(monkeypatch, FitOptimizer, "step", 2)
    assert oneiro.call(*clone, "--out", tmp_path / "policy") == 130
    oneiro(*clone, "--out", tmp_path / "policy", "--seed", 1)
    assert "Starting again" in oneiro.err
    assert len(steps) == 2 + 4


def test_a_world_saves_at_ctrl_c_and_ends_the_same(oneiro, dots, dot_world, tmp_path, monkeypatch):
    line = "fit", "world", dots, "--out", tmp_path / "world", *TINY_WORLD, "--videos", 0, "--resume"
    steps = signal_at(monkeypatch, FitOptimizer, "step", 8)  # In the head, after two whole stages.
    assert oneiro.call(*line) == 130
    oneiro(*line)
    assert len(steps) == 4 * 3 + 2
    assert weights(tmp_path / "world") == weights(dot_world)


def test_a_resumed_fit_holds_the_same_sample_and_saves_tied_weights(tmp_path, monkeypatch):
    def fitted(checkpoint):
        torch.manual_seed(0)
        model, held = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)), []
        model[1].weight = model[0].weight
        rotation = Rotation([2**30] * 40, lambda new: held.append(new) or 3, torch.device("cpu"), 0)
        setup = Setup(checkpoint, renew=lambda steps: rotation.renew(steps, batch=1))

        def loss(_):
            return (model(torch.rand(1)) - sum(held[-1]) / 320).square().sum()

        fit("line", model, loss, Schedule(10, 0.1), SILENT, setup)
        return [weight.item() for weight in model.parameters()], held[-1]

    whole = fitted(None)
    signal_at(monkeypatch, FitOptimizer, "step", 5)
    with pytest.raises(KeyboardInterrupt):
        fitted(tmp_path / "line")
    assert fitted(tmp_path / "line") == fitted(tmp_path / "line") == whole


def test_training_drops_a_rollout_or_a_look_at_once(oneiro, train, head, tmp_path, monkeypatch):
    head(pays_pushing)
    whole, parts = RunFolder(tmp_path / "whole"), RunFolder(tmp_path / "parts")
    oneiro(*train, "--iterations", 2, "--out", whole.path)
    line = *train, "--iterations", 2, "--out", parts.path, "--resume"
    updates = signal_at(monkeypatch, Grpo, "update", call=0)
    signal_at(monkeypatch, Worker, "roll_out", 2, signal.SIGTERM)
    assert (oneiro.call(*line), len(updates)) == (143, 1)
    signal_at(monkeypatch, trainer, "evaluate_periodically", 1)
    assert oneiro.call(*line) == 130
    assert "imagined/success" not in parts.read_metrics()[-1]
    oneiro(*line)
    assert len(updates) == 2
    assert weights(parts.policy) == weights(whole.policy)
    assert [list(row) for row in parts.read_metrics()] == [
        list(row) for row in whole.read_metrics()
    ]


def test_a_run_that_gave_up_does_not_train_on_when_resumed(oneiro, train, head, tmp_path):
    """`improve` may by then have measured the round's clone, and would credit that to this run."""
    head(lambda rows, _: [0.0] * len(rows))
    line = *train, "--out", tmp_path / "run", "--resume", "--patience"
    for _ in range(2):
        assert "never succeeds" in oneiro.refuses(*line, 1)
    assert len(RunFolder(tmp_path / "run").read_metrics()) == 2
    assert "after 2 iterations in a row" in oneiro.refuses(*line, 2)


def test_ctrl_c_waits_for_episodes_that_have_been_played(oneiro, tmp_path, monkeypatch):
    pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")
    signal_at(monkeypatch, DatasetWriter, "append", 1)
    flags = "--policy", "expert", "--episodes", 1, "--workers", 1, "--cameras", "front"
    assert oneiro.call("collect", "tabletop", *flags, "--out", tmp_path) == 130
    assert len(Dataset(tmp_path)) == 1


def test_a_repeated_sigterm_does_not_cut_saving_short_but_a_second_ctrl_c_does():
    def reached(*numbers):
        with suppress(KeyboardInterrupt), sigterm_as_interrupt(), deferred_interrupt():
            saved = False
            for number in numbers:
                signal.raise_signal(number)
            saved = True
        return saved

    assert reached(signal.SIGTERM, signal.SIGTERM)
    assert not reached(signal.SIGINT, signal.SIGINT)


def test_workers_outlast_a_signal_to_the_group_but_not_a_broken_pool():
    with worker_pool(2) as pool:
        answers = [pool.submit(os.getpid) for _ in range(2)]
        workers = [process.pid for process, _ in pool._started]
        for pid in workers:  # They are still starting.
            os.kill(pid, signal.SIGINT)
            os.kill(pid, signal.SIGTERM)
        assert {answer.result() for answer in answers} <= set(workers)
        waits = [pool.submit(signal.pause) for _ in workers]
        os.kill(workers[0], signal.SIGKILL)
        assert all(isinstance(wait.exception(), BrokenExecutor) for wait in waits)


def test_a_lost_worker_gets_a_message(oneiro, clone, tmp_path, monkeypatch):
    def broken(*_):
        raise BrokenExecutor

    monkeypatch.setattr(ThreadPoolExecutor, "submit", broken)
    assert "fewer --workers" in oneiro.refuses(*clone, "--out", tmp_path / "policy")


@pytest.mark.parametrize("command", ["fit policy", "keyframes", "export"])
def test_every_command_with_an_output_claims_it(oneiro, tmp_path, monkeypatch, command):
    # Each claim then stands for another process.
    monkeypatch.setattr("oneiro.api.claims.FileLock", lambda path, **_: FileLock(path, timeout=0))
    with claimed(out := tmp_path / "out"):
        assert "still writing" in oneiro.refuses(*command.split(), tmp_path, "--out", out)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's M_PERTURB")
def test_a_video_does_not_depend_on_what_memory_held_before():
    """A resumed command's videos differed. Only a CPU with AVX-512 can show it."""
    pytest.importorskip("av", reason="needs PyAV")
    cells = np.random.default_rng(0).integers(0, 255, (16, 40, 3), dtype=np.uint8)
    picture = cells.repeat(16, axis=0).repeat(16, axis=1)
    frames, videos = [picture[:, 3 * step : 3 * step + 516] for step in range(16)], set()
    for filling in (1, 200, 0):  # The last turns it off.
        ctypes.CDLL(None).mallopt(M_PERTURB, filling)
        videos.add(encode_video(frames, 10, "mp4"))
    assert len(videos) == 1
