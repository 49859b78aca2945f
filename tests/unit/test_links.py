"""The manual's links lead somewhere, and the README leads to each of its pages."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MANUAL = sorted((ROOT / "docs").glob("*.md"))


def links_of(page):
    """Each relative link's file and heading."""
    targets = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8"))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in targets]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *MANUAL], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    for target, anchor in links_of(page):
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), target


def test_the_readme_lists_every_page():
    listed = {target for target, _ in links_of(ROOT / "README.md")}
    assert {page.resolve() for page in MANUAL} - listed == set()
