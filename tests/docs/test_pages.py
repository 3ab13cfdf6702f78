"""The manual's links lead somewhere, and what it takes from the code or from another page is current."""

import re

import pytest
from markdown_it import MarkdownIt

from docs import generate
from tests.support.processes import REPO

PAGES = sorted([*REPO.glob("*.md"), *REPO.glob("docs/*.md"), *REPO.glob("examples/*.md")])
SOURCE_FOLDERS = ("agent", "model_contracts", "benchmarks", "packaging", "systemd")
# The packages install the manual in /usr/share/fieldmodel.
PAGE_IN_SOURCE = re.compile(r"(?:docs|/usr/share/fieldmodel)/([\w-]+\.md(?:#[\w-]+)?)")


def anchors_of(page):
    """As GitHub makes them from the headings."""
    tokens = MarkdownIt().parse(page.read_text())
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links_of(page):
    for block in MarkdownIt().enable("table").parse(page.read_text()):
        for token in block.children or ():
            target = token.attrGet("href") or token.attrGet("src")
            if target and "://" not in target:
                yield target


def leads_somewhere(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPO)))
def test_every_link_and_anchor_exists(page):
    assert [link for link in links_of(page) if not leads_somewhere(link, page)] == []


def test_every_page_that_the_source_names_exists():
    files = [REPO / "Makefile"]
    for folder in SOURCE_FOLDERS:
        files += [path for path in (REPO / folder).rglob("*") if path.is_file() and path.suffix not in (".pyc", ".so")]
    named = {(str(file), link) for file in files for link in PAGE_IN_SOURCE.findall(file.read_text(errors="replace"))}
    assert named
    assert [(file, link) for file, link in named if not leads_somewhere(link, REPO / "docs/any.md")] == []


def test_the_readme_leads_to_every_page():
    linked = {link.partition("#")[0] for link in links_of(REPO / "README.md")}
    assert {f"docs/{page.name}" for page in REPO.glob("docs/*.md")} <= linked


def test_the_readmes_comparison_comes_from_the_performance_page():
    table = [line for line in (REPO / "README.md").read_text().splitlines() if line.startswith("|")]
    figures = re.findall(r"\b[\d.]+ (?:ms|MB|s)\b", "\n".join(table))
    performance = (REPO / "docs/performance.md").read_text()
    assert figures
    assert [figure for figure in figures if f"| {figure}" not in performance] == []


# They give Linux's defaults.
@pytest.mark.linux
def test_the_generated_pages_are_current():
    for path, text in generate.current_pages().items():
        assert path.read_text() == text, "Run `make docs`."
