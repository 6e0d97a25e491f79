"""A folder may be named by a Hugging Face id."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from textwrap import shorten

from oneiro.core.errors import OneiroError
from oneiro.core.wan import DIFFUSERS_FILE, VideoModelError, refuse_video_model

HUB_PREFIX = "hf:"
HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9_][\w.-]*(@\w[\w.-]*(/\w[\w.-]*)*)?")
# LeRobot reads the tag or branch that is named after its format's version. The newest is first.
DATASET_REVISIONS = ("v3.0", "v2.1", "v2.0")


def is_hub_id(name: Path, beside: Path = Path()) -> bool:
    """`hf:owner/name`, or `owner/name` unless there is a folder `owner`: then it is a path.

    Either may end in `@revision`.
    """
    plain = name.as_posix().removeprefix(HUB_PREFIX)
    return bool(HUB_ID.fullmatch(plain)) and not (beside / name.parts[0]).exists()


def local_folder(name: Path, only: Sequence[str] = (), revision: str | None = None) -> Path:
    """The folder itself, or the model's place in the Hugging Face cache once it is downloaded."""
    if is_hub_id(name) and (not only or any("*" in pattern for pattern in only)):
        refuse_video_model(name, _listed(name, revision), as_start=bool(only))
    folder = _fetch(name, "model", only, revision)
    if (folder / DIFFUSERS_FILE).is_file():
        refuse_video_model(name, [path.name for path in folder.iterdir()], as_start=True)
    return folder


def _listed(name: Path, revision: str | None) -> list[str]:
    """A model's files. With no answer there are none, and the cache or the download will tell."""
    from huggingface_hub import list_repo_files

    repository, named = split_revision(name)
    with suppress(Exception):
        return list_repo_files(repository, revision=named or revision)
    return []


def dataset_folder(name: Path) -> Path:
    """The same for a dataset, at LeRobot's revision unless the name has one of its own."""
    if not is_hub_id(name) or split_revision(name)[1]:
        return _fetch(name, "dataset")
    from huggingface_hub import list_repo_refs

    try:
        refs = list_repo_refs(split_revision(name)[0], repo_type="dataset")
    except Exception:  # With no network, the cache may still hold one of them.
        for revision in DATASET_REVISIONS:
            with suppress(OneiroError):
                return _fetch(name, "dataset", revision=revision)
        return _fetch(name, "dataset")
    names = {ref.name for ref in (*refs.branches, *refs.tags)}
    newest = next((revision for revision in DATASET_REVISIONS if revision in names), None)
    return _fetch(name, "dataset", revision=newest)


def cached_dataset_id(folder: Path) -> str | None:
    """`owner/name`, if the folder is one of that dataset's revisions in a Hugging Face cache."""
    return _cached_id(folder, "datasets")


def cached_model_id(folder: Path) -> str | None:
    return _cached_id(folder, "models")


def _cached_id(folder: Path, kind: str) -> str | None:
    place = re.search(rf"/{kind}--([^/]+?)--([^/]+)/snapshots/[^/]+$", folder.resolve().as_posix())
    return f"{place[1]}/{place[2]}" if place else None


def split_revision(name: Path) -> tuple[str, str | None]:
    """A Hugging Face id's repository, and its revision if it names one."""
    repository, _, revision = name.as_posix().removeprefix(HUB_PREFIX).partition("@")
    return repository, revision or None


def model_or_dataset_folder(name: Path) -> Path:
    """For a name that may be either. Where both exist, it is the model."""
    try:
        return local_folder(name)
    except VideoModelError:
        raise
    except OneiroError:
        return dataset_folder(name)


def _fetch(name: Path, kind: str, only: Sequence[str] = (), revision: str | None = None) -> Path:
    if not is_hub_id(name):
        return name
    from huggingface_hub import snapshot_download

    plain, named = split_revision(name)
    revision, patterns = named or revision or None, list(only) or None
    try:
        return Path(
            snapshot_download(plain, repo_type=kind, allow_patterns=patterns, revision=revision)
        )
    except Exception as error:  # Its errors come from whichever HTTP library it uses.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        failure = f"could not be downloaded from Hugging Face ({shorten(reason, 200)})"
        remedy = "the name, the network and `hf auth login`"
        if name.as_posix().startswith(HUB_PREFIX):
            raise OneiroError(f"{name} {failure}. Check {remedy}.") from None
        raise OneiroError(
            f"There is no folder {name} in {Path.cwd()}. Check the path. It was then tried as an "
            f"id, and {failure}. If you meant that id, check {remedy}."
        ) from None
