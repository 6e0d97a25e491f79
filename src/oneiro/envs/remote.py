"""An environment behind `oneiro serve env`. Each handle is a session with its own simulator."""

from __future__ import annotations

import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.core.records import from_plain
from oneiro.core.spec import Spec
from oneiro.envs.channel import Channel
from oneiro.envs.handle import Flag, Report, SimulatorLostError
from oneiro.envs.kind import EnvKind, Task
from oneiro.envs.options import DEFAULT_OPTIONS, SimulatorOptions
from oneiro.envs.process import RESET_ALLOWANCE, START_ALLOWANCE
from oneiro.wire.calls import SIMULATOR_LOST, Caller, NoAnswerError, RefusalError

PROTOCOL = 1
SECONDS_TO_DESCRIBE = 60.0


@dataclass(frozen=True)
class Description:
    """What a server says of its environment."""

    name: str
    spec: Spec
    max_steps: int
    versions: dict[str, str]
    tasks: tuple[Task, ...]
    has_expert: bool
    has_training_layouts: bool
    table: Literal["libero", "robocasa"]
    meta: dict[str, Any]
    warnings: tuple[str, ...]
    protocol: int = PROTOCOL
    has_pose: bool = True

    @classmethod
    def of(cls, kind: EnvKind) -> Description:
        return cls(
            kind.name, kind.spec, kind.max_steps, kind.versions, kind.tasks, kind.has_expert,
            kind.for_training is not None, kind.table, kind.meta, kind.warnings,
            has_pose=kind.has_pose,
        )  # fmt: skip


def remote_env(
    url: str, options: SimulatorOptions = DEFAULT_OPTIONS, training: bool = False
) -> EnvKind:
    """It has the name that the server gives it, so that its results pair with local ones."""
    for option in fields(options):
        given = getattr(options, option.name) != getattr(DEFAULT_OPTIONS, option.name)
        if given and option.name != "simulator_timeout":
            flag = option.name.replace("_", "-")
            raise OneiroError(f"--{flag} is for the server at {url} to choose. Pass it there.")
    served = _describe(url, training)
    offers_training = served.has_training_layouts and not training
    return EnvKind(
        served.name,
        served.spec,
        served.max_steps,
        None,
        served.versions,
        connect=partial(RemoteHandle, url, served.spec, options.simulator_timeout, training),
        tasks=served.tasks,
        has_expert=served.has_expert,
        has_pose=served.has_pose,
        table=served.table,
        meta=served.meta,
        warnings=served.warnings,
        for_training=partial(remote_env, url, options, True) if offers_training else None,
    )


def _describe(url: str, training: bool) -> Description:
    with closing(Caller(url, in_binary=True, timeout_s=SECONDS_TO_DESCRIBE)) as caller:
        try:
            reply = caller.call("oneiro.describe", training=training)
        except RefusalError as error:
            raise OneiroError(f"{error} An environment's URL is that of `serve env`.") from None
    if not isinstance(reply, dict) or reply.get("protocol") != PROTOCOL:
        raise OneiroError(f"{url} speaks another protocol. Install the same Oneiro on both sides.")
    return from_plain(Description, reply, url)


class RemoteHandle:
    """A `Handle`. A call without an answer loses the episode, as nobody knows what it did.

    `close` may be called from any thread, and makes a call that is under way fail.
    """

    def __init__(self, url: str, spec: Spec, seconds_per_step: float, training: bool) -> None:
        self._caller = Caller(url, in_binary=True)
        self._spec, self._seconds_per_step, self._training = spec, seconds_per_step, training
        self._stream: socket.socket | None = None
        self._streaming, self._has_session = threading.Lock(), False

    def reset(self, scene: Scene, cameras: Sequence[str]) -> Report:
        with self._asking(START_ALLOWANCE + RESET_ALLOWANCE) as caller:
            try:
                caller.open_session()
            finally:  # The server may have opened it, though its answer was cut off.
                self._has_session = True
            stream = caller.open_stream()  # First, since a session without one may be closed.
            self._drop_stream()
            self._stream = stream
            reply = caller.call("oneiro.reset", scene, cameras, self._training)
        return self._report(reply, cameras)

    def run(
        self,
        actions: np.ndarray,
        cameras: Sequence[str],
        record: bool = False,
        cancel: Flag | None = None,
    ) -> Report:
        def pass_on_cancellation() -> None:
            if cancel is not None and cancel.is_set():
                self._caller.call_aside("session.cancel")

        with self._asking(len(actions)) as caller:
            if cancel is None and (stream := self._stream) is not None:
                exchange = partial(self._exchange, stream, [actions, cameras, record])
                reply = caller.result_of("oneiro.run", exchange)
            else:
                poll = None if cancel is None else pass_on_cancellation
                reply = caller.call_polling(poll, "oneiro.run", actions, cameras, record)
        report = self._report(reply, cameras)
        stopped = report.ended or (cancel is not None and cancel.is_set())
        if len(report.success) < len(actions) and not stopped:
            raise SimulatorLostError(f"The server at {self._caller.url} cut a chunk short.")
        return report

    def expert_actions(self, steps: int) -> np.ndarray:
        with self._asking(RESET_ALLOWANCE) as caller:
            return np.asarray(caller.call("oneiro.expert_actions", steps))

    def query(self, name: str, /, **arguments: Any) -> Any:
        with self._asking(RESET_ALLOWANCE) as caller:
            return caller.call(f"env.{name}", **arguments)

    def close(self) -> None:
        self._drop_stream()
        self._caller.close()
        had_session, self._has_session = self._has_session, False
        if had_session:
            self._caller.call_aside("session.close")

    def _exchange(self, stream: socket.socket, request: list[Any]) -> Any:
        channel = Channel(stream)
        try:
            with self._streaming:
                stream.settimeout(self._caller.timeout_s)
                channel.send(request)
                return channel.receive()
        except BaseException:
            self._drop_stream()  # A late reply would be taken for the next chunk's.
            raise

    def _drop_stream(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            with suppress(OSError):
                stream.shutdown(socket.SHUT_RDWR)
            with self._streaming:  # Its reader would wait on whatever next takes the descriptor.
                stream.close()

    @contextmanager
    def _asking(self, steps: int) -> Iterator[Caller]:
        # One step more than the server allows, so that its own account of a stall arrives first.
        self._caller.timeout_s = (steps + 1) * self._seconds_per_step
        try:
            yield self._caller
        except (NoAnswerError, RefusalError) as error:
            if isinstance(error, NoAnswerError) or error.code == SIMULATOR_LOST:
                raise SimulatorLostError(str(error)) from None
            raise

    def _report(self, reply: Any, cameras: Sequence[str]) -> Report:
        spec = self._spec
        views = (len(cameras), spec.height, spec.width, 3) if cameras else (0,)
        if isinstance(reply, dict) and reply.keys() | {"rewards"} == set(Report._fields):
            report = Report(**reply)
            frames, states = (np.shape(part)[1:] for part in (report.frames, report.states))
            if (frames, states) == (views, (len(spec.state),)):
                return report
        raise OneiroError(
            f"{self._caller.url} no longer serves the environment that it described. Start again."
        )
