"""Samples, whose fields depend on their event, and the samples that are embedded in others."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from operator import itemgetter

from bpfload.perfdata import attr as a
from bpfload.perfdata.attr import Event
from bpfload.perfdata.records import MODE_MASK, MODE_USER, SAMPLE, framed
from bpfload.tuples import NamedTuple

# In a call chain, values from CONTEXT_MAX up say whose addresses follow.
CONTEXT_KERNEL, CONTEXT_USER, CONTEXT_MAX = 2**64 - 128, 2**64 - 512, 2**64 - 4095
CONTEXT_USER_DEFERRED = 2**64 - 640  # a cookie follows, and no address

ABI_32, ABI_64 = 1, 2

# Each event of a group gets the stack of their common sample.
MOST_GROUP_FRAMES = 1 << 15

# The fields of fixed size, in their order in a sample.
_FIXED = (
    (a.IDENTIFIER, "Q", ("identifier",)),
    (a.IP, "Q", ("ip",)),
    (a.TID, "ii", ("pid", "tid")),
    (a.TIME, "Q", ("time_ns",)),
    (a.ADDR, "Q", ("address",)),
    (a.ID, "Q", ("id",)),
    (a.STREAM_ID, "8x", ()),
    (a.CPU, "i4x", ("cpu",)),
    (a.PERIOD, "Q", ("period",)),
)
_TRAILER = (a.TID, a.TIME, a.ID, a.STREAM_ID, a.CPU, a.IDENTIFIER)
_BRANCH_HW_INDEX, _BRANCH_COUNTERS = 1 << 17, 1 << 19

# What perf's off-CPU programs put in an event's raw data, by the event's name.
_EMBEDDED = {a.OFF_CPU: a.TID | a.PERIOD | a.CALLCHAIN, a.OFF_CPU + "-direct": 0x2101E7}
# Raw data no longer than this is a placeholder.
_EMBEDDED_ABOVE = 12


class Sample(NamedTuple):
    """A field that the event does not have is -1 (pid, tid, cpu), 0 or empty."""

    event: Event
    mode: int  # 1 kernel, 2 user
    ip: int
    pid: int
    tid: int
    time_ns: int
    address: int
    id: int
    cpu: int
    period: int
    callchain: tuple[int, ...] = ()
    raw: bytes = b""
    register_abi: int = 0  # ABI_32 or ABI_64
    registers: tuple[int, ...] = ()  # those in event.attr.regs_user
    user_stack: bytes = b""
    weight: int = 0
    counters: Mapping[int, int] = {}  # event id -> its count so far


class SampleFormat:
    """Decodes one event's samples. A sample that is too short raises struct.error."""

    def __init__(self, event: Event, order: str) -> None:
        self.event, self._order = event, order
        attr = event.attr
        self._type = attr.sample_type
        present = [field for field in _FIXED if self._type & field[0]]
        self.offsets = {bit: 8 + 8 * index for index, (bit, _, _) in enumerate(present)}
        self._fixed = struct.Struct(order + "".join(code for _, code, _ in present))
        self.variable_at = 8 + self._fixed.size
        names = [name for _, _, group in present for name in group]
        absent = dict(ip=0, pid=-1, tid=-1, time_ns=0, address=0, id=0, cpu=-1)  # noqa: C408
        absent["period"] = 1 if attr.flags & a.FREQ else attr.period or 1
        self._defaults = tuple(absent.values())
        self._pick = itemgetter(*map([*names, *absent].index, absent))
        self._header, self._u64 = struct.Struct(order + "4xH"), struct.Struct(order + "Q")
        self._registers = struct.Struct(f"{order}{attr.regs_user.bit_count()}Q")

        trailer = [bit for bit in _TRAILER if self._type & bit and attr.flags & a.SAMPLE_ID_ALL]
        self.trailer_size = 8 * len(trailer)
        # Counted back from the end of a record.
        self.trailer_offsets = {bit: 8 * (len(trailer) - n) for n, bit in enumerate(trailer)}
        self._embedded = None
        if self._type & a.RAW and event.name in _EMBEDDED:
            self._embedded = embedded_format(event, _EMBEDDED[event.name], order)

    def decode(self, data: bytes) -> Sample:
        sample = self.decode_body(data, 8, self._header.unpack_from(data)[0] & MODE_MASK)
        if self._embedded and len(sample.raw) > _EMBEDDED_ABOVE:
            # The raw bytes alone are passed on, so the inner sample cannot reach beyond them.
            inner = self._embedded.decode_body(sample.raw, 0, MODE_USER)
            ip = next((ip for ip in inner.callchain if ip < CONTEXT_MAX), inner.ip)
            time_ns = inner.time_ns or sample.time_ns
            return inner._replace(event=self.event, ip=ip, time_ns=time_ns, cpu=sample.cpu)
        return sample

    def decode_body(self, data: bytes, at: int, mode: int) -> Sample:
        kind, order, u64 = self._type, self._order, self._u64.unpack_from
        fixed = self._pick(self._fixed.unpack_from(data, at) + self._defaults)
        at += self._fixed.size
        chain: tuple[int, ...] = ()
        registers: tuple[int, ...] = ()
        counters: dict[int, int] = {}
        raw = stack = b""
        abi = weight = 0
        if kind & a.READ:
            counters, at = self._counters(data, at)
        if kind & a.CALLCHAIN:
            (count,) = u64(data, at)
            end = _within(data, at + 8 + 8 * count)
            if count * len(counters) > MOST_GROUP_FRAMES:
                raise struct.error(f"{len(counters)} events share a stack of {count} frames")
            chain, at = struct.unpack_from(f"{order}{count}Q", data, at + 8), end
        if kind & a.RAW:
            end = _within(data, at + 4 + struct.unpack_from(order + "I", data, at)[0])
            raw, at = data[at + 4 : end], end
        if kind & a.BRANCH_STACK:
            branches = self.event.attr.branch_sample_type
            at += u64(data, at)[0] * (32 if branches & _BRANCH_COUNTERS else 24)
            at = _within(data, at + (16 if branches & _BRANCH_HW_INDEX else 8))
        if kind & a.REGS_USER:
            (abi,) = u64(data, at)
            registers = self._registers.unpack_from(data, at + 8) if abi else ()
            at += 8 + 8 * len(registers)
        if kind & a.STACK_USER:
            (size,) = u64(data, at)
            at += 8
            if size:
                (used,) = u64(data, _within(data, at + size))
                stack, at = data[at : at + min(used, size)], at + size + 8
        if kind & (a.WEIGHT | a.WEIGHT_STRUCT):
            (weight,) = u64(data, at)
        rest = (chain, raw, abi, registers, stack, weight, counters)
        return Sample._make((self.event, mode, *fixed, *rest))

    def _counters(self, data: bytes, at: int) -> tuple[dict[int, int], int]:
        layout = self.event.attr.read_format
        times = 8 * (layout & a.FORMAT_TIMES).bit_count()
        width = 8 + 8 * (layout & (a.FORMAT_ID | a.FORMAT_LOST)).bit_count()
        if layout & a.FORMAT_GROUP:
            first, gap = at + 8 + times, 0
            end = _within(data, first + width * self._u64.unpack_from(data, at)[0])
        else:
            first, gap = at, times
            end = _within(data, at + width + times)
        if not layout & a.FORMAT_ID:
            return {}, end
        entry = struct.Struct(f"{self._order}Q{gap}xQ")
        pairs = (entry.unpack_from(data, place) for place in range(first, end, width + gap))
        return {event_id: value for value, event_id in pairs}, end


