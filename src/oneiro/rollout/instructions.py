"""Keeping the name of an env that states no instruction from being read as one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn, cast

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation
from oneiro.rollout.loop import Actor


class _Unstated(Sequence[str]):
    """Whether a plug-in or a server reads instructions shows only when it tries to."""

    def __init__(self, count: int, refusal: str) -> None:
        self._count, self._refusal = count, refusal

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> NoReturn:
        raise OneiroError(self._refusal)


def asking_for_instruction(act: Actor, policy: str, seen_scenes: Sequence[str], env: str) -> Actor:
    """A policy that was fitted on that env's episodes does know the task by its name."""
    if any(scenes.rpartition(":")[0] == env for scenes in seen_scenes):
        return act
    refusal = (
        f"The policy {policy} reads an instruction, and {env} states none. Give the words that it "
        "was trained with as `instruction` in the env's metadata, or with --instruction "
        "(--simulator.instruction for `improve`)."
    )

    def guarded(observation: Observation[Any]) -> Any:
        if env not in observation.instructions:
            return act(observation)
        unstated = cast(tuple[str, ...], _Unstated(len(observation.rows), refusal))
        return act(replace(observation, instructions=unstated))

    return guarded
