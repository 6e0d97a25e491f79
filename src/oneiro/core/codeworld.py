"""The files of CodeWorld-Safe's bundle, which come from three downloads, and how they are found."""

from __future__ import annotations

from pathlib import Path

DIT_FILE, VAE_FILE = "ema-step-41000.safetensors", "Wan2.2_VAE.pth"
COST_FILE, STATE_FILE = "sam_cost_all_d32/best.pt", "state_reg_v1/state_reg.pt"
SUCCESS_FILE, MASK_FILE = "rm_v3_agent_w41k/best.pt", "channel_mask.json"
KEYFRAMES_FOLDER, INIT_STATES_FOLDER = "keyframes_v1", "fresh_init_v1"
SCORING_FILES = (COST_FILE, STATE_FILE, SUCCESS_FILE, MASK_FILE)

DIT_SOURCE = "the ModelScope model Warrenustc1958/Wan-CodeWorld-Safe-pi05-dual-41000"
VAE_SOURCE = "the Hugging Face model RLinf/RLinf-Wan-LIBERO-Spatial"
DATA_SOURCE = "the ModelScope dataset Warrenustc1958/CodeWorld-Safe-LIBERO-Safety-pi05-GRPO-rollout"

# Folders between the one that is given and a file's name.
MOST_DEPTH = 4
# Deep enough for a folder of downloads by owner and name, and not for any folder above that.
RECOGNISED_DEPTH = 2
# What a fingerprint must read besides the weights at the top of a folder.
NESTED_WEIGHTS = tuple(
    "*/" * depth + name
    for name in (DIT_FILE, VAE_FILE, *SCORING_FILES)
    for depth in range(0 if name in SCORING_FILES else 1, MOST_DEPTH + 1)
)


def find(folder: Path, name: str, most_depth: int = MOST_DEPTH) -> Path | None:
    """The shallowest. Hidden folders are left out: download tools keep unfinished files there."""
    for depth in range(most_depth + 1):
        for path in sorted(folder.glob("*/" * depth + name)):
            if not any(part.startswith(".") for part in path.relative_to(folder).parts):
                return _as_downloaded(path)
    return None


def _as_downloaded(path: Path) -> Path:
    """Where an absolute link leads. Hugging Face's own are relative, and lead to nameless files."""
    return path.readlink() if path.is_symlink() and path.readlink().is_absolute() else path
