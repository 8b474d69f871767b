"""Takes the commands, examples and links out of the project's Markdown."""

import re
import shlex
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

from coordinator.cli import main as coordinator
from edge_agent.cli import main as agent
from fleet_lab.cli import main as lab

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    str(path.relative_to(ROOT))
    for pattern in ("*.md", "docs/*.md", "models/*/README.md")
    for path in ROOT.glob(pattern)
)
# A changelog also names what is gone.
MANUAL = [page for page in PAGES if page != "CHANGELOG.md"]
PROGRAMS = {"fedling": coordinator, "fedling-agent": agent, "fedling-lab": lab}


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def blocks(page, *languages):
    """An indented block has the language ""."""
    found = (token for token in tokens(page) if token.type in ("fence", "code_block"))
    return [token.content for token in found if token.info in languages]


def inline(page, kind):
    return [child for token in tokens(page) for child in token.children or () if child.type == kind]


def spans(page):
    return [token.content for token in inline(page, "code_inline")]


def links(page):
    pages = [token.attrs["href"] for token in inline(page, "link_open")]
    return pages + [token.attrs["src"] for token in inline(page, "image")]


def anchors(page):
    """As GitHub makes them from the headings."""
    pairs = zip(tokens(page), tokens(page)[1:], strict=False)
    titles = (text.content for before, text in pairs if before.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def shell_lines(page):
    """A line goes on after a backslash, and a synopsis where the next line has more options."""
    text = re.sub(r"\\\n|\n +(?=\[-)", " ", "".join(blocks(page, "sh", "")))
    return [part.strip() for line in text.splitlines() for part in line.split("&&") if part.strip()]


def fedling_words(line):
    """The line from the program's name on, if it runs one of Fedling's."""
    line = re.sub(r'^(sudo )?(?:"\$\(command -v (\S+)\)"|\S*/bin/)?', r"\2", line)
    return shlex.split(line, comments=True) if line.partition(" ")[0] in PROGRAMS else None


def on_every_page(find, pages=MANUAL):
    """Raises if there is nothing, since pytest would skip a test that has no cases."""
    found = [(page, item) for page in pages for item in dict.fromkeys(find(page))]
    assert found
    return found