def embedded_format(event: Event, sample_type: int, order: str) -> SampleFormat:
    """For `decode_body` on the raw data of `event`."""
    return SampleFormat(Event("", event.attr._replace(sample_type=sample_type)), order)


def _within(data: bytes, end: int) -> int:
    if end > len(data):
        raise struct.error(f"a field ends {end - len(data)} bytes beyond the {len(data)} it has")
    return end


# Every event that bpfload writes has these fields, so all records have the same trailer.
COMMON = a.IDENTIFIER | a.IP | a.TID | a.TIME | a.CPU | a.PERIOD
TRAILER_SIZE = 32
_COMMON_HEAD, _COMMON_TAIL = struct.Struct("=QQiiQ"), struct.Struct("=i4xQ")


def encode(sample: Sample) -> bytes:
    """A sample of an event with the COMMON fields, and any of ADDR, CALLCHAIN, RAW and WEIGHT."""
    kind, chain = sample.event.attr.sample_type, sample.callchain
    body = _COMMON_HEAD.pack(sample.event.ids[0], *sample[2:6])
    if kind & a.ADDR:
        body += struct.pack("=Q", sample.address)
    body += _COMMON_TAIL.pack(sample.cpu, sample.period)
    if kind & a.CALLCHAIN:
        body += struct.pack(f"={len(chain) + 1}Q", len(chain), *chain)
    if kind & a.RAW:
        size = len(sample.raw) + -(len(sample.raw) + 4) % 8
        body += struct.pack(f"=I{size}s", size, sample.raw)
    if kind & a.WEIGHT:
        body += struct.pack("=Q", sample.weight)
    return framed(SAMPLE, sample.mode, body)


def trailer(time_ns: int = 0, event_id: int = 0) -> bytes:
    """The end of any other record, given the COMMON fields. Time 0 means from the start."""
    return struct.pack("=8xQ8xQ", time_ns, event_id)


def trailer_time(record: bytes) -> int:
    return int(struct.unpack_from("=Q", record, len(record) - TRAILER_SIZE + 8)[0])
