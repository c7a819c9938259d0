"""The manual's links, and the files that it names, exist."""

import re

import pytest

from paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@pytest.mark.parametrize("name", ["architecture.md", "development.md"])
def test_the_files_that_a_newcomer_is_sent_to_exist(name):
    paths = re.findall(r"`(\w+/[\w/.]*)`", (ROOT / "docs" / name).read_text())
    assert len(paths) > 10
    assert [
        path for path in paths if not (ROOT / path).exists() and not (ROOT / "handler/safeserve" / path).exists()
    ] == []
