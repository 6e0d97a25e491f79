"""What a large policy's files say: its sizes, its statistics and where its weights lie."""

from __future__ import annotations

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oneiro.core.errors import OneiroError
from oneiro.core.files import write_bytes
from oneiro.core.vla import VlaOptions
from oneiro.policies.folders import NORM_STATS_FILE, weight_files
from oneiro.policies.footprint import Footprint
from oneiro.policies.vla.conventions import Conventions
from oneiro.policies.vla.peft_adapter import Adapter
from oneiro.policies.vla.shapes import Shapes
from oneiro.policies.vla.stored import read_file
from oneiro.policies.vla.text import Tokenizer

DEFAULT_CHUNK = 8
# What a policy that was cloned from nothing calls its statistics.
CLONED = "cloned"


def short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def lies_inside(path: Path, folder: Path) -> bool:
    """Links are not followed: in Hugging Face's cache, every file is one that leads out."""
    return Path(os.path.abspath(path)).is_relative_to(os.path.abspath(folder))


@dataclass(kw_only=True)
class CheckpointSpec(ABC):
    folder: Path
    layout: str
    shapes: Shapes
    """The keys are the names that the tensors are stored under."""
    options: VlaOptions
    """Every default is filled in."""
    action_size: int
    state_size: int
    vocabulary: int
    tokenizer_file: Path | None
    tokenizer_remedy: str
    statistics_hash: str
    conventions: Conventions
    is_cloned: bool
    """Oneiro made it from nothing, at a size that no maker's code builds."""
    outside_statistics: bytes | None = None
    """A norm_stats.json of the statistics, if those lie outside `folder`."""
    adapter: Adapter | None = None
    """If `folder` holds no weights but a PEFT adapter's."""
    warnings: list[str] = field(default_factory=list)

    @property
    @abstractmethod
    def footprint(self) -> Footprint: ...

    @abstractmethod
    def views(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Our weights that lie in a stored tensor. Being views, they also say how to store them."""

    def keeps_fp32(self, name: str) -> bool:
        return False

    def further_weights(self) -> dict[str, Tensor]:
        """Our weights that lie outside the main files, as the maker's code holds them."""
        return {}

    def is_rounded(self, name: str) -> bool:
        """Whether the maker's code rounds this tensor to bf16, however it is stored."""
        return True

    def loaded_as(self, name: str) -> torch.dtype:
        return torch.bfloat16 if self.is_rounded(name) and not self.is_cloned else torch.float32

    @property
    def loads_fp32_if_told(self) -> bool:
        """Whether a file of an export can keep the maker's code from rounding."""
        return False

    def write_settings(self, out: Path, cameras: Sequence[str], widened: bool) -> None:  # noqa: B027
        """Makes the maker's own files in a copy say how the policy was run here."""

    @property
    def weights_folder(self) -> Path:
        return self.adapter.base if self.adapter else self.folder

    def stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The policy's, without a critic's, and before any adapter is merged in."""
        for path in weight_files(self.weights_folder):
            yield from (pair for pair in read_file(path).items() if pair[0] in self.shapes)

    def adapted(self, name: str, stored: Tensor) -> Tensor:
        return self.adapter.applied(name, stored) if self.adapter else stored

    def copy_given_files(self, out: Path, relative: bool = False) -> VlaOptions:
        """Copies the files that were given from outside into `out`, and names them there.

        Those inside the checkpoint are named in full, or as in a copy of it if `relative`.
        """
        places: dict[str, Any] = {}
        for key, path in self._given_files().items():
            if lies_inside(path, self.folder):
                inside = os.path.relpath(path, self.folder)
                places[key] = Path(inside).as_posix() if relative else os.path.abspath(path)
                continue
            is_text = key == "tokenizer"
            places[key] = f"given_tokenizer{path.suffix}" if is_text else NORM_STATS_FILE
            write_bytes(
                out / places[key],
                self._tokenizer_bytes if is_text else self.outside_statistics or b"",
            )
        return replace(self.options, **places)

    def _given_files(self) -> dict[str, Path]:
        given = self.options.tokenizer and self.tokenizer_file
        return {"tokenizer": given} if given else {}

    @cached_property
    def _tokenizer_bytes(self) -> bytes:
        return self.tokenizer_file.read_bytes() if self.tokenizer_file else b""

    def fingerprints(self) -> dict[str, str]:
        """Hashes of whatever decides the actions besides the weights."""
        return {"statistics": self.statistics_hash, "tokenizer": short_hash(self._tokenizer_bytes)}

    def tokenizer(self) -> Tokenizer:
        if self.tokenizer_file is None:
            raise OneiroError(f"{self.folder} has no tokenizer. {self.tokenizer_remedy}")
        return Tokenizer(self.tokenizer_file, self.vocabulary)
