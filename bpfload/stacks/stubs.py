"""The stubs of a procedure linkage table, known by their code.

lld and mold write no unwind rules for them, nor does any linker for arm64.
"""

from __future__ import annotations

import re

from bpfload.formats.dwarf.cfi import entry_row
from bpfload.formats.dwarf.frame_entries import UnwindRow
from bpfload.formats.elf.file import ElfFile
from bpfload.formats.elf.headers import EM_AARCH64, EM_X86_64
from bpfload.tuples import NamedTuple

_X86_STUB = re.compile(
    rb"""(?:\xf3\x0f\x1e\xfa)?                            # endbr64
    (?: (?P<number>\x41\x53)? (?P<library>\xff\x35....) \xf2?\xff\x25....  # the table's head
      | (?:\x41\xbb....)? \xf2?\xff\x25(?P<slot>....) (?:(?P<lazy>\x68....) \xe9....)?
      | (?P<only_lazy>\x68....) \xf2?\xe9....
    )""",
    re.DOTALL | re.VERBOSE,
)
_X86_PUSHES = ("number", "library", "lazy", "only_lazy")
_ARM64_STUB = re.compile(
    rb"""(?:\x5f\x24\x03\xd5)?                            # bti c
    (?P<push>\xf0\x7b\xbf\xa9)?                           # stp x16, x30, in the table's head
    (?P<adrp>...[\x90\xb0\xd0\xf0]) (?P<ldr>\x11..\xf9) \x10..\x91
    (?:\x9f\x21\x03\xd5)? \x20\x02\x1f\xd6                # autia1716; br x17""",
    re.DOTALL | re.VERBOSE,
)
_LONGEST = 28


class Stub(NamedTuple):
    start: int
    slot: int | None  # the address of the pointer that it jumps through
    row: UnwindRow  # at the address that was asked for


def stub_at(file: ElfFile, address: int) -> Stub | None:
    if file.machine == EM_X86_64:
        return _x86_stub(file, address & ~15, address) or _x86_stub(file, address & ~7, address)
    if file.machine == EM_AARCH64:
        starts = range((address & ~3) - _LONGEST + 4, address + 1, 4)
        return next(filter(None, (_arm64_stub(file, start, address) for start in starts)), None)
    return None


def _x86_stub(file: ElfFile, start: int, address: int) -> Stub | None:
    code = _X86_STUB.match(file.read(start, _LONGEST))
    if not code or address >= start + code.end():
        return None
    pushes = sum(0 < code.end(push) <= address - start for push in _X86_PUSHES)
    # mold's head pushes the function's number itself. Other linkers' stubs have done so already.
    pushes += bool(code["library"] and not code["number"])
    slot = None
    if code["slot"]:
        slot = start + code.end("slot") + int.from_bytes(code["slot"], "little", signed=True)
    return Stub(start, slot, entry_row(EM_X86_64, address, address + 1, 8 * pushes))


def _arm64_stub(file: ElfFile, start: int, address: int) -> Stub | None:
    code = _ARM64_STUB.match(file.read(start, _LONGEST))
    if not code or address >= start + code.end():
        return None
    adrp, ldr = (int.from_bytes(code[name], "little") for name in ("adrp", "ldr"))
    pages = (adrp >> 5 & 0x7FFFF) << 2 | adrp >> 29 & 3
    page = (start + code.start("adrp") >> 12) + pages - (pages >> 20 << 21)
    depth = 16 if 0 < code.end("push") <= address - start else 0
    row = entry_row(EM_AARCH64, address, address + 1, depth)
    return Stub(start, (page << 12) + (ldr >> 10 & 0xFFF) * 8, row)
