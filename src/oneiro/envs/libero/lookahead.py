"""Looking ahead in a simulator that cannot be copied."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable

import numpy as np

from oneiro.wire import binary


def in_a_fork(play: Callable[[], np.ndarray]) -> np.ndarray:
    """Run `play` in a fork, so that nothing here moves. It must not render.

    robosuite keeps state in its controllers, grippers and sensors as well as in MuJoCo.
    """
    reading, writing = os.pipe()
    if (fork := os.fork()) == 0:
        try:
            with open(writing, "wb") as pipe:
                pipe.write(binary.encode(play()))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        reply = pipe.read()
    os.waitpid(fork, 0)
    if not reply:
        raise RuntimeError("the expert's look ahead failed")
    return np.asarray(binary.decode(reply))
