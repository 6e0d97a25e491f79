"""One sitting at the robot: its episodes, their outcomes, and what happens on a fault."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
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
from oneiro.robot.agenda import Played, Turn, episode_count, next_turn, played_in, set_aside_in
from oneiro.robot.checks import pose_warnings
from oneiro.robot.controller import Controller, Player, Reading
from oneiro.robot.keys import ENTER, QUIT, Keys
from oneiro.robot.session import Session
from oneiro.robot.spool import Spool

LATE_SECONDS = 1.0
# A pause between two actions may last this long, and this many calls of the policy besides.
STALL_SECONDS, STALL_CALLS = 3.0, 3
OUTCOMES, AGAIN = {"s": True, "f": False}, "r"
ANSWERS = "".join([*OUTCOMES, AGAIN])
QUESTION = (
    "Stopped. S: success, F: failure, R: set it aside and play it again. Each sends the robot to "
    "its first pose. Q quits, and leaves it where it is."
)
HALTED = "Halted. Enter sends the robot on to its first pose. Q quits, and leaves it where it is."


class Arm(Protocol):
    @property
    def is_away(self) -> bool:
        """Whether it has left its first pose, in which it rested without power."""

    def observe(self) -> Reading: ...

    def send(self, action: np.ndarray) -> None: ...

    def hold(self) -> None:
        """Keeps it where it was last sent."""

    def go_home(self, halted: Callable[[], bool]) -> bool:
        """False if it stopped on the way. It asks `halted` before each step."""

    def wait(self, seconds: float) -> None: ...


class Recorder(Protocol):
    def prepare(self, root: Path, columns: Mapping[str, int]) -> None:
        """Refuses a dataset with other columns. These are what the robot itself does not give."""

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
        self._longest_pause = STALL_SECONDS

    def run(self, task: str = "") -> bool:
        """False after a fault, which has been shown. `task` is for a session with none."""
        for role, root in self._roots.items():
            for destination in (root, set_aside_in(root)):
                self._recorder.prepare(destination, self._columns(role))
        played: dict[str, list[Played]] = {role: [] for role in self._players}
        try:
            for role, root in self._roots.items():
                if Spool(root).has_rows():
                    _say("The last sitting left an episode unsaved.")
                    self._save(role)
                played[role] = played_in(root)
            if first := next_turn(self._session, played, task):
                self._warm_up(first.task)
            while turn := next_turn(self._session, played, task):
                prompt = f"{turn.prompt} Enter starts the robot, Q quits."
                if self._keys.ask(prompt, ENTER) == QUIT:
                    break
                if not self._episode(turn, played[turn.role]):
                    break
        except Exception as error:  # A driver may raise anything.
            self._stop_for(error)
            return False
        if self._arm.is_away:
            self._await_release()
        if next_turn(self._session, played, task) is None:
            _say("All are recorded. Run `oneiro improve` again, with --resume.")
        elif self._roots:
            _say("Run the same command to go on from here.")
        return True

    def _columns(self, role: str) -> dict[str, int]:
        return {self._key: self._players[role].chunk * self._session.spec.action.size}

    def _warm_up(self, task: str) -> None:
        """A first call is slow, and shows whether the policy runs at all. Nothing is sent."""
        reading, player = self._arm.observe(), list(self._players.values())[-1]
        for _ in range(2):
            began = time.perf_counter()
            Controller(player, Scene(self._session.seed, 0), task).step(reading)
        seconds = time.perf_counter() - began
        self._longest_pause = STALL_SECONDS + STALL_CALLS * seconds
        if seconds * player.spec.fps > 1:
            _say(
                f"A call of the policy takes {1000 * seconds:.0f} ms. The robot waits that long at "
                f"its last target, every {player.chunk} steps."
            )
        for warning in pose_warnings(self._session, reading.get(layout.STATE, np.zeros(0))):
            _say(f"warning: {warning}")

    def _episode(self, turn: Turn, played: list[Played]) -> bool:
        """False if the person quits. Whatever was played is saved, however it ends."""
        spool = Spool(self._roots[turn.role]) if self._roots else None
        key: str | None = None
        if spool:
            spool.begin(turn.task)
        try:
            try:
                key = self._control(turn, spool)
            finally:
                self._arm.hold()
            if spool and not spool.has_rows():
                return key != QUIT
            if key not in OUTCOMES:
                key = self._keys.ask(QUESTION, ANSWERS)
            if key == QUIT:
                return False
            if key in OUTCOMES:
                played.append(Played(turn.task, OUTCOMES[key]))
            _say("Keep clear while the robot returns to its first pose. Space halts it.")
            if spool:
                self._settle(turn.role, OUTCOMES.get(key))
            # Saving takes long enough for a person to have reached in, so the robot moves first.
            return self._go_home()
        finally:
            if spool and spool.has_rows():
                self._save(turn.role, OUTCOMES.get(key or ""))
            elif spool:
                spool.discard()

    def _control(self, turn: Turn, spool: Spool | None) -> str | None:
        """Returns the key that ended the episode, if one did."""
        session, arm = self._session, self._arm
        controller = Controller(
            self._players[turn.role], Scene(session.seed, turn.number), turn.task
        )
        _say("Running. S: success, F: failure, any other key stops the robot.")
        sent = time.perf_counter()
        for _ in range(session.max_steps) if session.max_steps else count():
            began = time.perf_counter()
            reading = arm.observe()
            if (seconds := time.perf_counter() - began) > LATE_SECONDS:
                raise OneiroError(f"A frame came {seconds:.1f} s late. Check the cameras' cables.")
            action = controller.step(reading)
            if key := self._keys.pressed():
                return key
            # The rest of the chunk was planned for a scene that may have changed since.
            if (pause := time.perf_counter() - sent) > self._longest_pause:
                raise OneiroError(f"This computer stalled for {pause:.0f} s. Close other programs.")
            sent = time.perf_counter()
            arm.send(action)
            if spool:
                proposal = controller.proposal.ravel()
                spool.add({**reading, layout.ACTION: action, self._key: proposal})
            # Time that a call has taken is not made up for, since the robot would move too fast.
            arm.wait(sent + 1 / session.spec.fps - seconds - time.perf_counter())
        return None

    def _go_home(self) -> bool:
        """False if the person quits on the way."""

        def halted() -> bool:
            key = self._keys.pressed()
            return key is not None and key not in ANSWERS  # An answer may be pressed twice.

        while not self._arm.go_home(halted):
            self._arm.hold()
            if self._keys.ask(HALTED, ENTER) == QUIT:
                return False
        return True

    def _destination(self, role: str, success: bool | None) -> Path:
        return set_aside_in(self._roots[role]) if success is None else self._roots[role]

    def _settle(self, role: str, success: bool | None) -> None:
        """Stores the spooled episode's outcome, unless that has been done."""
        if (spool := Spool(self._roots[role])).read().number is None:
            spool.end(success, episode_count(self._destination(role, success)))

    def _save(self, role: str, success: bool | None = None) -> None:
        """Moves the spooled episode into its dataset. After a kill, it goes on where it stopped."""
        self._settle(role, success)
        spool = Spool(root := self._roots[role])
        episode = spool.read()
        destination = self._destination(role, episode.success)
        assert episode.number is not None
        if episode_count(destination) <= episode.number:
            _say("Saving the episode.")
            self._recorder.append(destination, self._columns(role), spool, episode.task)
        if episode.success is None:
            _say("Saved, and set aside: it has no outcome, and will be played again.")
        else:
            dataset = Dataset(root, use_flags=False)
            dataset.label_file.save([Label(len(dataset) - 1, episode.success)])
            _say(f"Saved: a {'success' if episode.success else 'failure'}.")
        spool.discard()

    def _stop_for(self, error: Exception) -> None:
        with suppress(Exception):  # The connection may be what failed.
            self._arm.hold()
        cause = error if isinstance(error, OneiroError) else f"{type(error).__name__}: {error}"
        _say(f"Stopped by a fault: {cause}")
        if any(Spool(root).has_rows() for root in self._roots.values()):
            _say("The episode is kept as it was played. The same command will save it.")
        self._await_release()

    def _await_release(self) -> None:
        self._keys.await_enter(
            "The robot is sent no further motion. It may go limp when it is disconnected, so "
            "support it first. Enter disconnects it."
        )


def _say(line: str) -> None:
    print(line, flush=True)
