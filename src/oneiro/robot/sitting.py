"""One sitting at the robot: its episodes, their outcomes, and what happens on a fault."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Protocol

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.data import layout
from oneiro.data.dataset import Dataset
from oneiro.data.label_file import Label
from oneiro.data.recorded_proposals import proposal_key
from oneiro.robot.agenda import Played, Turn, next_turn, played_in, set_aside_in
from oneiro.robot.checks import pose_warnings
from oneiro.robot.controller import Controller, Player, Reading
from oneiro.robot.keys import ENTER, QUIT, Keys
from oneiro.robot.session import Session
from oneiro.robot.spool import Spool

LATE_SECONDS = 1.0
OUTCOMES, AGAIN = {"s": True, "f": False}, "r"


class Arm(Protocol):
    def observe(self) -> Reading: ...

    def send(self, action: np.ndarray) -> None: ...

    def hold(self) -> None:
        """Keeps it where it was last sent."""

    def go_home(self) -> None: ...

    def wait(self, seconds: float) -> None: ...


class Recorder(Protocol):
    def require_appendable(self, root: Path, columns: Mapping[str, int]) -> None:
        """`columns` are the sizes of those that the robot itself does not give."""

    def append(
        self, root: Path, columns: Mapping[str, int], rows: Iterable[Reading], task: str
    ) -> None:
        """The dataset gains the whole episode, or stays as it was."""


class Sitting:
    def __init__(
        self,
        session: Session,
        folder: Path,
        players: Mapping[str, Player],
        arm: Arm,
        recorder: Recorder,
        keys: Keys,
    ) -> None:
        self._session, self._players = session, players
        self._arm, self._recorder, self._keys = arm, recorder, keys
        self._roots = {role: (folder / path).resolve() for role, path in session.datasets.items()}
        self._key = proposal_key(session.base.fingerprint or session.base.policy)

    def run(self, task: str = "") -> bool:
        """False after a fault, which has been shown. `task` is for a session with none."""
        played: dict[str, list[Played]] = {role: [] for role in self._players}
        for role, root in self._roots.items():
            for destination in (root, set_aside_in(root)):
                self._recorder.require_appendable(destination, self._columns(role))
            root.parent.mkdir(parents=True, exist_ok=True)
            played[role] = played_in(root)
        try:
            if first := next_turn(self._session, played, task):
                self._warm_up(first.task)
            while turn := next_turn(self._session, played, task):
                prompt = f"{turn.prompt} Enter starts the robot, Q quits."
                if self._keys.ask(prompt, ENTER) == QUIT or (key := self._episode(turn)) == QUIT:
                    _say("Run the same command to go on from here.")
                    return True
                if key in OUTCOMES:
                    played[turn.role].append(Played(turn.task, OUTCOMES[key]))
                self._arm.go_home()
        except Exception as error:  # A driver may raise anything.
            self._stop_for(error)
            return False
        _say("All are recorded. Run `oneiro improve` again, with --resume.")
        return True

    def _columns(self, role: str) -> dict[str, int]:
        return {self._key: self._players[role].chunk * self._session.spec.action.size}

    def _warm_up(self, task: str) -> None:
        """A first call is slow, and shows whether the policy runs at all. Nothing is sent."""
        reading, player = self._arm.observe(), list(self._players.values())[-1]
        for _ in range(2):
            began = time.perf_counter()
            Controller(player, Scene(self._session.seed, 0), task).step(reading)
        if (seconds := time.perf_counter() - began) * player.spec.fps > 1:
            _say(
                f"A call of the policy takes {1000 * seconds:.0f} ms. The robot waits that long at "
                f"its last target, every {player.chunk} steps."
            )
        for warning in pose_warnings(self._session, reading.get(layout.STATE, np.zeros(0))):
            _say(f"warning: {warning}")

    def _episode(self, turn: Turn) -> str:
        """The key that settled it. Whatever was played is saved, however it ends."""
        root, key = self._roots.get(turn.role), None
        with tempfile.TemporaryFile(dir=root and root.parent) as file:
            rows = Spool(file)
            try:
                try:
                    key = self._play(turn, rows if root else None)
                finally:
                    self._arm.hold()
                if root and len(rows) and key not in OUTCOMES:
                    question = "Stopped. S: success, F: failure, R: set it aside and play it again."
                    key = self._keys.ask(question, "".join([*OUTCOMES, AGAIN]))
            finally:
                if root and len(rows):
                    self._save(turn, root, rows, OUTCOMES.get(key or ""))
        return key if key and (key == QUIT or len(rows) or not root) else AGAIN

    def _play(self, turn: Turn, rows: Spool | None) -> str | None:
        """Returns the key that ended it, if one did."""
        session, arm = self._session, self._arm
        controller = Controller(
            self._players[turn.role], Scene(session.seed, turn.number), turn.task
        )
        _say("Running. S: success, F: failure, any other key stops the robot.")
        for _ in range(session.max_steps) if session.max_steps else count():
            began = time.perf_counter()
            reading = arm.observe()
            if (seconds := time.perf_counter() - began) > LATE_SECONDS:
                raise OneiroError(f"A frame came {seconds:.1f} s late. Check the cameras' cables.")
            action = controller.step(reading)
            if key := self._keys.pressed():
                return key
            sent = time.perf_counter()
            arm.send(action)
            if rows is not None:
                rows.add({**reading, layout.ACTION: action, self._key: controller.proposal.ravel()})
            # Time that a call has taken is not made up for, since the robot would move too fast.
            arm.wait(sent + 1 / session.spec.fps - seconds - time.perf_counter())
        return None

    def _save(self, turn: Turn, root: Path, rows: Spool, success: bool | None) -> None:
        destination = set_aside_in(root) if success is None else root
        self._recorder.append(destination, self._columns(turn.role), rows, turn.task)
        if success is None:
            _say("Saved, and set aside: it has no outcome, and will be played again.")
            return
        dataset = Dataset(root, use_flags=False)
        dataset.label_file.save([Label(len(dataset) - 1, success)])
        _say(f"Saved: a {'success' if success else 'failure'} of {len(rows)} steps.")

    def _stop_for(self, error: Exception) -> None:
        with suppress(Exception):  # The connection may be what failed.
            self._arm.hold()
        cause = error if isinstance(error, OneiroError) else f"{type(error).__name__}: {error}"
        _say(f"Stopped by a fault: {cause}")
        self._keys.ask(
            "The robot is sent no further motion. It may go limp when it is disconnected, so "
            "support it first. Enter disconnects it.",
            ENTER,
        )


def _say(line: str) -> None:
    print(line, flush=True)
