"""Starting a process in any interpreter, keeping its last output, and ending it for certain."""

from __future__ import annotations

import fcntl
import os
import signal
import socket
import subprocess
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from oneiro.core.errors import OneiroError

KEPT_OUTPUT_BYTES, SHOWN_LINES = 8192, 12
# Our folder's parent may be site-packages, whose NumPy and MuJoCo must not hide the child's own.
# So this package is imported by its path, and nothing beside it becomes visible.
BOOTSTRAP = """\
import sys
from importlib.util import module_from_spec, spec_from_file_location
spec = spec_from_file_location("oneiro", sys.argv[1])
sys.modules["oneiro"] = module_from_spec(spec)
spec.loader.exec_module(sys.modules["oneiro"])
if "" in sys.path:
    sys.path.remove("")
from oneiro.envs.host import main
main()
"""
PACKAGE = Path(__file__).resolve().parents[1] / "__init__.py"


class Child:
    """Runs `envs.host`. Whatever it starts in turn ends with it."""

    def __init__(self, python: str, environ: Mapping[str, str]) -> None:
        self.connection, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        try:
            self._process = subprocess.Popen(
                [python, "-u", "-c", BOOTSTRAP, str(PACKAGE), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,  # LIBERO's first import would ask a terminal a question.
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environ,
                pass_fds=(theirs.fileno(), lifeline),
                start_new_session=True,  # Its own group, which Ctrl-C does not reach.
            )
            _kill_when_closed(lifeline, self._process.pid)
        except OSError as error:
            self.connection.close()
            os.close(self._lifeline)
            raise OneiroError(
                f"The interpreter {python} cannot be run ({error.strerror}). "
                "Check --python, or run `oneiro setup` again."
            ) from None
        finally:
            theirs.close()
            os.close(lifeline)
        # Not in `end`, which another thread may call while this one reads.
        weakref.finalize(self, self.connection.close)
        self.pid = self._process.pid
        self._output, self._ended, self._ending = b"", False, threading.Lock()
        self._reader = threading.Thread(target=self._keep_output, daemon=True)
        self._reader.start()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def end(self, grace: float = 0) -> int:
        """From any thread, any number of times. Returns the exit status."""
        with self._ending:
            if not self._ended:
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(grace)
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, signal.SIGKILL)
                self._ended = True  # Only now, since Ctrl-C may cut the wait short.
                os.close(self._lifeline)
            return self._process.wait()

    def last_output(self) -> str:
        """Once it has ended."""
        self._reader.join(1)
        lines = self._output.decode(errors="replace").splitlines()
        return "\n".join([line for line in lines if line.strip()][-SHOWN_LINES:])

    def _keep_output(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            while piece := os.read(output.fileno(), KEPT_OUTPUT_BYTES):
                self._output = (self._output + piece)[-KEPT_OUTPUT_BYTES:]


def _kill_when_closed(pipe: int, group: int) -> None:
    """Have Linux kill the group once the pipe's other end closes, as it does however we die.

    A watching thread in the child could not: stuck native code holds the interpreter's lock.
    Elsewhere the child ends when it next reads from us.
    """
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)
