import re

import pytest

from greenroom.gateway.cli.flags import flags
from tests.servers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_table_of_flags_is_the_one_that_the_options_give():
    rows = [
        f"| `{flag.name}` | {'' if flag.default in (None, ()) else flag.default} | {flag.help} |" for flag in flags()
    ]
    table = "\n".join(rows).replace("|  |", "| |")
    assert f"|---|\n{table}\n\n" in (ROOT / "docs/serving.md").read_text(), f"docs/serving.md should have:\n{table}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_page_and_a_heading_that_exist(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
