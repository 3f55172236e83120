"""C's integer types on a 64-bit machine: their names, and those of literals and of results."""

from __future__ import annotations

import re
from collections.abc import Sequence

from bpfload.errors import UsageError
from bpfload.lang.types import SourceType, integer

_SIZES = {"char": 1, "short": 2, "int": 4, "long": 8, "long long": 8}
# The types that need no debug info, each with its size and whether it has a sign.
INTEGERS = {
    **{name: (size, True) for name, size in _SIZES.items()},
    **{f"unsigned {name}": (size, False) for name, size in _SIZES.items()},
    **{
        form.format(8 * size): (size, is_signed)
        for is_signed, forms in (
            (True, ("s{}", "__s{}", "int{}_t")),
            (False, ("u{}", "__u{}", "uint{}_t")),
        )
        for form in forms
        for size in (1, 2, 4, 8)
    },
    **dict.fromkeys(("size_t", "uintptr_t"), (8, False)),
    **dict.fromkeys(("ssize_t", "intptr_t", "ptrdiff_t"), (8, True)),
    **dict.fromkeys(("uid_t", "gid_t"), (4, False)),
    **dict.fromkeys(("bool", "_Bool"), (1, False)),
    "pid_t": (4, True),
    "signed char": (1, True),
}
_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9}


def named(name: str) -> SourceType:
    return integer(*INTEGERS[name], name=name)


INT, UNSIGNED_INT, LONG, UNSIGNED_LONG = map(
    named, ("int", "unsigned int", "long", "unsigned long")
)


def is_built_in(name: str) -> bool:
    return name in INTEGERS


def usual_spelling(words: Sequence[str]) -> str:
    """`long unsigned int` is `unsigned long`."""
    size = [word for word in words if word in ("char", "short", "long")] or ["int"]
    if "unsigned" in words:
        return " ".join(["unsigned", *size])
    return "signed char" if "signed" in words and size == ["char"] else " ".join(size)


def literal(word: str) -> tuple[int, str]:
    """Return the value of a number or a duration such as `5ms`, and the name of its type."""
    if duration := re.fullmatch(r"(\d{1,20})(?:\.(\d{1,9}))?(ns|us|ms|s)", word):
        whole, fraction, unit = duration.groups("")
        value, suffix, base = (
            int(whole + fraction) * _NANOSECONDS[unit] // 10 ** len(fraction),
            "l",
            10,
        )
    else:
        digits = word.lower().rstrip("ul")
        suffix = word.lower()[len(digits) :]
        base = 8 if re.fullmatch(r"0\d+", digits) else 0 if digits[0] == "0" else 10
        try:
            value = int(digits, base)
        except ValueError:
            cause = "a leading 0 means octal" if base == 8 else "there is no floating point"
            raise UsageError(
                f"{word} is not a whole number", cause, "42, 0x2a, 1UL or 5ms"
            ) from None
    if value >> 64:
        raise UsageError(f"{word} does not fit in 64 bits")
    for type_ in (LONG,) if "l" in suffix else (INT, LONG):
        if "u" not in suffix and not value >> 8 * type_.size - 1:
            return value, type_.name
        if ("u" in suffix or base != 10) and not value >> 8 * type_.size:
            return value, f"unsigned {type_.name}"
    return value, UNSIGNED_LONG.name


def promoted(type_: SourceType, bit_size: int = 0) -> SourceType:
    """Return the type in which a value takes part in arithmetic. A pointer is its address."""
    bits = bit_size or 8 * type_.size
    if bits <= 32:
        return INT if bits < 32 or type_.signed else UNSIGNED_INT
    return LONG if type_.signed else UNSIGNED_LONG


def common(left: SourceType, right: SourceType) -> SourceType:
    """Apply the usual arithmetic conversions to two promoted types."""
    return max(left, right, key=lambda type_: (type_.size, not type_.signed))


def bounds(type_: SourceType, bit_size: int = 0) -> tuple[int, int]:
    bits = bit_size or 8 * type_.size
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if type_.signed else (0, (1 << bits) - 1)


def wrapped(value: int, type_: SourceType) -> int:
    """Return what a variable of this type reads as once `value` is stored in it."""
    low, high = bounds(type_)
    return (value - low) % (high - low + 1) + low
