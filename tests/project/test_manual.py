"""What holds for every page: its commands parse, its links lead somewhere, and it can be found."""

import re
import runpy
import tomllib
from functools import reduce
from operator import getitem

import pytest
from manual import PAGES, ROOT, blocks, commands, prose, shell_lines, spans, text_of

from oneiro.algorithms.grpo.settings import TrainSettings
from oneiro.cli.commands import COMMANDS, find_command
from oneiro.cli.flags import accepted_flags, parse_flags
from oneiro.config.recipes import architecture_defaults, merged, read_recipe
from oneiro.core.records import from_plain, to_plain

RECIPES_OF = {
    "train": "train",
    "eval": "train",
    "fit world": "world",
    "distill": "distill",
    "improve": "improve",
}
# The last is lerobot's.
GENERAL_FLAGS = {"--help", "--help-all", "--completion", "--robot.type"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def parse(words):
    name, module, flags = find_command(words)
    recipe = parse_flags(name, module, flags).get("recipe")
    if recipe and name in RECIPES_OF and not recipe.endswith(".toml"):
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


def spellings(module):
    tables = [f"--{name}.key" for name in getattr(module, "TABLES", ())]
    return {name for flag in accepted_flags(module, tables).values() for name in flag.spellings}


@pytest.fixture(scope="module")
def flags():
    return {name: spellings(find_command(name.split())[1]) | GENERAL_FLAGS for name in COMMANDS}


@each_page
def test_every_flag_in_a_sentence_exists(page, flags):
    """It must be a flag of the command before it, or of any command if it stands alone."""
    for span in spans(page):
        words = span.removeprefix("oneiro ")
        command = next((name for name in COMMANDS if words.startswith(f"{name} ")), None)
        if command or span.startswith("--"):
            known = flags[command] if command else set().union(*flags.values())
            tables = {flag.rpartition(".")[0] for flag in known}
            named = set(re.findall(r"(?<![\w-])--[a-z][\w.-]*\w(?![\w.=-])", words))
            assert named <= known | tables, span


@each_page
def test_every_benchmark_that_is_run_has_those_flags(page):
    for words in shell_lines(page):
        if words[0] == "python" and words[1].startswith("benchmarks/"):
            own = words[: words.index("--")] if "--" in words else words
            source = (ROOT / words[1]).read_text("utf-8")
            named = [word.replace("--no-", "--") for word in own if word.startswith("--")]
            assert [flag for flag in named if flag[2:] not in source] == []


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in links(page):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_command_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs/reference.py"))["page"]()
    assert text_of("commands.md") == page, "Run `python docs/reference.py`."


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {ROOT / name for name, _ in links(PAGES[0])}


def test_the_manual_names_every_benchmark():
    scripts = [path for path in ROOT.glob("benchmarks/*.py") if "__main__" in path.read_text()]
    listed = re.findall(r"benchmarks/(\w+\.py)", "".join(map(text_of, PAGES)))
    assert set(listed) == {path.name for path in scripts}


def test_every_page_that_the_code_names_exists():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("src/**/*.py"))
    named = set(re.findall(r"docs/[\w-]+\.md", source))
    assert named
    assert {ROOT / name for name in named} <= set(PAGES)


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


@pytest.mark.parametrize("page", ["codeworld-safe.md", "rlinf.md"])
def test_the_recipes_of_train_are_read(page, tmp_path):
    (recipe,) = blocks(page, "toml")
    (path := tmp_path / "recipe.toml").write_text(recipe)
    assert from_plain(TrainSettings, read_recipe(str(path), "train")[1], page) != TrainSettings()
