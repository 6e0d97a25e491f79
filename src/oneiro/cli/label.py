"""`oneiro label`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import FlagCreatePairsOff, Positional

from oneiro.api.claims import claimed
from oneiro.api.terminal import Terminal


@dataclass(frozen=True, kw_only=True)
class Args:
    dataset: Positional[Path]
    """The dataset to label. Only oneiro-labels.json is written in its folder. The labels of a
    Hugging Face id are kept outside the cache."""
    channels: tuple[str, ...] = ()
    """Kinds of violation to mark, beside those that are recorded or have a mark: nine in all. With
    none, the page offers `violation`."""
    all_success: FlagCreatePairsOff[bool] = False
    """For demonstrations: open no page, and mark every unlabelled episode as a success."""
    set_aside: FlagCreatePairsOff[bool] = False
    """Open no page, and keep the labels of episodes that are gone without using them."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a token in ONEIRO_TOKEN."""
    port: int | None = None
    """By default the same one each time for this dataset, if that is free. 0 takes any free one."""


def run(args: Args) -> dict[str, Any]:
    from oneiro.core.hub import dataset_folder
    from oneiro.data.label_folder import label_folder
    from oneiro.data.labelling import Labelling
    from oneiro.data.layout import LABELS
    from oneiro.report.labelling.server import labelling_page
    from oneiro.report.served import page_address, serve_page

    def announce(link: str) -> None:
        Terminal().info(f"Label {args.dataset} at {link} (each key saves; Ctrl-C stops it).")
        for channel in labelling.withdrawn_channels():
            Terminal().info(
                f"Nothing was marked in the channel '{channel}', so it is no longer on offer. To "
                "go on watching for it, name it in --channels."
            )

    root = dataset_folder(args.dataset)
    with claimed(label_folder(root) / LABELS, otherwise=""):
        labelling = Labelling(root, args.channels)
        found = {"set_aside": labelling.file.set_aside_strays()} if args.set_aside else {}
        if args.all_success:
            labelling.mark_all_success()
        if not (args.all_success or args.set_aside):
            address = page_address(args.host, args.port, args.dataset)
            serve_page(labelling_page(labelling), address, announce)
        return labelling.summary() | found


def summarise(result: dict[str, Any]) -> str:
    text = (
        "Of {episodes} episodes, {successes} succeeded, {failures} failed and {unlabelled} are "
        "unlabelled. {with_violations} have a violation marked. Labels are saved in {file}."
    )
    if "set_aside" in result:
        text += " {set_aside} were set aside."
    return text.format(**result)
