"""Records for the BPF code that is already loaded: programs, trampolines and dispatchers."""

from __future__ import annotations

import mmap
import re
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from bpfload import proc, text
from bpfload.errors import BpfError
from bpfload.formats.abi.bpf import BpfCommand, ProgType
from bpfload.formats.btf.table import Btf
from bpfload.formats.kallsyms import Kallsyms
from bpfload.kernel.linux import bpf, syscall
from bpfload.perfdata.records import BpfEvent, Ksymbol

_IMAGE = re.compile(
    rb"([0-9a-fA-F]+)[ \t]+\S[ \t]+(bpf_(?:trampoline|dispatcher)_\S+)[ \t]+\[bpf\]"
)
_RUN_FROM_IMAGES = (ProgType.TRACING, ProgType.EXT, ProgType.LSM, ProgType.STRUCT_OPS, ProgType.XDP)
# Of bpf_prog_info: the type, tag, time of loading and name; the count of functions, twice, and
# where their addresses and lengths go; the BTF id; and the same for their types and their tags.
_INFO = struct.Struct("=I4x8s24xQ16x16s24xIIQQIIQI32xIQ")


def live_kallsyms() -> Kallsyms:
    return Kallsyms(proc.read("/proc/kallsyms"))


class BpfCode:
    """Live records tell only of what the recorded tasks load, so this looks again now and then."""

    def __init__(self, given: bytes | None) -> None:
        self.known: set[int | Ksymbol] = set()  # the program ids and images that have records
        self._given = given  # a listing to use in place of /proc/kallsyms
        self._functions: dict[int, Ksymbol] = {}  # by address

    def news(self, since: int, listing: Callable[[], Kallsyms]) -> Iterator[Ksymbol | BpfEvent]:
        """Yields records of what has come since the last look, which was at that time, or 0."""
        ids = program_ids()
        fresh = [number for number in ids or () if number not in self.known]
        if since and not fresh:
            return
        found = list(programs(fresh))
        if self._given is not None:
            kallsyms = Kallsyms(self._given)
        elif ids is None or may_have_images(fresh):
            kallsyms = listing().beyond_image()
        else:  # the kernel takes a tenth of a second to list its symbols, while the rings fill
            kallsyms = Kallsyms(b"")
        for record in found:
            # It may lie where an unloaded program did, whose earlier samples keep their name.
            when = since and max(since, record.time_ns)
            if isinstance(record, Ksymbol):
                for old in self._displaced_by(record) if since else ():
                    yield self._functions.pop(old.address)._replace(removed=True, time_ns=when)
                self._functions[record.address] = record
            yield record._replace(time_ns=when)
        starts = [record.address for record in found if isinstance(record, Ksymbol)]
        new = [image for image in images(kallsyms, starts) if image not in self.known]
        self.known.update(fresh, new)
        yield from (image._replace(time_ns=since) for image in new)

    def _displaced_by(self, new: Ksymbol) -> list[Ksymbol]:
        functions = self._functions.values()
        return [old for old in functions if -old.length < old.address - new.address < new.length]


def program_ids() -> list[int] | None:
    """None without the privilege to list them."""
    try:
        return list(bpf.ids(BpfCommand.PROG_GET_NEXT_ID))
    except OSError:
        return None


def programs(ids: Iterable[int]) -> Iterator[Ksymbol | BpfEvent]:
    for program_id in ids:
        # A program may vanish while the others are read.
        with suppress(OSError), bpf.open_by_id(BpfCommand.PROG_GET_FD_BY_ID, program_id) as program:
            yield from _describe(program.fileno(), program_id)


def may_have_images(ids: Iterable[int]) -> bool:
    """Whether any is of a type that runs from a trampoline or a dispatcher."""
    for program_id in ids:
        with suppress(OSError), bpf.open_by_id(BpfCommand.PROG_GET_FD_BY_ID, program_id) as program:
            if _info(program.fileno(), bytes(_INFO.size))[0] in _RUN_FROM_IMAGES:
                return True
    return False


def images(kallsyms: Kallsyms, others: Iterable[int] = ()) -> Iterator[Ksymbol]:
    """kallsyms has no lengths. An image has a page at most, but may be packed among `others`."""
    found = {}
    for hint in re.finditer(rb"bpf_(?:trampoline|dispatcher)_", kallsyms.data):
        start = kallsyms.data.rfind(b"\n", 0, hint.start()) + 1
        line = _IMAGE.search(kallsyms.data[start : hint.end() + 512].partition(b"\n")[0])
        if line and 0 < int(line[1], 16) < 1 << 64:
            found[int(line[1], 16)] = text.decode(line[2])
    starts = list(others)
    for address, name in sorted(found.items()):
        following = kallsyms.after(address)
        ends = [start for start in starts if start > address]
        end = min(address + mmap.PAGESIZE, *ends, following.address if following else 1 << 64)
        yield Ksymbol(address, end - address, name)


def _describe(fd: int, program_id: int) -> list[Ksymbol | BpfEvent]:
    _, tag, since_boot, name, count, _, _, _, btf_id, _, _, typed, _, _ = _info(
        fd, bytes(_INFO.size)
    )
    addresses, lengths, tags = bytearray(8 * count), bytearray(4 * count), bytearray(8 * count)
    types = bytearray(8 * typed)
    where = [syscall.word(buffer) for buffer in (addresses, lengths, types, tags)]
    request = (count, count, *where[:2], 0, 8, where[2], typed, count, where[3])
    _info(fd, _INFO.pack(0, b"", 0, b"", *request))
    names = _function_names(btf_id, types) if typed == count else []
    found: list[Ksymbol | BpfEvent] = []
    loaded_at = since_boot - time.clock_gettime_ns(time.CLOCK_BOOTTIME) + time.monotonic_ns()
    spans = zip(memoryview(addresses).cast("Q"), memoryview(lengths).cast("I"), strict=True)
    for n, (address, length) in enumerate(spans):
        # The kernel calls the functions of a program without BTF "F".
        function = names[n] if names else text.c_string(name) if n == 0 else "F"
        own_tag = tags[8 * n : 8 * n + 8] if n else tag
        symbol = f"bpf_prog_{own_tag.hex()}" + (f"_{function}" if function else "")
        if address and length:
            found.append(Ksymbol(address, length, symbol, time_ns=loaded_at))
    return [*found, BpfEvent(program_id, tag, time_ns=loaded_at)] if found else []


def _info(fd: int, request: bytes) -> tuple[Any, ...]:
    info = bytearray(request)
    bpf.call(BpfCommand.OBJ_GET_INFO_BY_FD, "IIQ", fd, len(info), info)
    return _INFO.unpack(info)


def _function_names(btf_id: int, func_info: bytearray) -> list[str]:
    try:
        with bpf.open_by_id(BpfCommand.BTF_GET_FD_BY_ID, btf_id) as found:
            btf = Btf(bpf.btf_data(found.fileno()))
        return [btf[type_id].name for _, type_id in struct.iter_unpack("=II", func_info)]
    except (OSError, BpfError):
        return []
