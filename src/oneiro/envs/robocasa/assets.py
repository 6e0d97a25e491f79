"""The packs that RoboCasa's assets come in, and which of them a folder lacks."""

from __future__ import annotations

from pathlib import Path

ASSETS_VARIABLE = "ROBOCASA_ASSETS_PATH"
# From the downloader's name for each to the folder that it unpacks.
PACKS = {
    "tex": "textures",
    "tex_generative": "generative_textures",
    "fixtures_lw": "fixtures",
    "objs_objaverse": "objects/objaverse",
    "objs_aigen": "objects/aigen_objs",
    "objs_lw": "objects/lightwheel",
}
# The package brings some fixtures itself, but no sinks.
MARKS = PACKS | {"fixtures_lw": "fixtures/sinks"}


def missing_packs(assets: Path) -> list[str]:
    return [pack for pack, mark in MARKS.items() if not any((assets / mark).glob("*"))]


def packs_to_fetch(assets: Path) -> list[str]:
    """The downloader removes a pack's archive only once all of it is unpacked."""
    missing = missing_packs(assets)
    return [
        pack
        for pack, folder in PACKS.items()
        if pack in missing or (assets / f"{folder}.zip").exists()
    ]
