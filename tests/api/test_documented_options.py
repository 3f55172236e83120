"""Each command's page has the options of its `--help`, and no others."""

import re

import pytest

from bpfload.cli.main import COMMANDS, build_parser
from support import CHECKOUT

# The commands that are not on a page of their own name.
PAGES = {
    "check": "run",
    "inspect": "run",
    "asm": "assembly",
    "disasm": "assembly",
    "doctor": "kernels",
    "completion": "overview",
}
# These pages refer to others for whole groups of options.
BORROWED = {"explain": ["probe"], "step": ["explain", "probe"]}


def page(name):
    return (CHECKOUT / f"docs/reference/{PAGES.get(name, name)}.md").read_text()


def flags(text):
    return set(re.findall(r"(?<![\w#-])--?[a-zA-Z][\w-]*", text))


def options(name):
    """The spellings of each option."""
    [commands] = build_parser([name])._subparsers._group_actions
    spellings = [set(action.option_strings) for action in commands.choices[name]._actions]
    return [each for each in spellings if each and "--help" not in each]


@pytest.mark.parametrize("name", COMMANDS)
def test_the_page_names_every_option(name):
    named = flags("\n".join(map(page, [name, *BORROWED.get(name, [])])))
    assert [each for each in options(name) if not each & named] == []


@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in PAGES])
def test_the_table_has_only_options_that_exist(name):
    rows = re.findall(r"^\| (`-[^|]*)\|", page(name), re.M)
    known = {flag for each in options(name) for flag in each}
    assert rows
    assert flags(" ".join(rows)) - known == set()
