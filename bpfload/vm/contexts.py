"""The contexts that the kernel hands to programs, made up from values."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence

from bpfload.errors import UsageError
from bpfload.formats.abi.arch import Arch
from bpfload.vm.machine import MASK
from bpfload.vm.memory import Region

MAX_WORDS = 12  # the most arguments that a tracepoint or a traced function can have
SYSCALL_HEADER = 16  # a tracepoint's common fields, and the call's number
_WORDS_SIZE = 1024  # with zeros enough for any tracepoint's fields
_XDP_SIZE, _SKB_SIZE, _SKB_DATA = 24, 192, 76


def pt_regs(arch: Arch, values: Mapping[str, int]) -> bytes:
    context = bytearray(arch.pt_regs_size)
    for spelling, value in values.items():
        bare = spelling.lstrip("%").lower()
        name = arch.aliases.get(bare, bare)
        if name not in arch.pt_regs:
            remedy = "one of " + ", ".join(arch.pt_regs)
            raise UsageError(f"{arch.name} has no register {spelling!r}", remedy=remedy)
        struct.pack_into("<Q", context, arch.pt_regs[name], value & MASK)
    return bytes(context)


def syscall_pt_regs(arch: Arch, arguments: Sequence[int]) -> bytes:
    """The caller's registers, to which a system call's wrapper gets a pointer."""
    names = ["r10" if name == "cx" else name for name in arch.arguments]
    registers = pt_regs(arch, dict(zip(names, arguments, strict=False)))
    return registers + registers[:8]  # arm64 keeps a copy of the first there, as orig_x0


def words(arguments: Sequence[int], header: int = 0) -> bytes:
    packed = struct.pack(f"<{len(arguments)}Q", *(value & MASK for value in arguments))
    return bytes(header) + packed.ljust(_WORDS_SIZE, b"\0")


def xdp_md(packet: Region) -> bytes:
    return struct.pack("<II", packet.start, packet.end).ljust(_XDP_SIZE, b"\0")


def sk_buff(packet: Region) -> bytes:
    """With len, data and data_end set."""
    ends = struct.pack("<II", packet.start, packet.end)
    return (len(packet.data).to_bytes(_SKB_DATA, "little") + ends).ljust(_SKB_SIZE, b"\0")
