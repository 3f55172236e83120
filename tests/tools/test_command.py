"""`bpfload tools`: the list, the help, the source and the options."""

import pytest

from bpfload.tools import find_tools


def test_it_lists_each_tool_on_one_line(cli):
    _, *lines = cli("tools").stdout.splitlines()
    rows = cli("tools", "--json").rows("tool")
    assert [line.split(None, 1) for line in lines] == [[r["name"], r["summary"]] for r in rows]
    assert [row["name"] for row in rows] == [tool.name for tool in find_tools()]
    assert max(map(len, lines)) <= 80


def test_a_wrong_name_gets_the_closest(cli):
    assert "try: opensnoop\n" in cli("tools", "opensnop", "-a", status=1).stderr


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
