"""`bpfload tools`: the list, the help, the source and the options."""

import re
from pathlib import Path

import pytest

import bpfload
from bpfload.tools import find_tools
from support import CHECKOUT

MANUAL = CHECKOUT / "docs/reference/tools.md"


def test_it_lists_each_tool_on_one_line(cli):
    _, *lines = cli("tools").stdout.splitlines()
    rows = cli("tools", "--json").rows("tool")
    assert [line.split(None, 1) for line in lines] == [[r["name"], r["summary"]] for r in rows]
    assert [row["name"] for row in rows] == [tool.name for tool in find_tools()]
    assert max(map(len, lines)) <= 80


def test_a_wrong_name_gets_the_closest(cli):
    assert "try: opensnoop\n" in cli("tools", "opensnop", "--failed", "-a", status=2).stderr


def test_python_finds_them_too():
    assert [option[:2] for option in bpfload.find_tool("opensnoop").options] == [
        ("FAILED", False), ("STRING_SIZE", 256)
    ]  # fmt: skip
    with pytest.raises(bpfload.UsageError, match="try: opensnoop"):
        bpfload.find_tool("opensnop")


@pytest.mark.parametrize("tool", find_tools(), ids=lambda tool: tool.name)
def test_each_has_help_that_fits_and_a_row_in_the_manual(tool):
    assert max(map(len, tool.help.splitlines())) <= 80
    [row] = re.findall(rf"^\| {tool.name} \|([^|]*)\|.*\|.*\|$", MANUAL.read_text(), re.M)
    flags = [word.strip("-").upper().replace("-", "_") for word in re.findall("`(.+?)`", row)]
    assert [{"X": "BINARY"}.get(flag, flag) for flag in flags] == [o.name for o in tool.options]


def test_the_source_needs_no_argument(cli):
    source = cli("tools", "funclatency", "--source").stdout
    assert source == Path(bpfload.find_tool("funclatency")).read_text()


def test_a_target_needs_a_tool(cli):
    assert "no tool is named" in cli("tools", "-a", status=2).stderr


def test_help_has_the_tools_own_text_and_options(cli):
    text = cli("tools", "opensnoop", "--help").stdout
    assert "Each file that is opened" in text
    assert "show only the opens that fail" in text


@pytest.mark.root
def test_a_copy_does_the_same_with_set(cli, tmp_path):
    (copy := tmp_path / "mine.py").write_text(cli("tools", "opensnoop", "--source").stdout)
    workload = "--json", "--", "sh", "-c", ": < /dev/null; true < /no/such/file; :"
    for words in (("tools", "opensnoop", "--failed"), ("run", copy, "--set", "FAILED=true")):
        events = [row["value"] for row in cli(*words, *workload).rows("event")]
        assert (events[-1]["path"], events[-1]["result"]) == ("/no/such/file", "ENOENT")
        assert "/dev/null" not in [event["path"] for event in events]
