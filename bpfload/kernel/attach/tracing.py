"""Raw tracepoints, hooks that BTF names, and iterators."""

from __future__ import annotations

import errno
import os
import struct
from collections.abc import Mapping
from contextlib import suppress

from bpfload import proc
from bpfload.formats.abi.bpf import AttachType, BpfCommand
from bpfload.kernel.attach.link import Link
from bpfload.kernel.linux import bpf
from bpfload.kernel.linux.refusals import ENOTSUPP, explained
from bpfload.kernel.runtime.maps import Map
from bpfload.objects.hooks import BtfHook, RawTracepoint

_RAW_HINTS = {
    errno.ENOENT: ("this kernel has no such tracepoint", "its name without the group"),
    errno.EINVAL: ("the program reads more arguments than the tracepoint has", "declare fewer"),
}
_NO_TRAMPOLINE = ("this kernel cannot put a BPF trampoline there", "a kprobe or a tracepoint")
BTF_HINTS = dict.fromkeys((ENOTSUPP, errno.EOPNOTSUPP, errno.EBUSY), _NO_TRAMPOLINE)
_READ_SIZE = 1 << 16


def raw_tracepoint(program: int, point: RawTracepoint) -> Link:
    with explained(f"cannot attach to {point}", _RAW_HINTS):
        return Link(bpf.open_raw_tracepoint(str(point), program, point.name))


def btf_hook(
    program: int, kind: AttachType | None, point: BtfHook, maps: Mapping[str, Map]
) -> Link:
    if point.kind.startswith("iter"):
        target = struct.pack("=I", maps[point.map].fileno()) if point.map else b""
        return iterator(program, str(point), target)
    with explained(f"cannot attach to {point}", BTF_HINTS):
        if kind == AttachType.TRACE_FSESSION:
            return Link(bpf.create_link(str(point), program, 0, kind))
        return Link(bpf.open_raw_tracepoint(str(point), program, None))


def is_ftrace_off() -> bool:
    """The kernel then accepts a hook at a function's entry, and never runs it."""
    with suppress(OSError):  # a shortage of descriptors must not fail a detach
        return proc.read("/proc/sys/kernel/ftrace_enabled").strip() == b"0"
    return False


def iterator(program: int, what: str, target: bytes = b"") -> Link:
    """`target` is a `union bpf_iter_link_info`."""
    fields = (target or None, len(target))
    with explained(f"cannot attach to {what}"):
        return Link(bpf.create_link(what, program, 0, AttachType.TRACE_ITER, "QI", *fields))


def read_iterator(link: Link) -> bytes:
    """Run an iterator from start to end, and give all that it wrote."""
    output = bytearray()
    with (
        explained("cannot read the iterator"),
        bpf.create("iterator", BpfCommand.ITER_CREATE, "I", link.fileno()) as fd,
    ):
        while True:
            try:
                chunk = os.read(fd.fileno(), _READ_SIZE)
            except BlockingIOError:  # a million objects went by without output
                continue
            if not chunk:
                return bytes(output)
            output += chunk
