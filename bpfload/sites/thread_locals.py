"""Where the running thread keeps a thread-local variable, on x86-64.

The kernel's task has the thread pointer. On arm64 a thread sets its own, and the task's copy is
stale until the next context switch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from bpfload.formats.elf import dynamic
from bpfload.formats.elf.file import ElfFile
from bpfload.lang.ir import CURRENT_TASK, Load, Value, binary
from bpfload.lang.missing import Reason, Unavailable

if TYPE_CHECKING:
    from bpfload.target import Target

_TPOFF64 = 18  # the relocation that gives a variable's distance from the thread pointer
_DT_FLAGS_1, _DF_1_PIE = 0x6FFF_FFFB, 0x0800_0000


def address_of(offset: int, elf: ElfFile, target: Target, static: Callable[[int], Value]) -> Value:
    """`offset` counts from the start of the file's thread-local block."""
    pointer = thread_pointer(target)
    if (block := program_block_offset(elf)) is not None:
        return binary("+", pointer, block + offset)
    slot, start = _slot(elf, offset)
    return binary("+", binary("+", pointer, Load(static(slot), 8, True)), offset - start)


def program_block_offset(elf: ElfFile) -> int | None:
    """Return how far a program's block lies from the thread pointer, or None for a library."""
    block = next((segment for segment in elf.segments if segment.type == "PT_TLS"), None)
    if block is None:
        raise Unavailable(
            Reason.OUT_OF_REACH, "it is thread-local, and the file has no thread-local block"
        )
    is_pie = dict(dynamic.tags(elf)).get(_DT_FLAGS_1, 0) & _DF_1_PIE
    if elf.type == "ET_EXEC" or is_pie:
        # A program's block ends at the thread pointer, but for its alignment.
        gap = -(block.address + block.memory_size) % max(block.alignment, 1)
        return -(block.memory_size + gap)
    return None


def thread_pointer(target: Target) -> Value:
    btf = target.btf() if target.arch.name == "x86_64" else None
    task = next((t for t in btf.find("task_struct") if t.members), None) if btf else None
    thread = task.member("thread") if task else None
    base = thread.type.member("fsbase") if thread else None
    if thread is None or base is None:
        raise Unavailable(
            Reason.OUT_OF_REACH, "it is thread-local, which needs x86-64 and a kernel with BTF"
        )
    return Load(binary("+", CURRENT_TASK, (thread.bit_offset + base.bit_offset) // 8), 8, False)


def _slot(elf: ElfFile, offset: int) -> tuple[int, int]:
    """A slot of a library's GOT that leads to its block, and to which offset there."""
    symbols = elf.symbols("SHT_DYNSYM")
    slots = [r for r in elf.relocations(elf.section_at(0)) if r.type == _TPOFF64]
    # An exported variable may be another file's, so its own slot comes first.
    for slot in (slot for slot in slots if 0 < slot.symbol < len(symbols)):
        symbol = symbols[slot.symbol]
        if symbol.section and symbol.value <= offset < symbol.value + symbol.size:
            return slot.offset, symbol.value + slot.addend
    for slot in (slot for slot in slots if not slot.symbol):
        return slot.offset, slot.addend
    raise Unavailable(
        Reason.OUT_OF_REACH, "it is thread-local, in a block that the C library allocates on demand"
    )
