"""A checkpoint's model card and licence, which follow its weights into whatever is made of them."""

from __future__ import annotations

import re
import shutil
from itertools import count
from pathlib import Path

CARD_FILE = "README.md"
BASE_CARD = "BASE_MODEL_CARD"
LICENCE_FILE = re.compile(r"(licen[cs]e|notice|copying|use_policy)([-_][\w-]+)?(\.md|\.txt)?", re.I)


def licence_files(folder: Path) -> list[Path]:
    return sorted(p for p in folder.glob("*") if LICENCE_FILE.fullmatch(p.name) and p.is_file())


def base_cards(folder: Path) -> list[Path]:
    """The latest first."""
    cards = [
        path for path in folder.glob("*") if re.fullmatch(rf"{BASE_CARD}(_\d+)?\.md", path.name)
    ]
    return sorted(cards, key=lambda path: (len(path.name), path), reverse=True)


def set_card_aside(folder: Path) -> None:
    """One that was copied along with the rest describes the base, and not what is made of it."""
    if (folder / CARD_FILE).is_file():
        (folder / CARD_FILE).rename(_free_name(folder))


def carry_papers(source: Path, out: Path) -> None:
    """Those that `out` lacks."""
    for path in licence_files(source):
        if not (out / path.name).exists():
            shutil.copyfile(path, out / path.name)
    kept = {path.read_bytes() for path in _cards(out)}
    for path in _cards(source):
        if path.read_bytes() not in kept:
            shutil.copyfile(path, _free_name(out))


def _cards(folder: Path) -> list[Path]:
    return [path for path in (*reversed(base_cards(folder)), folder / CARD_FILE) if path.is_file()]


def _free_name(folder: Path) -> Path:
    names = (folder / f"{BASE_CARD}{f'_{n}' if n > 1 else ''}.md" for n in count(1))
    return next(name for name in names if not name.exists())
