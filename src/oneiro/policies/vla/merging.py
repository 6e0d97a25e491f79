"""A checkpoint's tensors with training's changes in them, and what rounding does to those."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from oneiro.policies.vla import adapters
from oneiro.policies.vla.spec import CheckpointSpec

# A checkpoint keeps its precision unless the rounding is more than this share of a change.
BEARABLE_ROUNDING = 0.25


class Survey(NamedTuple):
    changed_tensors: int
    rounding: float
    """What the maker's loader does to the change, as a share of its size."""


def merged(
    spec: CheckpointSpec, changes: Mapping[str, Tensor], name: str, old: Tensor
) -> tuple[Tensor, Tensor]:
    """The tensor with the adapter merged in, and with `changes` too. It is copied if changed."""
    if name not in spec.shapes:  # A critic's.
        return old, old
    adapted = spec.adapted(name, old)
    changed = {
        ours: weight
        for ours, view in spec.views(name, adapted).items()
        if (weight := adapters.changed_weight(changes, ours, view)) is not None
    }
    if not changed:
        return adapted, adapted
    new = adapted.to(torch.float32, copy=True)
    for ours, view in spec.views(name, new).items():
        if ours in changed:
            view.copy_(changed[ours])
    return adapted, new


def survey(spec: CheckpointSpec, changes: Mapping[str, Tensor]) -> Survey:
    count, moved, lost = 0, 0.0, 0.0
    for name, old in spec.stored_tensors():
        adapted, new = merged(spec, changes, name, old)
        if new is not old:
            count += 1
            # A large adapter must not hide that training's own change is rounded away.
            moved += float((new - (adapted if changes else old)).square().sum())
            lost += float((new - new.to(spec.loaded_as(name))).square().sum())
    return Survey(count, (lost / moved) ** 0.5 if moved else 0.0)


def deployed_weights(spec: CheckpointSpec, changes: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under our names, the values that the maker's loader will hold of an export."""
    is_exact = bool(changes) and spec.loads_fp32_if_told
    is_exact = is_exact and survey(spec, changes).rounding > BEARABLE_ROUNDING
    weights: dict[str, Tensor] = {}
    for name, old in spec.stored_tensors():
        new, dtype = merged(spec, changes, name, old)[1], spec.loaded_as(name)
        weights |= spec.views(name, new if is_exact or dtype == torch.float32 else new.to(dtype))
    return weights
