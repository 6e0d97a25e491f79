"""The README and the pages of docs/, as their reader would copy from them."""

import re
import shlex

from places import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)


def text_of(page):
    return (ROOT / "docs" / page).read_text("utf-8")


def blocks(page, language):
    return [block for name, block in FENCED.findall(text_of(page)) if name == language]


def prose(page):
    return FENCED.sub("", text_of(page))


def shell_lines(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def commands(page):
    """The words after `oneiro` in each of its lines, also under torchrun."""
    return [
        words[words.index("oneiro") + 1 :]
        for words in shell_lines(page)
        if words[0] in ("oneiro", "torchrun")
    ]


def spans(page):
    """What its sentences and tables set as code."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]
