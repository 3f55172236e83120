"""The links and paths that the manual, the source and its messages name lead somewhere."""

import re
import subprocess

import pytest

from support import CHECKOUT, require
from tests.examples.pages import PAGES

DOCUMENTS = [*PAGES, CHECKOUT / "CHANGELOG.md", CHECKOUT / "CONTRIBUTING.md"]
each_document = pytest.mark.parametrize(
    "page", DOCUMENTS, ids=lambda page: str(page.relative_to(CHECKOUT))
)
_FOLDERS = "benchmarks|bpfload|deploy|docs|examples|kernel-fixtures|native|scripts|tests"
_PATH = re.compile(rf"(?<![\w/.~}}-])((?:{_FOLDERS})/[\w/.@*-]*[\w/*])(?:#([\w-]+))?")
_NOT_OURS = ("bpfload/kind", "scripts/bpf_doc.py")  # in a test's cache, and in Linux's source


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    heads = re.findall(r"^#+ (.*)", prose, flags=re.M)
    return [re.sub(r"[^\w -]", "", head.lower()).replace(" ", "-") for head in heads]


def exists(name, home=CHECKOUT):
    """A name may be a glob, and a module's may lack its suffix."""
    return any(home.glob(name)) or any(home.glob(f"{name}.*"))


def dead_paths(text):
    return [
        f"{name}#{anchor}".rstrip("#")
        for name, anchor in _PATH.findall(text)
        if not exists(name) or (anchor and anchor not in anchors(CHECKOUT / name))
    ]


@each_document
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_document
def test_the_modules_that_it_names_exist(page):
    package = CHECKOUT / "bpfload"
    starts = "|".join(path.name for path in package.iterdir() if path.is_dir())
    for name in re.findall(rf"`((?:{starts})/[\w/.-]*)`", page.read_text()):
        assert exists(name, package), name


def test_every_path_that_any_file_names_exists():
    require("git", CHECKOUT / ".git")
    search = ["git", "-c", "safe.directory=*", "grep", "-I", "-E", f"({_FOLDERS})/"]
    lines = subprocess.check_output(search, cwd=CHECKOUT, text=True).splitlines()
    found = [line.split(":", 1) for line in lines]
    assert len(found) > 100
    dead = [
        f"{file}: {name}"
        for file, text in found
        for name in dead_paths(text)
        if name not in _NOT_OURS
    ]
    assert not dead, "\n".join(dead)


def test_a_dead_path_is_noticed():
    page = "docs/guide/fleet.md"
    text = f"See {page}, {page}x and {page}#3-ask-the-fleet or {page}#nowhere."
    assert dead_paths(text) == [f"{page}x", f"{page}#nowhere"]


def test_the_readme_lists_every_page():
    readme = (CHECKOUT / "README.md").read_text()
    pages = [page.relative_to(CHECKOUT) for page in CHECKOUT.glob("docs/**/*.md")]
    assert pages
    assert [page for page in pages if f"({page})" not in readme] == []
