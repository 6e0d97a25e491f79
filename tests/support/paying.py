"""Runs `oneiro` in a world that pays for about one chunk in four. Tests give it to torchrun."""

import os
import signal
import subprocess
import sys
import time
from itertools import count

import forks
import torch
from torch.distributed import run as launcher

from oneiro.algorithms.grpo.update import Grpo
from oneiro.algorithms.grpo.worker import Worker
from oneiro.cli.main import main
from oneiro.core.interrupts import stop_if_asked
from oneiro.world_model.video.imagination import Imagination


def pays_pushing(rows, actions):
    pushes = actions[:, :, 0].mean(dim=1)
    return pushes > pushes.median()


def pay_now_and_then(patch=setattr):
    """The rule looks at one row alone, so that it does not matter which rank has the row."""
    advance = Imagination.advance

    def paid(self, actions, frames):
        found = advance(self, actions, frames)
        pays = torch.sin(20 * (actions[:, 0, 0] + actions[:, 1, 1])) > 0.7
        bumps = torch.sin(20 * actions[:, 2, 0]) > 0.8
        return found._replace(
            success=pays.to(found.success)[:, None].expand_as(found.success),
            costs=bumps.to(found.costs)[:, None, None].expand_as(found.costs),
        )

    patch(Imagination, "advance", paid)


def torchrun(*words, fresh=False, **environment):
    """Unless they are to be `fresh`, the ranks are forked, and so share seconds of imports."""
    script = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, __file__]
    line = [str(word) for word in (*script, *words, "--json")]
    if not fresh:
        forking = ["--start-method", "fork", "--run-path"]
        return forks.run(launcher.main, [*forking, *line], 300, **environment)
    return subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *line],
        env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
        capture_output=True, text=True, timeout=300,
    )  # fmt: skip


def die_in(doomed):
    update = Grpo.update

    def dying(self, experience, iteration, *rest):
        if iteration == doomed and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        return update(self, experience, iteration, *rest)

    Grpo.update = dying


def signal_in(doomed, name):
    """The launcher is signalled in a rollout that would outlast its grace."""
    roll_out, calls = Worker.roll_out, count(1)

    def endless(self, *arguments):
        if next(calls) == doomed:
            if os.environ["RANK"] == "0":
                os.kill(os.getppid(), signal.Signals[name])
            for _ in range(6000):
                stop_if_asked()
                time.sleep(0.02)
        return roll_out(self, *arguments)

    Worker.roll_out = endless


if __name__ == "__main__":
    signal_in(int(os.environ.get("SIGNAL_IN", "0")), os.environ.get("SIGNAL"))
    pay_now_and_then()
    die_in(int(os.environ.get("DIE_IN", "0")))
    try:
        sys.exit(main([word.replace("{rank}", os.environ["RANK"]) for word in sys.argv[1:]]))
    except SystemExit as stop:
        if stop.code:  # To succeed, a forked rank must return.
            raise
