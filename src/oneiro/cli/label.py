"""`oneiro label`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tyro.conf import FlagCreatePairsOff, Positional

from oneiro.api.claims import claimed
from oneiro.api.terminal import Terminal
from oneiro.core.errors import OneiroError

if TYPE_CHECKING:
    from oneiro.data.labelling import Labelling


@dataclass(frozen=True, kw_only=True)
class Args:
    dataset: Positional[Path]
    """The dataset to label. Only oneiro-labels.json is written in its folder. The labels of a
    Hugging Face id are kept outside the cache."""
    channels: tuple[str, ...] = ()
    """Kinds of violation to mark, beside those that are recorded or have a mark: nine in all. With
    none, the page offers `violation`."""
    world: Path | None = None
    """A world model of this robot, whose reward model suggests each unlabelled episode's outcome.
    A suggestion is model-labelled, and counts for nothing until you confirm it with C."""
    device: str = "auto"
    """For --world: auto, cpu, cuda or cuda:N."""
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

    has_page = not (args.all_success or args.set_aside)
    if args.world and not has_page:
        raise OneiroError("--all-success and --set-aside open no page. Leave out --world.")
    root = dataset_folder(args.dataset)
    with claimed(label_folder(root) / LABELS, otherwise=""):
        labelling = Labelling(root, args.channels)
        if has_page:
            return _serve(args, root, labelling)
        counts = {"set_aside": labelling.file.set_aside_strays()} if args.set_aside else {}
        if args.all_success:
            labelling.mark_all_success()
        return labelling.summary() | counts


def _serve(args: Args, root: Path, labelling: Labelling) -> dict[str, Any]:
    from oneiro.report.labelling.server import labelling_page
    from oneiro.report.served import page_address, serve_page

    def announce(link: str) -> None:
        Terminal().info(f"Label {args.dataset} at {link} (each key saves; Ctrl-C stops it).")
        for channel in labelling.withdrawn_channels():
            Terminal().info(
                f"Nothing was marked in the channel '{channel}', so it is no longer on offer. To "
                "go on watching for it, name it in --channels."
            )

    address = page_address(args.host, args.port, args.dataset)
    if not args.world:
        serve_page(labelling_page(labelling), address, announce)
        return labelling.summary()

    from oneiro.backend.device import pick_device  # Only a world model needs PyTorch.
    from oneiro.workflows.suggestions import Suggester, suggesting

    try:
        suggester = Suggester(args.world, root, pick_device(args.device))
    except OneiroError as error:
        raise OneiroError(
            f"--world {args.world} can make no suggestions. Give another, or leave it out. {error}"
        ) from None
    unlabelled = [n for n, known in enumerate(labelling.outcomes()) if known is None]
    with suggesting(suggester, unlabelled) as suggestions:
        serve_page(labelling_page(labelling, suggestions), address, announce)
        outcomes = labelling.outcomes()
        unconfirmed = sum(outcomes[n] is None for n in [*suggestions.outcomes])
        return labelling.summary() | {"model_labelled": unconfirmed}


def summarise(result: dict[str, Any]) -> str:
    text = (
        "Of {episodes} episodes, {successes} succeeded, {failures} failed and {unlabelled} are "
        "unlabelled. {with_violations} have a violation marked. Labels are saved in {file}."
    )
    if "set_aside" in result:
        text += " {set_aside} were set aside."
    if result.get("model_labelled"):
        text += (
            " Of the unlabelled, {model_labelled} were only model-labelled, which counts for "
            "nothing."
        )
    return text.format(**result)
