"""The instructions that the kernel emulates under a uprobe.

It runs a copy of any other for one step, and that second trap costs several times the first.
"""

from __future__ import annotations

_X86_JUMPS = {*range(0x70, 0x80), 0xE9, 0xEB}
X86_CALL = 0xE8
_X86_LONG_NOPS = (
    b"\x0f\x1f\0", b"\x0f\x1f\x40\0", b"\x0f\x1f\x44\0\0", b"\x66\x0f\x1f\x44\0\0",
    b"\x0f\x1f\x80\0\0\0\0", b"\x0f\x1f\x84\0\0\0\0\0",
)  # fmt: skip
_LONG_NOPS_FROM, _ARM64_NOP_FROM = 0x061000, 0x060D00  # Linux 6.16 and 6.13
_ARM64_NOP = 0xD503_201F
_ARM64 = (
    (0x7C00_0000, 0x1400_0000),  # b, bl
    (0xFF00_0010, 0x5400_0000),  # b.cond
    (0x7C00_0000, 0x3400_0000),  # cbz, cbnz, tbz, tbnz
    (0xFFDF_FC1F, 0xD61F_0000),  # br, blr
    (0xFFFF_FC1F, 0xD65F_0000),  # ret
    (0x1F00_0000, 0x1000_0000),  # adr, adrp
)


def is_emulated(arch: str, code: bytes, kernel: int) -> bool:
    """Whether that kernel, a LINUX_VERSION_CODE, emulates the instruction that starts `code`."""
    if arch == "arm64":
        word = int.from_bytes(code[:4], "little")
        if word == _ARM64_NOP:
            return kernel >= _ARM64_NOP_FROM
        return any(word & mask == bits for mask, bits in _ARM64)
    first, second = code[:2].ljust(2, b"\0")
    return (
        first in _X86_JUMPS
        or first in (X86_CALL, 0x90)  # and the short NOP
        or (second if first == 0x41 else first) & 0xF8 == 0x50  # push of a register
        or (first, second & 0xF0) == (0x0F, 0x80)  # a long conditional jump
        or (kernel >= _LONG_NOPS_FROM and code.startswith(_X86_LONG_NOPS))
    )
