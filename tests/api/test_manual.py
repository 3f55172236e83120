"""The manual's links lead somewhere."""

import re

import pytest

from support import CHECKOUT
from tests.examples.pages import PAGES


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            heads = re.findall(r"^#+ (.*)", target.read_text(), flags=re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in heads]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_it_names_exist(page):
    folders = [path.name for path in (CHECKOUT / "bpfload").iterdir() if path.is_dir()]
    starts = "|".join(["bpfload", "native", "scripts", "tests", "kernel-fixtures", *folders])
    for name in re.findall(rf"`((?:{starts})/[\w/.-]*)`", page.read_text()):
        homes = (CHECKOUT, CHECKOUT / "bpfload")
        assert any((h / name).exists() or list(h.glob(f"{name}.*")) for h in homes), name


def test_the_readme_lists_every_page():
    readme = (CHECKOUT / "README.md").read_text()
    pages = [page.relative_to(CHECKOUT) for page in CHECKOUT.glob("docs/**/*.md")]
    assert pages
    assert [page for page in pages if f"({page})" not in readme] == []
