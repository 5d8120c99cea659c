"""The README and the docs, as code blocks and links."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1"}
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def blocks(page, language):
    return [each.content for each in tokens(page) if each.type == "fence" and each.info == language]


def links(page):
    parts = [part for token in tokens(page) for part in token.children or ()]
    return [part.attrs[key] for part in parts for key in ("href", "src") if key in part.attrs]


def anchors(page):
    found = tokens(page)
    titles = [found[at + 1].content for at, each in enumerate(found) if each.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def commands(page):
    """The lines of its shell blocks, without their comments."""
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    return [line.partition(" #")[0].strip() for line in lines]
