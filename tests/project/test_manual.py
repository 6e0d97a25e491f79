"""What holds for every page: its commands parse, its links lead somewhere, and it can be found."""

import re
import tomllib
from functools import reduce
from operator import getitem

import pytest
from manual import PAGES, ROOT, blocks, commands, prose, text_of

from oneiro.algorithms.grpo.settings import TrainSettings
from oneiro.cli.commands import find_command
from oneiro.cli.flags import parse_flags
from oneiro.config.recipes import architecture_defaults, merged, read_recipe
from oneiro.core.records import from_plain, to_plain

RECIPES_OF = {"train": "train", "eval": "train", "fit world": "world", "distill": "distill"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def parse(words):
    name, module, flags = find_command(words)
    recipe = parse_flags(name, module, flags).get("recipe")
    if recipe and name in RECIPES_OF:
        read_recipe(recipe, RECIPES_OF[name])


def links(page):
    found = re.findall(r"\]\(([^)]+)\)", prose(page))
    return [link.partition("#")[::2] for link in found if not link.startswith("https://")]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_command_parses(page):
    for words in commands(page):
        parse(words)


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in links(page):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {ROOT / name for name, _ in links(PAGES[0])}


def test_the_index_lists_every_benchmark():
    scripts = [path for path in ROOT.glob("benchmarks/*.py") if "__main__" in path.read_text()]
    listed = re.findall(r"`benchmarks/(\w+\.py)`", text_of("benchmarks.md"))
    assert set(listed) == {path.name for path in scripts}


def our_settings(text):
    """What the second column of the tables says: `key`, or `key = value` in TOML."""
    cells = re.findall(r"^\|[^|]*\|([^|]*)\|[^|]*\|$", text, re.MULTILINE)
    return [span for cell in cells for span in re.findall(r"`([a-z][^`]*)`", cell)]


def test_the_rlinf_table_gives_the_values_of_the_wovr_recipe():
    table = read_recipe("libero-spatial-wovr", "train")[1]
    table = merged(architecture_defaults("openvla_oft", "train"), table)
    recipe = to_plain(from_plain(TrainSettings, table, "the recipe"))
    settings = our_settings(text_of("rlinf.md").partition("## π0.5")[0])
    assert len(settings) > 30
    for setting in settings:
        key, _, value = setting.partition(" = ")
        found = reduce(getitem, key.split("."), recipe)
        assert not value or found == tomllib.loads(f"value = {value}")["value"], setting


def test_the_rlinf_table_gives_settings_that_pi05_takes():
    settings = our_settings(text_of("rlinf.md").partition("## π0.5")[2])
    assert settings
    for setting in settings:
        key, _, value = setting.partition(" = ")
        reduce(getitem, key.split("."), to_plain(TrainSettings()))
        from_plain(TrainSettings, tomllib.loads(setting if value else ""), setting)


@pytest.mark.parametrize("page", ["guide.md", "codeworld-safe.md", "rlinf.md"])
def test_the_recipes_of_train_are_read(page, tmp_path):
    (recipe,) = blocks(page, "toml")
    (path := tmp_path / "recipe.toml").write_text(recipe)
    assert from_plain(TrainSettings, read_recipe(str(path), "train")[1], page) != TrainSettings()
