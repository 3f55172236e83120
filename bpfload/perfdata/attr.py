"""perf_event_attr, which says what an event counts and which fields its samples have."""

from __future__ import annotations

import struct
import sys

from bpfload.tuples import NamedTuple

NATIVE = "<" if sys.byteorder == "little" else ">"

HARDWARE, SOFTWARE, TRACEPOINT, RAW_COUNTER = 0, 1, 2, 4
CYCLES = 0
CPU_CLOCK, TASK_CLOCK, DUMMY, BPF_OUTPUT = 0, 1, 9, 10

# The bits of sample_type.
(
    IP, TID, TIME, ADDR, READ, CALLCHAIN, ID, CPU, PERIOD, STREAM_ID, RAW, BRANCH_STACK,
    REGS_USER, STACK_USER, WEIGHT, DATA_SRC, IDENTIFIER,
) = (1 << bit for bit in range(17))  # fmt: skip
WEIGHT_STRUCT = 1 << 24

# The bits of flags.
DISABLED, INHERIT, EXCLUDE_KERNEL, EXCLUDE_HV = 1, 1 << 1, 1 << 5, 1 << 6
MMAP, COMM, FREQ, ENABLE_ON_EXEC, TASK, WATERMARK = (1 << bit for bit in (8, 9, 10, 12, 13, 14))
SAMPLE_ID_ALL, EXCLUDE_CALLCHAIN_USER, MMAP2 = 1 << 18, 1 << 22, 1 << 23
COMM_EXEC, USE_CLOCKID, KSYMBOL, BPF_EVENT, BUILD_ID = (1 << bit for bit in (24, 25, 29, 30, 34))
EXCLUDE_CALLCHAIN_KERNEL, INHERIT_THREAD = 1 << 21, 1 << 35

# The bits of read_format.
FORMAT_TIMES, FORMAT_ID, FORMAT_GROUP, FORMAT_LOST = 1 | 2, 4, 8, 16

# perf 6.1 refuses an attr that is longer than its own.
SIZE = 128
OFF_CPU = "offcpu-time"

_LAYOUT = "IIQQQQ8sIIQQQQIi32x"
_GENERIC_NAMES = {
    HARDWARE: "cycles instructions cache-references cache-misses branches branch-misses "
    "bus-cycles stalled-cycles-frontend stalled-cycles-backend ref-cycles",
    SOFTWARE: "cpu-clock task-clock page-faults context-switches cpu-migrations minor-faults "
    "major-faults alignment-faults emulation-faults dummy bpf-output",
}
GENERIC_EVENTS = {
    name: (kind, config)
    for kind, names in _GENERIC_NAMES.items()
    for config, name in enumerate(names.split())
}


class Attr(NamedTuple):
    type: int
    config: int
    period: int = 0  # a frequency, with the FREQ flag
    sample_type: int = 0
    read_format: int = 0
    flags: int = 0
    wakeup: int = 0
    breakpoint_type: int = 0
    config1: int = 0
    config2: int = 0
    branch_sample_type: int = 0
    regs_user: int = 0
    stack_user: int = 0
    clockid: int = 0

    def pack(self) -> bytes:
        flags = _flag_bytes(self.flags.to_bytes(8, "little"), NATIVE)
        return struct.pack(NATIVE + _LAYOUT, self.type, SIZE, *self[1:5], flags, *self[6:])

    @classmethod
    def unpack(cls, data: bytes, order: str) -> Attr:
        (size,) = struct.unpack_from(order + "I", data, 4)
        padded = data[: size or 64].ljust(SIZE, b"\0")
        kind, _, *fields = struct.unpack_from(order + _LAYOUT, padded)
        fields[4] = int.from_bytes(_flag_bytes(fields[4], order), "little")
        return cls(kind, *fields)

    @property
    def is_clock(self) -> bool:
        return self.type == SOFTWARE and self.config in (CPU_CLOCK, TASK_CLOCK)

    @property
    def generic_name(self) -> str:
        """For a file that does not name its events."""
        known = (name for name, event in GENERIC_EVENTS.items() if event == self[:2])
        return next(known, f"event-{self.type}-{self.config:#x}")


class Event(NamedTuple):
    name: str
    attr: Attr
    ids: tuple[int, ...] = ()

    @property
    def is_off_cpu(self) -> bool:
        return self.name.startswith(OFF_CPU)

    @property
    def counts_time(self) -> bool:
        """Whether a sample's period is in nanoseconds."""
        return self.is_off_cpu or self.attr.is_clock


def _flag_bytes(flags: bytes, order: str) -> bytes:
    # The flags are C bit-fields, which a big-endian compiler lays out from the top of each byte.
    return flags if order == "<" else bytes(int(f"{byte:08b}"[::-1], 2) for byte in flags)
