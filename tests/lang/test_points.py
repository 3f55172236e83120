"""A point with a colon is a line, a C++ name, a tracepoint, a mark or a timer."""

import pytest

from bpfload.errors import UsageError
from bpfload.lang.definitions import parse_definition
from bpfload.lang.model import ProbeEvent


@pytest.mark.parametrize(
    ("text", "event"),
    [
        ("sched:sched_switch", ProbeEvent("tracepoint", "sched", "sched_switch")),
        ("xhci-hcd:*", ProbeEvent("tracepoint", "xhci-hcd", "*")),
        ("9p:9p_client_req", ProbeEvent("tracepoint", "9p", "9p_client_req")),
        ("usdt:postgresql:query__start", ProbeEvent("usdt", "postgresql", "query__start")),
        ("usdt:gc__*", ProbeEvent("usdt", "*", "gc__*")),
        ("profile:100hz", ProbeEvent("timer", "profile", "100hz", 10_000_000)),
        ("profile:250us", ProbeEvent("timer", "profile", "250us", 250_000)),
        *((text, None) for text in ("file.c:12", "f:3", "f:0x1f", "usdt:12", "profile:99")),
        *((text, None) for text in ("ns::f", "usdt::f", "ns::f:2", "f@dir/x.c:7", "::f%return")),
    ],
)
def test_which_it_is(text, event):
    assert parse_definition(text).point.event == event


@pytest.mark.parametrize(
    "text",
    ["profile:0hz", "profile:200000hz", "profile:1us", "profile:hz:99", "exec=./app;sched:x"],
)
def test_refused(text):
    with pytest.raises(UsageError):
        parse_definition(text)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("tracepoint:sched:sched*", "sched:sched*"),
        ("kprobe:vfs_read", "vfs_read"),
        ("kr:vfs_*", "vfs_*%return"),
        ("uprobe:./app:ns::f", "-x ./app ns::f"),
        ("ur:libc:malloc", "-x libc malloc%return"),
        ("usdt:/bin/app:sale", "-x /bin/app usdt:sale"),
        ("usdt:app:shop:sale", "-x app usdt:shop:sale"),
        ("profile:hz:99", "profile:99hz"),
        ("interval:s:5", "--interval 5, or --duration 5"),
    ],
)
def test_bpftraces_spelling_is_translated(theirs, ours):
    with pytest.raises(UsageError) as refused:
        parse_definition(theirs)
    assert refused.value.remedy == ours


def test_the_commands_binary_is_for_its_functions_and_marks_only():
    texts = "f", "usdt:a:b", "sched:sched_switch", "profile:9hz"
    binaries = [parse_definition(text, binary="./app").binary for text in texts]
    assert binaries == ["./app", "./app", None, None]
