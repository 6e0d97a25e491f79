"""A folder may be named by a Hugging Face id."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError

HUB_PREFIX = "hf:"
HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9_][\w.-]*")


def is_hub_id(name: Path, beside: Path = Path()) -> bool:
    """`hf:owner/name`, or `owner/name` unless there is a folder `owner`: then it is a path."""
    plain = name.as_posix().removeprefix(HUB_PREFIX)
    return bool(HUB_ID.fullmatch(plain)) and not (beside / name.parts[0]).exists()


def local_folder(name: Path, only: Sequence[str] = (), revision: str | None = None) -> Path:
    """The folder itself, or the model's place in the Hugging Face cache once it is downloaded."""
    return _fetch(name, "model", only, revision)


def dataset_folder(name: Path) -> Path:
    """The same for a dataset. Hugging Face keeps their ids apart from those of models."""
    return _fetch(name, "dataset")


def model_or_dataset_folder(name: Path) -> Path:
    """For a name that may be either. Where both exist, it is the model."""
    try:
        return local_folder(name)
    except OneiroError:
        return dataset_folder(name)


def _fetch(name: Path, kind: str, only: Sequence[str] = (), revision: str | None = None) -> Path:
    if not is_hub_id(name):
        return name
    from huggingface_hub import snapshot_download

    plain = name.as_posix().removeprefix(HUB_PREFIX)
    chosen: dict[str, Any] = {"revision": revision} if revision else {}
    try:
        return Path(
            snapshot_download(plain, repo_type=kind, allow_patterns=list(only) or None, **chosen)
        )
    except Exception as error:  # Its errors come from whichever HTTP library it uses.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise OneiroError(
            f"{name} is not a folder here, and could not be downloaded from Hugging Face "
            f"({reason:.200}). Check the name, the network and `hf auth login`."
        ) from None
