"""What each tool must report of workload.c. The host and the guests share these checks."""

import json
from collections.abc import Mapping
from pathlib import Path

from bpfload.script import Stack
from support import compile_native

_FLAGS = "-pthread", "-w", "-fno-omit-frame-pointer", "-fno-optimize-sibling-calls"


def workload(static=True):
    flags = (*_FLAGS, "-static") if static else _FLAGS
    return compile_native(Path(__file__).with_name("workload.c"), *flags, name="workload")


def facts_in(lines):
    rows = (json.loads(line) for line in lines if line.startswith('{"kind": "fact"'))
    return {name: value for row in rows for name, value in row.items()}


def as_json(value):
    """Give an event of the Python interface as the command would."""
    if isinstance(value, Stack):
        return [{"symbol": frame.symbol} for frame in value]
    if isinstance(value, Mapping):
        return {name: as_json(item) for name, item in value.items()}
    return list(value) if isinstance(value, tuple) else getattr(value, "name", value)


def columns(events, names):
    return [tuple(event[name] for name in names.split()) for event in events]


def check_opens(events, facts):
    assert columns(events[:6], "path flags result") == [
        ("/dev/null", "O_WRONLY|O_CLOEXEC", facts["fd"]),
        ("/no/such/file", "O_RDONLY", "ENOENT"),
        ("/dev/zero", "O_RDWR", facts["fd"]),
        ("/dev/null", "O_WRONLY|O_CREAT|O_TRUNC", facts["fd"]),
        ("/no/page", "O_RDONLY", "ENOENT"),
        (None, "O_RDONLY", "EFAULT"),
    ]
    assert set(columns(events[:6], "pid comm")) == {(facts["pid"], "workload")}


def check_execs(events, facts):
    assert columns(events, "pid ppid uid path argv") == [
        (facts["started"], facts["pid"], 0, "/bin/true", ["true", "one", "two words"])
    ]


def check_signals(events, facts):
    child = facts["signalled"]
    assert columns(events, "signal target result") == [
        ("SIGURG", child, 0),
        ("SIGTERM", 0x7FFFFFF0, "ESRCH"),
        ("SIGWINCH", child, 0),
        ("SIGURG", child, 0),
        ("SIGKILL", child, 0),
    ]
    assert set(columns(events, "pid comm")) == {(facts["pid"], "workload")}


def check_naps(buckets):
    """A sleep may last any longer than it was asked to, but no shorter."""
    highest = sorted(high for _, high, count in buckets for _ in range(count))
    assert len(highest) == 6
    assert highest[0] >= 5_000_000 and highest[-1] >= 70_000_000
    assert highest[0] < 70_000_000


def check_leaks(events):
    found = {}
    for event in events:
        names = [frame["symbol"] for frame in event["stack"]]
        if name := next((name for name in names if str(name).startswith("leak_")), None):
            assert names[names.index(name) + 1] == "leaks"
            assert name not in found
            found[name] = event["bytes"], event["blocks"]
    assert found == {
        "leak_grown": (200000, 1), "leak_page": (4096, 1), "leak_thrice": (3000, 3),
        "leak_zeros": (700, 1), "leak_aligned": (640, 1), "leak_unmoved": (55, 1),
        "leak_new": (33, 1),
    }  # fmt: skip
    sizes = [event["bytes"] for event in events]
    assert sizes == sorted(sizes, reverse=True) and 12345 not in sizes
