"""Moving frozen weights off the device while they are idle."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor


class Parkable:
    """The tensors stay the same objects, views too. Only their memory goes and comes back.

    They must not change, since the host's copy is made once. They come back at other addresses,
    so no captured graph may read them.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        storages = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}
        self._pairs = []
        for tensor in storages.values():
            storage = tensor.untyped_storage()
            copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=tensor.is_cuda)
            self._pairs.append((storage, copy.untyped_storage().copy_(storage)))
        self._parked = False

    def park(self) -> None:
        for storage, _ in self._pairs:
            storage.resize_(0)
        self._parked = True

    def fetch(self) -> None:
        if not self._parked:
            return
        for storage, copy in self._pairs:
            storage.resize_(copy.nbytes())
            storage.copy_(copy, non_blocking=True)
        self._parked = False
