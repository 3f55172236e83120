"""strace and the tracer watch the very same run, so they must agree on every call."""

import re
import sys
from collections import defaultdict

import pytest

from support import require
from tests.trace.helpers import calls_in, trace

pytestmark = [pytest.mark.root, pytest.mark.also_guest("6.1")]

SCRIPT = """
mkdir -p tree/a/b && echo text > tree/a/file && ls -R tree && tar cf tree.tar tree &&
git init -q --template= tree && git -C tree add . &&
"$1" -I -S -c 'import os; os.listdir("tree")' && "$2" files sockets signals threads
"""
LINE = re.compile(r"(\w+)\((.*)\) += (\S+)(?: (E[A-Z_]+))?.*")
PATH_ARGUMENTS = {"filename", "pathname", "path", "oldname", "newname"}


def watched_by_both(folder, options, command):
    """Pairs of our call and strace's (name, arguments, result, errno)."""
    log = folder / "strace.log"
    argv = [require("strace"), "-f", "-qq", "-e", "signal=none", "-o", log, *options, *command]
    ours, theirs, begun = defaultdict(list), defaultdict(list), {}
    for call in calls_in(trace(argv, cwd=folder)):
        ours[call.tid].append(call)
    for line in log.read_text().splitlines():
        tid, text = line.split(None, 1)
        if text.endswith(" <unfinished ...>"):
            begun[tid] = text.removesuffix(" <unfinished ...>")
        else:
            text = begun.pop(tid) + text.partition("resumed>")[2] if text[0] == "<" else text
            theirs[int(tid)].append(LINE.fullmatch(text).groups())
    # We also see strace's child prepare itself.
    first = ours[next(iter(theirs))]
    del first[: [call.name for call in first].index("execve")]
    for tid, calls in theirs.items():
        assert [call.name for call in ours[tid]] == [name for name, *_ in calls]
    return [pair for tid in theirs for pair in zip(ours[tid], theirs[tid], strict=True)]


def quoted(value):
    data = value if isinstance(value, bytes) else value.encode("utf-8", "surrogateescape")
    return '"' + "".join(f"\\x{byte:02x}" for byte in data) + '"'


def expected_in_straces_line(call):
    for name, value in call.args.items():
        if (name in PATH_ARGUMENTS and value is not None) or isinstance(value, bytes):
            if name != "optval":
                yield quoted(value)
        elif name == "argv":
            yield from (quoted(word[:32]).rstrip('"') for word in value)
        elif isinstance(value, dict) and "addr" in value:
            yield from (f"htons({value['port']})", quoted(value["addr"]))
        elif isinstance(value, dict) and "path" in value:
            yield quoted(value["path"])
        elif name == "statbuf" and isinstance(value, dict) and value["st_size"]:
            yield f"st_size={value['st_size']},"


@pytest.mark.slow_on("6.1")
def test_same_calls_paths_addresses_and_results(program, tmp_path):
    require("git", "tar")
    command = ["sh", "-c", SCRIPT, "sh", sys.executable, program]
    pairs = watched_by_both(tmp_path, ["-xx"], command)
    assert {"ls", "tar", "git"} < {call.comm for call, _ in pairs}
    compared = 0
    for call, (_, arguments, result, errno) in pairs:
        assert call.errno == errno, call
        if result == "?" and not errno:
            assert call.ret is None, call
        elif not errno:
            assert call.ret == int(result, 8 if re.match(r"0\d", result) else 0), call
        assert not call.unreadable, call
        for part in expected_in_straces_line(call):
            assert part in arguments, call
            compared += 1
    assert compared > 500


@pytest.mark.also_guest("arm64")
def test_same_numbers_in_every_argument(program, tmp_path):
    command = [program, "files", "sockets", "signals", "threads"]
    compared = 0
    for call, (_, arguments, *_) in watched_by_both(tmp_path, ["-e", "raw=all"], command):
        raw = [int(word, 0) for word in arguments.split(", ") if word]
        if call.name == "futex":  # it leaves out arguments in the middle
            continue
        for (name, value), theirs in zip(call.args.items(), raw, strict=False):
            if isinstance(value, int) and f"{name}: [" not in call.text:
                assert value % (1 << 32) == theirs % (1 << 32), call
                compared += 1
    assert compared > 500
