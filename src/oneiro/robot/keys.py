"""Single keys from standard input, which may be a terminal or a pipe.

Only that input counts. A listener on the whole desktop would start the robot from another window.
"""

from __future__ import annotations

import os
import select
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

STDIN = 0
ENTER, QUIT = "\n", "q"
POLL_SECONDS = 0.1


class Keys:
    def __init__(self, interrupted: Callable[[], bool]) -> None:
        self._interrupted = interrupted

    def pressed(self, seconds: float = 0) -> str | None:
        """An interrupt, and the end of the input, both count as Q."""
        return QUIT if self._interrupted() else _typed(seconds)

    def ask(self, prompt: str, choices: str) -> str:
        """One of `choices`, or Q. What was typed before the question does not answer it."""
        _prompt(prompt)
        while True:
            if (key := self.pressed(POLL_SECONDS)) and key in choices + QUIT:
                return key

    def await_enter(self, prompt: str) -> None:
        """Or Q. It waits even after an interrupt, and a second one ends LeRobot itself."""
        _prompt(prompt)
        while _typed(POLL_SECONDS) not in (ENTER, QUIT):
            pass


def _prompt(text: str) -> None:
    if os.isatty(STDIN):
        termios.tcflush(STDIN, termios.TCIFLUSH)
    print(text, flush=True)


def _typed(seconds: float) -> str | None:
    if not select.select([STDIN], [], [], seconds)[0]:
        return None
    return os.read(STDIN, 1).decode("latin-1").lower().replace("\r", ENTER) or QUIT


@contextmanager
def unbuffered_terminal() -> Iterator[None]:
    """Within it, a key arrives without Enter."""
    if not os.isatty(STDIN):
        yield
        return
    before = termios.tcgetattr(STDIN)
    tty.setcbreak(STDIN)
    try:
        yield
    finally:
        with suppress(termios.error):  # The terminal may have been closed.
            termios.tcsetattr(STDIN, termios.TCSAFLUSH, before)
