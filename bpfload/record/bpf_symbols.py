"""Records for the BPF code that is already loaded: programs, trampolines and dispatchers."""

from __future__ import annotations

import mmap
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from bpfload import text
from bpfload.abi.bpf import Command, ProgType
from bpfload.btf.table import Btf
from bpfload.errors import BpfError
from bpfload.linux import bpf, syscall
from bpfload.perfdata.records import BpfEvent, Ksymbol
from bpfload.symbols.kallsyms_index import KallsymsIndex

_IMAGE = re.compile(
    rb"([0-9a-fA-F]+)[ \t]+\S[ \t]+(bpf_(?:trampoline|dispatcher)_\S+)[ \t]+\[bpf\]"
)
_RUN_FROM_IMAGES = (ProgType.TRACING, ProgType.EXT, ProgType.LSM, ProgType.STRUCT_OPS, ProgType.XDP)
# Of bpf_prog_info: the type, tag and name; the count of functions, twice, and where their addresses
# and lengths go; the BTF id; and the same for their types and their tags.
_INFO = struct.Struct("=I4x8s48x16s24xIIQQIIQI32xIQ")


def program_ids() -> list[int]:
    """None without the privilege to list them."""
    try:
        return list(bpf.ids(Command.PROG_GET_NEXT_ID))
    except OSError:
        return []


def programs(ids: Iterable[int]) -> Iterator[Ksymbol | BpfEvent]:
    for program_id in ids:
        # A program may vanish while the others are read.
        with suppress(OSError), bpf.open_by_id(Command.PROG_GET_FD_BY_ID, program_id) as program:
            yield from _describe(program.fileno(), program_id)


def may_have_images(ids: Iterable[int]) -> bool:
    """Whether any is of a type that runs from a trampoline or a dispatcher."""
    for program_id in ids:
        with suppress(OSError), bpf.open_by_id(Command.PROG_GET_FD_BY_ID, program_id) as program:
            if _info(program.fileno(), bytes(_INFO.size))[0] in _RUN_FROM_IMAGES:
                return True
    return False


def images(kallsyms: KallsymsIndex, others: Iterable[int] = ()) -> Iterator[Ksymbol]:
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
    _, tag, name, count, _, _, _, btf_id, _, _, typed, _, _ = _info(fd, bytes(_INFO.size))
    addresses, lengths, tags = bytearray(8 * count), bytearray(4 * count), bytearray(8 * count)
    types = bytearray(8 * typed)
    where = [syscall.word(buffer) for buffer in (addresses, lengths, types, tags)]
    request = (count, count, *where[:2], 0, 8, where[2], typed, count, where[3])
    _info(fd, _INFO.pack(0, b"", b"", *request))
    names = _function_names(btf_id, types) if typed == count else []
    found: list[Ksymbol | BpfEvent] = []
    spans = zip(memoryview(addresses).cast("Q"), memoryview(lengths).cast("I"), strict=True)
    for n, (address, length) in enumerate(spans):
        # The kernel calls the functions of a program without BTF "F".
        function = names[n] if names else text.c_string(name) if n == 0 else "F"
        own_tag = tags[8 * n : 8 * n + 8] if n else tag
        symbol = f"bpf_prog_{own_tag.hex()}" + f"_{function}" * bool(function)
        if address and length:
            found.append(Ksymbol(address, length, symbol))
    return [*found, BpfEvent(program_id, tag)] if found else []


def _info(fd: int, request: bytes) -> tuple[Any, ...]:
    info = bytearray(request)
    bpf.call(Command.OBJ_GET_INFO_BY_FD, "IIQ", fd, len(info), info)
    return _INFO.unpack(info)


def _function_names(btf_id: int, func_info: bytearray) -> list[str]:
    try:
        with bpf.open_by_id(Command.BTF_GET_FD_BY_ID, btf_id) as found:
            btf = Btf(bpf.btf_data(found.fileno()))
        return [btf[type_id].name for _, type_id in struct.iter_unpack("=II", func_info)]
    except (OSError, BpfError):
        return []
