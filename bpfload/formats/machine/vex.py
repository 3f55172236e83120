"""The length and opcode of x86's vector instructions, many of which capstone does not know."""

from __future__ import annotations

import re

from bpfload.tuples import NamedTuple

# After any segment or address-size prefix: a two-byte VEX, a three-byte one, or an EVEX.
_PREFIX = re.compile(rb"[\x26\x2e\x36\x3e\x64\x65\x67]*(\xc5.|\xc4..|\x62...)(.)", re.DOTALL)
_WITH_IMMEDIATE = (0x70, 0x71, 0x72, 0x73, 0xC2, 0xC4, 0xC5, 0xC6)  # in the first opcode map
_VZERO = 0x77


class VectorInstruction(NamedTuple):
    opcode: int
    size: int


def vector_instruction(code: bytes) -> VectorInstruction | None:
    """The VEX or EVEX instruction that `code` starts with, if it does."""
    found = _PREFIX.match(code)
    if not found:
        return None
    prefix, opcode, size = found[1], found[2][0], found.end()
    opcode_map = 1 if len(prefix) == 2 else prefix[1] & 7
    if (opcode_map, opcode) != (1, _VZERO):
        size += _operand_size(code[size : size + 2].ljust(2, b"\0"))
        size += opcode_map == 3 or (opcode_map == 1 and opcode in _WITH_IMMEDIATE)
    return VectorInstruction(opcode, size)


def _operand_size(code: bytes) -> int:
    """The bytes that ModRM, SIB and the displacement take."""
    mode, base = code[0] >> 6, code[0] & 7
    if mode == 3:
        return 1
    has_index = base == 4
    has_no_base = mode == 0 and (code[1] & 7 if has_index else base) == 5
    return 1 + has_index + (4 if mode == 2 or has_no_base else mode)
