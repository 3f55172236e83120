"""Multi links: one descriptor, and one wait in the kernel, for many probes of one program."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Sequence

from bpfload import text
from bpfload.errors import UnsupportedError, UsageError
from bpfload.formats.abi.bpf import AttachType
from bpfload.kernel.attach.link import Link
from bpfload.kernel.attach.perf_events import KPROBE_HINTS, UPROBE_HINTS, describe
from bpfload.kernel.attach.tracing import BTF_HINTS
from bpfload.kernel.host import features
from bpfload.kernel.linux import bpf
from bpfload.kernel.linux.refusals import explained
from bpfload.kernel.linux.syscall import word
from bpfload.objects.hooks import BtfHook, Kprobe, Uprobe


def kprobes(program: int, kind: AttachType, points: Sequence[Kprobe]) -> Link:
    """The points agree in `is_return`, and in whether they have an address."""
    what = describe(points)
    _require("kprobe_multi", what, "Linux 5.18 with CONFIG_FPROBE")
    if inside := [point for point in points if point.offset]:
        raise UsageError(f"cannot attach to {inside[0]}", "a multi link hooks only entries")
    names = [text.encode(point.symbol) for point in points]
    by_address = bool(points[0].address)
    places = _array(p.address for p in points) if by_address else _array(map(word, names))
    fields = (
        *(points[0].is_return, len(points)),
        *((None, places) if by_address else (places, None)),
        _array(point.cookie for point in points),
    )
    with explained(f"cannot attach to {what}", KPROBE_HINTS):
        return Link(bpf.create_link(what, program, 0, kind, "IIQQQ", *fields), slow=True)


def uprobes(program: int, kind: AttachType, points: Sequence[Uprobe], pid: int | None) -> Link:
    """The points agree in `path` and `is_return`."""
    what = describe(points)
    _require("uprobe_multi", what, "Linux 6.6")
    fields = (
        os.fsencode(points[0].path),
        _array(point.file_offset for point in points),
        _array(point.semaphore for point in points),
        _array(point.cookie for point in points),
        *(len(points), points[0].is_return, pid or 0),
    )
    with explained(f"cannot attach to {what}", UPROBE_HINTS):
        fd = bpf.create_link(what, program, 0, kind, "QQQQIII", *fields)
    return Link(fd, slow=True)


def trampolines(program: int, kind: AttachType, points: Sequence[BtfHook]) -> Link:
    what = describe(points)
    ids = struct.pack(f"={len(points)}I", *(point.type_id for point in points))
    with explained(f"cannot attach to {what}", BTF_HINTS):
        return Link(bpf.create_link(what, program, 0, kind, "QQI", ids, None, len(points)))


def _require(feature: str, what: str, kernel: str) -> None:
    if features.has(feature) is False:
        cause = f"this kernel has no {feature.replace('_', ' ')} links"
        raise UnsupportedError(f"cannot attach to {what}", cause, f"a single probe, or {kernel}")


def _array(numbers: Iterable[int]) -> bytes:
    items = list(numbers)
    return struct.pack(f"={len(items)}Q", *items)
