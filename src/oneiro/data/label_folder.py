"""Where a dataset's labels are kept: beside it, unless it lies in Hugging Face's cache."""

from __future__ import annotations

import os
from pathlib import Path

from oneiro.core.hub import cached_dataset_id
from oneiro.data import layout


def label_folder(root: Path) -> Path:
    """A cache may be cleared, so all revisions of a dataset share one folder outside it."""
    if not (name := cached_dataset_id(root)):
        return root
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    home = Path(os.environ.get("ONEIRO_HOME") or data / "oneiro")
    return home.expanduser().absolute() / "labels" / name


def find_labels(root: Path) -> Path | None:
    """Until that folder has labels, any that came with the dataset or lie in the cache count."""
    places = [label_folder(root) / layout.LABELS, root / layout.LABELS]
    if cached_dataset_id(root):  # What was downloaded is a link, and belongs to its own revision.
        others = sorted(root.resolve().parent.glob(f"*/{layout.LABELS}"))
        places += [path for path in others if not path.is_symlink()]
    return next(filter(Path.exists, places), None)
