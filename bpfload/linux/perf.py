"""perf_event_open(2). Failures are OSErrors."""

from __future__ import annotations

import struct
from typing import NamedTuple

from bpfload.linux import syscall
from bpfload.linux.fd import Fd

HARDWARE, SOFTWARE, TRACEPOINT, HW_CACHE, RAW = range(5)
BPF_OUTPUT = 10  # a software event
DISABLED, INHERIT, FREQUENCY, WATERMARK, USE_CLOCKID = (1 << bit for bit in (0, 1, 10, 14, 25))
SAMPLE_TIME, SAMPLE_RAW = 1 << 2, 1 << 10
FORMAT_LOST = 1 << 4
ENABLE, DISABLE, SET_BPF = 0x2400, 0x2401, 0x4004_2408

_CLOEXEC = 8
_ATTR = struct.Struct("=IIQQQQQIIQQ20xi32x")


class Attr(NamedTuple):
    """The fields of perf_event_attr that probes and buffers need."""

    type: int
    config: int
    period: int = 0  # or the frequency
    sample_type: int = 0
    read_format: int = 0
    flags: int = 0
    wakeup: int = 0
    bp_type: int = 0
    config1: int = 0
    config2: int = 0
    clockid: int = 0

    def pack(self) -> bytes:
        return _ATTR.pack(self.type, _ATTR.size, *self[1:])


def open_event(attr: bytes, pid: int, cpu: int, *, group: int = -1, what: str = "perf event") -> Fd:
    # The kernel writes to the attr when it objects to its size.
    return Fd(syscall.invoke("perf_event_open", bytearray(attr), pid, cpu, group, _CLOEXEC), what)


def control(event: Fd, request: int, argument: int = 0) -> None:
    syscall.invoke("ioctl", event.fileno(), request, argument)
