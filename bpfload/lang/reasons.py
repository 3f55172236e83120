"""The words in which the code generator gives its reasons."""

from __future__ import annotations

from bpfload.asm.refs import PYTHON_STACK
from bpfload.lang import ir
from bpfload.text import shortened
from bpfload.tuples import NamedTuple

_LONGEST_VALUE = 100


class HelperWords(NamedTuple):
    action: str
    parameters: tuple[str, ...] = ()


_COPYING = "the destination", "the number of bytes", "the source"
_COPYING_TEXT = "the destination", "the most bytes", "the source"
_NO_CRASH = "a bad address gives zeros and an error"
# By their numbers, as the table of the helpers is slow to import.
HELPERS = {
    1: HelperWords("look the key up, which gives an address or 0", ("the map", "the key")),
    2: HelperWords(
        "store the value under the key, which gives 0 or an error",
        ("the map", "the key", "the value", "the mode, where 0 may replace and 1 only adds"),
    ),
    3: HelperWords("delete the key, which gives 0 or an error", ("the map", "the key")),
    5: HelperWords("read the clock, in nanoseconds"),
    8: HelperWords("ask which CPU this is"),
    12: HelperWords("go on in that program", ("the context", "the programs", "the index")),
    14: HelperWords("ask for the process id (upper half) and the thread id (lower half)"),
    15: HelperWords("ask for the group id (upper half) and the user id (lower half)"),
    16: HelperWords("copy the name of the running task", _COPYING[:2]),
    25: HelperWords(
        "send the bytes through perf's buffer",
        ("the context", "the buffers", "the CPU", "the bytes", "their number"),
    ),
    35: HelperWords("ask for the address of the running task"),
    67: HelperWords(
        "walk the stack", ("the context", *_COPYING_TEXT[:2], "the flags that choose the stack")
    ),
    112: HelperWords(f"copy from the program's memory; {_NO_CRASH}", _COPYING),
    113: HelperWords(f"copy from the kernel's memory; {_NO_CRASH}", _COPYING),
    114: HelperWords("copy text from the program's memory, up to its NUL", _COPYING_TEXT),
    115: HelperWords("copy text from the kernel's memory, up to its NUL", _COPYING_TEXT),
    130: HelperWords(
        "copy the record to the ring buffer, which gives 0 or an error",
        ("the ring buffer", "the record", "its size", "the flags"),
    ),
    131: HelperWords(
        "reserve a record, which gives its address or 0",
        ("the ring buffer", "the record's size", "the flags"),
    ),
    132: HelperWords("let the reader have the record", ("the record", "the flags")),
    148: HelperWords("copy from the program's memory, waiting for the page if need be", _COPYING),
    PYTHON_STACK: HelperWords(
        "walk Python's frames, which gives their number or 0", ("whether to add native frames",)
    ),
}
_OPERATIONS = {
    "+": "add {}", "-": "subtract {}", "*": "multiply by {}", "/": "divide by {}",
    "%": "keep what remains of a division by {}", "&": "keep only the bits of {}",
    "|": "set the bits of {}", "^": "flip the bits of {}", "<<": "shift left by {}",
    ">>": "shift right by {}", "s>>": "shift right by {}, filling with the sign",
}  # fmt: skip
_RELATIONS = {
    "==": "is", "!=": "is not", "<": "is less than", "<=": "is at most", ">": "is more than",
    ">=": "is at least",
}  # fmt: skip


def named(value: ir.Value) -> str:
    if isinstance(value, ir.HelperCall) and value.arguments:
        return f"the result of {value}"
    if isinstance(value, ir.Extend):
        return named(value.value)
    if isinstance(value, ir.DirectLoad) and not value.name:
        return _bytes_at(value.address, value.size)
    if isinstance(value, ir.Binary | ir.Choice):
        return _computed(value)
    if isinstance(value, ir.Const) and value.value >> 24 > 0:
        letters = value.value.to_bytes(8, "little").rstrip(b"\0").decode("latin-1")
        if letters.isascii() and letters.isprintable():
            return f"{value}, which as text is {letters!r}"
    return shortened(str(value), _LONGEST_VALUE)


def operation(symbol: str, operand: ir.Value) -> str:
    if isinstance(operand, ir.Const) and operand.value < 0:
        if symbol == "+":
            return f"subtract {ir.Const(-operand.value)}"
        if (symbol, operand.value) == ("^", -1):
            return "flip every bit"
    if (symbol, operand) == ("s>>", ir.Const(63)):
        return "spread the sign over all bits, which gives -1 or 0"
    return _OPERATIONS[symbol].format(named(operand))


def comparison(symbol: str, left: str, right: ir.Value) -> str:
    if (symbol, right) == ("s<", ir.Const(0)):
        return f"{left} is negative"
    return f"{left} {_RELATIONS[symbol.removeprefix('s')]} {named(right)}"


def amount_of_bytes(count: int) -> str:
    return "1 byte" if count == 1 else f"{count} bytes"


def _bytes_at(address: ir.Value, size: int) -> str:
    base, offset = ir.base_and_offset(address)
    if isinstance(base, ir.Buffer) and base.size <= 8:
        return base.name
    place = f"byte {offset}" if size == 1 else f"bytes {offset} to {offset + size - 1}"
    return f"{place if offset >= 0 else amount_of_bytes(size)} of {named(base)}"


def _computed(value: ir.Binary | ir.Choice) -> str:
    if isinstance(value, ir.Binary):
        symbol, left, right = value
        if symbol == "s>>" and right == ir.Const(63):
            return f"the sign of {named(left)}"
        if symbol == "-" and left == ir.Const(0):
            return f"the negative of {named(right)}"
        if symbol in ("+", "-") and all(isinstance(x, ir.Local | ir.Const) for x in (left, right)):
            return str(value)
    return "the value just computed"
