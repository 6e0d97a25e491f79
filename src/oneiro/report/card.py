"""An export's model card: a README.md with the Hugging Face Hub's front matter."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData, RepoCard

from oneiro import __version__
from oneiro.core.files import PLUGIN_FILE, fingerprint, write_bytes
from oneiro.core.hub import cached_model_id
from oneiro.core.monitor import Monitor
from oneiro.evaluation.provenance import Provenance
from oneiro.policies.export import BASE_FOLDER
from oneiro.policies.folders import own_config
from oneiro.policies.papers import CARD_FILE, base_cards, licence_files, set_card_aside
from oneiro.policies.plugins.saved import read_saved
from oneiro.report.card_results import results_in_markdown

BEGIN = "<!-- `oneiro export --overwrite` rewrites from here. Put your own text outside. -->"
END = "<!-- `oneiro export --overwrite` rewrites up to here. -->"
OUR_PART = re.compile(rf"^{re.escape(BEGIN)}\r?$.*?^{re.escape(END)}(?=\r?$)", re.M | re.S)
LICENCE_KEYS = ("license", "license_name", "license_link")
ON_A_ROBOT = (
    "With Oneiro installed, `lerobot-rollout --strategy.discover_packages_path=oneiro.lerobot "
    "--strategy.type=oneiro` takes this folder as `--policy.path`. The motion limits in "
    "`policy.json` come from the demonstrations of one robot, and may not suit another."
)


def write_card(
    folder: Path, out: Path, exported: dict[str, Any], provenance: Provenance, monitor: Monitor
) -> None:
    """Into `folder`, which is about to replace `out`. What a user wrote in the card there stays."""
    set_card_aside(folder)
    cards = base_cards(folder)
    licence = next(filter(None, map(_licence_of, cards)), {})
    paragraphs = [
        BEGIN,
        _introduction(folder, exported),
        *results_in_markdown(provenance, out),
        "## Use",
        *_usage(folder, exported),
        *_credit([*cards, *licence_files(folder)]),
        END,
    ]
    ours = "\n\n".join(paragraphs)
    if not (earlier := out / CARD_FILE).is_file():
        front = ModelCardData(**_metadata(exported, provenance), **licence).to_yaml()
        text = f"---\n{front}\n---\n\n# A robot policy\n\n{ours}\n"
        write_bytes(folder / CARD_FILE, text.encode(errors="replace"))
        return
    text = earlier.read_bytes().decode(errors="surrogateescape")
    text, replaced = OUR_PART.subn(lambda _: ours, text, count=1)
    if replaced:
        write_bytes(folder / CARD_FILE, text.encode(errors="surrogateescape"))
    if not replaced or (licence and licence != _licence_of(earlier)):
        lacking = "base's licence" if replaced else "result of these weights"
        monitor.warn(
            f"{earlier} was kept, and does not give the {lacking}. For a new model card, move it "
            "away and export again."
        )


def _metadata(exported: dict[str, Any], provenance: Provenance) -> dict[str, Any]:
    metadata = {
        "library_name": "lerobot" if exported["layout"] == "lerobot" else "oneiro",
        "pipeline_tag": "robotics",
        "tags": ["robotics", "oneiro", exported["architecture"]],
    }
    if base := provenance.origin and cached_model_id(provenance.origin):
        metadata["base_model"] = base
    return metadata


def _licence_of(card: Path) -> dict[str, Any]:
    """From its front matter. The other keys describe its own weights, and may hold paths."""
    text = card.read_text("utf-8-sig", errors="replace")
    with suppress(Exception):  # Whichever YAML library it uses. The card itself is kept anyway.
        front = RepoCard(text).data.to_dict() if text.lstrip().startswith("---") else {}
        return {key: front[key] for key in LICENCE_KEYS if front.get(key)}
    return {}


def _introduction(folder: Path, exported: dict[str, Any]) -> str:
    kind = f"Its architecture is `{exported['architecture']}`."
    if exported.get("base") == BASE_FOLDER:
        kind = f"It is a residual: a bounded correction to the frozen policy in `{BASE_FOLDER}/`."
    elif "base" in exported:
        kind = "It is a residual: a bounded correction to a served policy, which is not included."
    return (
        f"This policy was exported by Oneiro {__version__}. {kind} Its weights have the "
        f"fingerprint `{fingerprint(folder)}`, and `policy.json` declares its cameras and actions."
    )


def _usage(folder: Path, exported: dict[str, Any]) -> list[str]:
    arguments, places = '"path/to/this/folder"', (folder, folder / BASE_FOLDER)
    if exported.get("base", BASE_FOLDER) != BASE_FOLDER:
        arguments += ', base="URL_OF_THE_BASE"'
    if any((place / PLUGIN_FILE).is_file() and read_saved(place).factory for place in places):
        arguments += ', plugin="MODULE:FACTORY"'
    paragraphs = [f"```python\nimport oneiro\n\npolicy = oneiro.load_policy({arguments})\n```"]
    if exported["layout"] == "lerobot":
        paragraphs.append("LeRobot's own commands take this folder as `--policy.path`.")
    elif (config := own_config(folder)) and config.residual and config.residual.limits:
        paragraphs.append(ON_A_ROBOT)
    return paragraphs


def _credit(papers: list[Path]) -> list[str]:
    links = ", ".join(f"[`{path.name}`]({path.name})" for path in papers)
    text = f"The policy that it was made from came with {links}. Any scores there are not its own."
    return ["## Its base and licence", text] if papers else []
