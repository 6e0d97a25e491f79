"""What a policy needs of a robot, where its files give only cameras and sizes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from oneiro.core.libero import LIBERO
from oneiro.core.spec import ActionSpec, Spec


def needed_of(robot: Spec, cameras: Sequence[str], state_size: int, size: int) -> Spec:
    """`size` is an action's. Where the result differs from `robot`, comparing them names how."""
    action, state = robot.action, robot.state
    if action.size != size:
        numbers, kinds = tuple(map(str, range(size))), LIBERO.action.kinds[:1] * size
        action = ActionSpec(numbers, kinds, (0.0,) * size, (-1.0,) * size, (1.0,) * size)
    if len(state) != state_size:
        state = tuple(map(str, range(state_size)))
    spelled = {name.casefold(): name for name in robot.cameras}
    seen = tuple(spelled.get(name.casefold(), name) for name in cameras)
    return replace(robot, cameras=seen, action=action, state=state, cost_channels=())
