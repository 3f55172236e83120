import re
from pathlib import Path

import bpfload
from bpfload.trace.events import Lost, Syscall


def trace(argv, *, cwd=None, calls=(), **options):
    """Every event of a command."""
    with bpfload.Tracer(calls, **options) as tracer:
        tracer.spawn(argv, cwd=cwd)
        events = list(tracer.events())
    assert not [event for event in events if isinstance(event, Lost)]
    return events


def calls_in(events, *names):
    return [e for e in events if isinstance(e, Syscall) and (not names or e.name in names)]


def scenes(events, names):
    """The events of each of calls.c's scenes."""
    found, current = {}, []
    for event in events:
        if isinstance(event, Syscall) and event.name == "getpriority":
            current = found[names[event.args["who"] - 1]] = []
        else:
            current.append(event)
    return found


def only(events, name):
    (call,) = calls_in(events, name)
    return call


def hooked_tracepoints():
    """Those of system calls that this process has links to, as the kernel tells."""
    infos = (path.read_text() for path in Path("/proc/self/fdinfo").iterdir() if path.exists())
    return {name for info in infos for name in re.findall(r"tp_name:\s(sys_\w+)", info)}
