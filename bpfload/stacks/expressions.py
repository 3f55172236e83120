"""The DWARF expressions that unwind tables use: in PLTs, signal frames and realigned stacks."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping

from bpfload.errors import FormatError
from bpfload.formats.dwarf.cursor import Cursor

_MASK = (1 << 64) - 1
_DEREF, _CONSTU, _CONSTS, _PLUS_UCONST = 0x06, 0x10, 0x11, 0x23
_DUP, _DROP, _SWAP = 0x12, 0x13, 0x16
_FIXED_CONSTANTS, _LITERALS, _REGISTERS = range(0x08, 0x10), range(0x30, 0x50), range(0x70, 0x90)
_BINARY: dict[int, Callable[[int, int], int]] = {
    0x1A: operator.and_,
    0x1C: operator.sub,
    0x1E: operator.mul,
    0x21: operator.or_,
    0x22: operator.add,
    0x24: lambda value, by: value << min(by, 64),
    0x25: operator.rshift,
    0x27: operator.xor,
    0x29: operator.eq,
    0x2A: operator.ge,
    0x2B: operator.gt,
    0x2C: operator.le,
    0x2D: operator.lt,
    0x2E: operator.ne,
}


def evaluate(
    code: bytes, stack: list[int], registers: Mapping[int, int], read: Callable[[int], int]
) -> int:
    """Raises LookupError for an unknown operation or register, and for unreadable memory."""
    try:
        return _run(Cursor(code), stack, registers, read)
    except FormatError as error:
        raise LookupError(error.cause) from None


def _run(
    code: Cursor, stack: list[int], registers: Mapping[int, int], read: Callable[[int], int]
) -> int:
    while code.at < len(code.data):
        operation = code.number(1)
        if operation in _LITERALS:
            stack.append(operation - _LITERALS.start)
        elif operation in _REGISTERS:
            stack.append(registers[operation - _REGISTERS.start] + code.sleb() & _MASK)
        elif operation in _FIXED_CONSTANTS:
            width, signed = divmod(operation - _FIXED_CONSTANTS.start, 2)
            stack.append(code.number(1 << width, bool(signed)) & _MASK)
        elif operation in (_CONSTU, _CONSTS, _PLUS_UCONST):
            value = code.sleb() if operation == _CONSTS else code.uleb()
            stack.append(value + (stack.pop() if operation == _PLUS_UCONST else 0) & _MASK)
        elif operation == _DEREF:
            stack.append(read(stack.pop()))
        elif operation == _DUP:
            stack.append(stack[-1])
        elif operation == _DROP:
            stack.pop()
        elif operation == _SWAP:
            stack[-2:] = stack[-1], stack[-2]
        else:
            right = stack.pop()
            stack.append(_BINARY[operation](stack.pop(), right) & _MASK)
    return stack[-1]
