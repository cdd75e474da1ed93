"""The pages agree with each other and with the source. None of this needs a server."""

import re
import runpy
from urllib.parse import urlsplit

import pytest

from perdure.core.settings import Settings
from tests.support.shell import ROOT

pytestmark = pytest.mark.sample

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """The file and the anchor of each relative link."""
    for link in map(urlsplit, re.findall(r"\]\(([^)]+)\)", prose(page))):
        if not link.scheme:
            yield (page.parent / link.path).resolve() if link.path else page, link.fragment


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_the_python_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs/reference/generate.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run `uv run python docs/reference/generate.py`."


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}


@each_page
def test_every_link_leads_somewhere(page):
    for target, anchor in links(page):
        assert target.exists() and (not anchor or anchor in anchors(target)), (target, anchor)


@each_page
def test_every_source_path_exists(page):
    roots = [ROOT, ROOT / "src/perdure", ROOT / "tests"]
    for path in re.findall(r"`((?:[a-z_]+/)+(?:\w+\.(?:py|sql|json|ya?ml))?)`", prose(page)):
        assert any((root / path).exists() for root in roots), path


@each_page
def test_a_name_that_links_to_a_source_file_is_defined_there(page):
    for name, path in re.findall(r"\[`([\w.]+)(?<!\.py)`\]\(([^)]+\.py)\)", prose(page)):
        for part in name.split("."):
            assert re.search(rf"(?m)(def |class |^){part}\b", (page.parent / path).read_text()), (name, path)


def test_the_reference_names_every_setting():
    page = (ROOT / "docs/reference/settings.md").read_text()
    assert [name for name in Settings.model_fields if f"_{name.upper()}`" not in page] == []
