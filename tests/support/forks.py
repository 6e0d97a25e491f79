"""Processes that begin with PyTorch and the trainers imported, which takes each about 10 s.

They are forked from one server, and never from pytest, whose threads and patches they must lack.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        *("torch._dynamo", "torch.distributed.run", "torch.utils.tensorboard"),
        *(
            "oneiro.cli.train",
            "oneiro.algorithms.grpo.trainer",
            "oneiro.pipeline.finetune.stages",
            "oneiro.pipeline.improve",
        ),
    ]
)


def start(main, words, outputs=(), **environment):
    """Runs `main(words)` on one thread. `outputs` are files for its stdout and stderr."""
    environ = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    process = CONTEXT.Process(target=_enter, args=(main, list(map(str, words)), outputs, environ))
    process.start()
    return process


def run(main, words, timeout, **environment):
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        process = start(main, words, outputs, **environment)
        process.join(timeout)
        if process.is_alive():
            process.terminate()
            raise subprocess.TimeoutExpired(words, timeout)
        return subprocess.CompletedProcess(words, process.exitcode, *map(Path.read_text, outputs))


def _enter(main, words, outputs, environ):
    os.environ.clear()
    os.environ.update(environ)
    torch.set_num_threads(1)
    for descriptor, path in enumerate(outputs, start=1):
        with path.open("wb") as file:
            os.dup2(file.fileno(), descriptor)
    sys.exit(main(words))
