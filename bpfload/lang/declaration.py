"""A struct written out in C, for events whose type the compiler left out of the object's BTF."""

from __future__ import annotations

import re

from bpfload.errors import UsageError, suggest
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import ENUMS, Kind, Type
from bpfload.formats.btf.writer import BtfWriter

_MEMBER = re.compile(
    r"(?P<base>[\w ]*?)(?P<pointer>[ *]+)(?P<name>\w+) ?(?P<lengths>(\[ ?\w+ ?\])*)"
)
_LENGTH = re.compile(r"0|[1-9][0-9]{0,6}")  # to C, a leading 0 means octal
_TAGS = {"struct": (Kind.STRUCT,), "union": (Kind.UNION,), "enum": ENUMS}
_C_SIZES = {"char": 1, "short": 2, "int": 4, "long": 8, "long long": 8}
# name -> (size, signed)
_INTEGERS = {
    **{name: (size, True) for name, size in _C_SIZES.items()},
    **{f"unsigned {name}": (size, False) for name, size in _C_SIZES.items()},
    **{
        form.format(sign=sign, u="u" * (sign == "u"), bits=8 * size): (size, sign == "s")
        for form in ("{sign}{bits}", "__{sign}{bits}", "{u}int{bits}_t")
        for sign in "su"
        for size in (1, 2, 4, 8)
    },
    "signed char": (1, True),
    "bool": (1, False),
    "pid_t": (4, True),
    "uid_t": (4, False),
    "gid_t": (4, False),
    "size_t": (8, False),
}
_EXAMPLE = "members such as `u32 pid; char comm[16];`, with no bitfields, macros or inner braces"


def declare(source: str, known: Btf | None) -> Type:
    """`struct { u32 pid; char comm[16]; }`, laid out as C does. It may use the `known` types."""
    match = re.fullmatch(r"(?:struct ?(\w*) ?)?\{([^{}]*)\} ?;?", " ".join(source.split()))
    if match is None:
        raise UsageError("cannot read the declaration", remedy=f"struct {{ ... }} with {_EXAMPLE}")
    writer, members = BtfWriter(known), []
    end, widest = 0, 1
    for text in filter(None, map(str.strip, match[2].split(";"))):
        name, type_id, size, alignment = _member(text, writer, known)
        start, widest = end + -end % alignment, max(widest, alignment)
        members.append((name, type_id, 8 * start, 0))
        end = start + size
    if not 0 < end < 1 << 20:
        raise UsageError(f"the declared struct has {end} bytes", remedy="1 byte to 1 MiB")
    type_id = writer.composite(match[1] or "event", end + -end % widest, members)
    return Btf(writer.to_bytes())[type_id]


def _usual_spelling(words: list[str]) -> str:
    """`const long unsigned int` is `unsigned long`."""
    words = [word for word in words if word not in ("const", "volatile")]
    if not words or not set(words) <= {"signed", "unsigned", "short", "long", "int"}:
        return " ".join(words)
    size = [word for word in words if word in ("short", "long")] or ["int"]
    return " ".join(["unsigned"] * ("unsigned" in words) + size)


def _member(text: str, writer: BtfWriter, known: Btf | None) -> tuple[str, int, int, int]:
    """Its name, type id, size and alignment."""
    match = _MEMBER.fullmatch(text) if len(text) < 256 else None
    lengths = re.findall(r"\w+", match["lengths"]) if match else []
    if match is None or not all(map(_LENGTH.fullmatch, lengths)):
        raise UsageError(f"cannot read the member {text!r}", remedy=_EXAMPLE)
    base = _usual_spelling(match["base"].split())
    if "*" in match["pointer"]:
        type_id, size, alignment = writer.pointer(0), 8, 8
    elif base in _INTEGERS:
        size, signed = _INTEGERS[base]
        type_id, alignment = writer.integer(base, size, signed=signed, boolean=base == "bool"), size
    else:
        tag, _, name = base.rpartition(" ")
        found = known.first(name, *_TAGS.get(tag, (Kind.TYPEDEF,))) if known else None
        if found is None or not found.size:
            remedy = suggest(base, _INTEGERS, "an integer type of the same size")
            raise UsageError(f"unknown type {base!r} in {text!r}", remedy=remedy)
        type_id, size, alignment = found.id, found.size, found.alignment()
    for length in map(int, reversed(lengths)):
        type_id, size = writer.array(type_id, length), size * length
    return match["name"], type_id, size, alignment
