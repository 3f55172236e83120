"""perf_event_open(2), and what can be asked of an event. Failures are OSErrors."""

from __future__ import annotations

import os
import sys

from bpfload.kernel.linux import syscall
from bpfload.kernel.linux.fd import Fd
from bpfload.perfdata.attr import Attr

ENABLE, DISABLE, SET_OUTPUT, SET_BPF = 0x2400, 0x2401, 0x2405, 0x4004_2408
_GET_ID = 0x8008_2407
_BY_CGROUP, _CLOEXEC = 4, 8


def open_event(
    attr: Attr, target: int, cpu: int, *, by_cgroup: bool = False, what: str = "perf event"
) -> Fd:
    """`target` is a thread, 0 for this one, -1 for all, or with `by_cgroup` a cgroup's fd."""
    # The kernel writes to the attr when it objects to its size.
    packed, flags = bytearray(attr.pack()), _CLOEXEC | _BY_CGROUP * by_cgroup
    return Fd(syscall.invoke("perf_event_open", packed, target, cpu, -1, flags), what)


def control(event: Fd, request: int, argument: int = 0) -> None:
    syscall.invoke("ioctl", event.fileno(), request, argument)


def event_id(event: Fd) -> int:
    answer = bytearray(8)
    syscall.invoke("ioctl", event.fileno(), _GET_ID, answer)
    return int.from_bytes(answer, sys.byteorder)


def count(event: Fd) -> int:
    """What the event has counted, with all that have inherited it."""
    return int.from_bytes(os.read(event.fileno(), 16)[:8], sys.byteorder)


def lost(event: Fd) -> int:
    """How many records found no room; 0 unless the event's read_format is FORMAT_LOST."""
    return int.from_bytes(os.read(event.fileno(), 16)[8:], sys.byteorder)
