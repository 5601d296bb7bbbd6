"""Check every relative link in the manual and the result pages, and every page that the code names."""

import re

import pytest

from tests.support.processes import ROOT

PAGES = [page for folder in (".", "docs", "bench/results") for page in sorted((ROOT / folder).glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """Returns the anchors that GitHub makes of headings: in lower case, without punctuation, hyphenated."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_a_missing_page_or_heading_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# A `run`'s end\n```sh\n# comment\n```\n[1](#a-runs-end) [2](a.md#comment) [3](b.md) [4](a.md)\n")
    assert broken_links(page) == ["a.md#comment", "b.md"]


def test_the_readme_lists_every_page():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_every_page_that_the_code_names_exists():
    folders = ("fastfeed", "kernels", "examples", "tests", "bench")
    sources = [path.read_text("utf-8") for folder in folders for path in (ROOT / folder).rglob("*.py")]
    named = {name for source in sources for name in re.findall(r"\b(?:docs|bench/results)/[\w-]+\.md", source)}
    assert named and [name for name in named if not (ROOT / name).exists()] == []
