"""Hooks that are perf events: tracepoints, single kprobes and uprobes, and sampling."""

from __future__ import annotations

import errno
import os
from collections.abc import Sequence
from contextlib import ExitStack

from bpfload import text
from bpfload.errors import UnsupportedError
from bpfload.formats.abi.bpf import AttachType
from bpfload.kernel.attach.link import Link
from bpfload.kernel.host import counters, cpus, features, tracefs
from bpfload.kernel.linux import bpf, perf
from bpfload.kernel.linux.fd import Fd
from bpfload.kernel.linux.refusals import ENOTSUPP, Hints, explained
from bpfload.kernel.linux.syscall import word
from bpfload.objects.hooks import Kprobe, PerfEvent, Point, Tracepoint, Uprobe
from bpfload.perfdata.attr import DISABLED, FREQ, TRACEPOINT, Attr

DEFAULT_FREQUENCY = 99
_RETURN, _SEMAPHORE_SHIFT = 1, 32
_NO_FUNCTION = ("the kernel has no such function", "a name from /proc/kallsyms, or load its module")
_UNPROBEABLE = ("the kernel cannot probe the instruction there", "another line or offset")
KPROBE_HINTS: Hints = {
    errno.ENOENT: _NO_FUNCTION,
    errno.ESRCH: _NO_FUNCTION,
    errno.EINVAL: ("the kernel forbids probes in this place", "one of its callers"),
    errno.EILSEQ: ("no instruction starts at that offset", "an offset from a disassembly"),
    errno.EADDRNOTAVAIL: ("several functions have this name", "a probe definition with its file"),
}
UPROBE_HINTS: Hints = {
    errno.ENOENT: ("there is no such file", "check the path"),
    errno.EINVAL: ("the offset is outside the file, or the file cannot be probed", "check both"),
    errno.EOPNOTSUPP: _UNPROBEABLE,
    errno.ENOEXEC: _UNPROBEABLE,
    ENOTSUPP: _UNPROBEABLE,
}
_TOO_MANY = {errno.E2BIG: ("64 programs are attached there already", "stop another tracer")}
_READS_TOO_FAR = {
    errno.EACCES: (
        "the program reads beyond the end of this tracepoint's record",
        "compare its context struct with the event's format file in tracefs",
    )
}


def tracepoint(program: int, point: Tracepoint) -> Link:
    # The program runs all the same. An enabled event would also count each hit on its own CPU,
    # whatever the process, and that costs more than most programs.
    attr = Attr(TRACEPOINT, tracefs.event_id(point.group, point.event), flags=DISABLED)
    return Link(_bind(program, attr, str(point), link_hints=_READS_TOO_FAR), slow=True)


def kprobe(program: int, point: Kprobe) -> Link:
    symbol = None if point.address else text.encode(point.symbol)
    place = point.address or point.offset
    attr = Attr(pmu("kprobe"), _RETURN * point.is_return, config1=word(symbol), config2=place)
    return Link(_bind(program, attr, str(point), KPROBE_HINTS, cookie=point.cookie), slow=True)


def uprobe(program: int, point: Uprobe, pid: int | None) -> Link:
    path = os.fsencode(point.path)
    config = _RETURN * point.is_return | point.semaphore << _SEMAPHORE_SHIFT
    attr = Attr(pmu("uprobe"), config, config1=word(path), config2=point.file_offset)
    fd = _bind(program, attr, str(point), UPROBE_HINTS, pid=pid, cookie=point.cookie)
    return Link(fd, slow=True)


def defined_uprobe(program: int, event: int, what: str, pid: int, cookie: int) -> Link:
    """The program runs at each site of a tracefs event, for whoever has that event open."""
    attr = Attr(TRACEPOINT, event, flags=DISABLED)
    return Link(_bind(program, attr, what, UPROBE_HINTS, pid=pid, cookie=cookie), slow=True)


def defined_kretprobe(program: int, event: int, point: Kprobe) -> Link:
    attr = Attr(TRACEPOINT, event)
    return Link(_bind(program, attr, str(point), KPROBE_HINTS, cookie=point.cookie), slow=True)


def describe(points: Sequence[Point]) -> str:
    return f"{points[0]} and {len(points) - 1} more" if points[1:] else str(points[0])


def sampling(program: int, point: PerfEvent) -> Link:
    attr = counters.attr(point.event)._replace(
        period=point.period or point.frequency or DEFAULT_FREQUENCY,
        flags=0 if point.period else FREQ,
    )
    with ExitStack() as undo:
        fds = [
            undo.enter_context(_bind(program, attr, str(point), counters.HINTS, cpu=cpu))
            for cpu in cpus.online()
        ]
        undo.pop_all()
    return Link(*fds)


def pmu(name: str) -> int:
    with explained(f"cannot find the kernel's {name} events"):
        number = features.pmu_type(name)
    if number is None:
        raise UnsupportedError(
            f"this kernel has no {name}s",
            f"it was built without CONFIG_{name.upper()}_EVENTS",
            f"a tracepoint, or a kernel with {name}s, as every major distribution's has",
        )
    return number


def _bind(
    program: int,
    attr: Attr,
    what: str,
    hints: Hints | None = None,
    *,
    link_hints: Hints | None = None,
    pid: int | None = None,
    cpu: int | None = None,
    cookie: int = 0,
) -> Fd:
    """Open an event and give it the program. The one descriptor returned keeps both."""
    if cpu is None:
        # A probe's program runs on every CPU, whichever its event is opened on.
        cpu = -1 if pid else cpus.online()[0]
    failure = f"cannot attach to {what}"
    with explained(failure, hints):
        event = perf.open_event(attr, pid or -1, cpu, what=what)
    with ExitStack() as stack, explained(failure, {**_TOO_MANY, **(link_hints or {})}):
        stack.enter_context(event)
        if features.has("perf_link") is not False:
            kind = AttachType.PERF_EVENT
            return bpf.create_link(what, program, event.fileno(), kind, "Q", cookie)
        if cookie:
            raise UnsupportedError(failure, "this kernel has no attach cookies", "Linux 5.15")
        perf.control(event, perf.SET_BPF, program)
        stack.pop_all()
        return event
