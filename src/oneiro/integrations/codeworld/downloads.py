"""Finding the bundle's files in one folder, and making one folder of three downloads."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from oneiro.core import codeworld
from oneiro.core.codeworld import DIT_FILE, KEYFRAMES_FOLDER, SCORING_FILES, VAE_FILE, find
from oneiro.core.errors import OneiroError
from oneiro.core.hub import local_folder

SOURCES = {
    DIT_FILE: (codeworld.DIT_SOURCE, "--world"),
    VAE_FILE: (codeworld.VAE_SOURCE, "--bundle.vae"),
} | dict.fromkeys(SCORING_FILES, (codeworld.DATA_SOURCE, "--bundle.data"))


def needed(folder: Path, name: str) -> Path:
    if path := find(folder, name):
        return path
    source, flag = SOURCES[name]
    raise OneiroError(
        f"CodeWorld-Safe's {name} is missing from {folder} and the folders below it. Download it "
        f"there from {source}, or tell `train` where it is with {flag}."
    )


def gather(world: Path, vae: Path | None, data: Path | None, cache: Path) -> Path:
    """A folder in `cache` of links to each file, which is then a bundle like any other.

    The VAE's download and that of the keyframes and small networks default to `world`.
    """
    vae, data = local_folder(vae, [VAE_FILE]) if vae else world, data or world
    for path in (world, vae, data):
        if not path.exists():
            raise OneiroError(f"{path} does not exist. Check the path of that download.")
    links = {
        DIT_FILE: world if world.is_file() else needed(world, DIT_FILE),
        VAE_FILE: vae if vae.is_file() else needed(vae, VAE_FILE),
    } | {name: needed(data, name) for name in SCORING_FILES}
    if keyframes := find(data, KEYFRAMES_FOLDER):
        links[KEYFRAMES_FOLDER] = keyframes
    targets = b"\0".join(os.fsencode(path.absolute()) for path in links.values())
    folder = cache / hashlib.sha256(targets).hexdigest()[:16]
    try:
        for name, path in links.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):  # From an earlier run, or from another rank.
                (folder / name).symlink_to(path.absolute())
    except OSError as error:
        raise OneiroError(
            f"Could not link the downloads in {folder} ({error.strerror}). Set ONEIRO_HOME to "
            "another folder, or put all three downloads in one and give that as the world."
        ) from None
    return folder
