"""A struct written out in C, for events whose type the compiler left out of the object's BTF."""

from __future__ import annotations

from bpfload.errors import UsageError, suggest
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Type
from bpfload.formats.btf.writer import BtfWriter
from bpfload.lang.c_types import INTEGERS
from bpfload.lang.parser import IDENTIFIER, Parser
from bpfload.lang.syntax import TypeName
from bpfload.lang.type_lookup import btf_entry

MAX_SIZE = 1 << 20
_EXAMPLE = "struct { u32 pid; char comm[16]; }, with no bitfields, macros or inner braces"


def declare(source: str, known: Btf | None) -> Type:
    """Lay out `struct { u32 pid; char comm[16]; }` as C does. It may use the `known` types."""
    parser = Parser(source, subject="cannot read the declaration", remedy=_EXAMPLE)
    tag = parser.take(IDENTIFIER) if parser.take(r"struct\b") else None
    parser.expect("{", "'{'")
    writer, members = BtfWriter(known), []
    end, widest = 0, 1
    while not parser.take(r"}\s*;?"):
        type_, name = parser.declaration()
        parser.expect(";+|(?=})", "';'")
        type_id, size, alignment = _member(type_, writer, known)
        start, widest = end + -end % alignment, max(widest, alignment)
        members.append((name, type_id, 8 * start, 0))
        end = start + size
    parser.expect_end("nothing more")
    _check_size(end, least=1)
    type_id = writer.composite(tag or "event", end + -end % widest, members)
    return Btf(writer.to_bytes())[type_id]


def _member(type_: TypeName, writer: BtfWriter, known: Btf | None) -> tuple[int, int, int]:
    """Return its type id, size and alignment."""
    base = type_.base
    if type_.pointers:
        type_id, size, alignment = writer.pointer(0), 8, 8
    elif base in INTEGERS:
        size, signed = INTEGERS[base]
        type_id, alignment = writer.integer(base, size, signed=signed, boolean=base == "bool"), size
    elif (found := btf_entry(known, base)) and found.size:
        type_id, size, alignment = found.id, found.size, found.alignment()
    else:
        remedy = suggest(base, INTEGERS, "an integer type of the same size")
        raise type_.span.marking(UsageError(f"unknown type {base!r}", remedy=remedy))
    for length in reversed(type_.lengths):
        size *= length
        _check_size(max(size, length))
        type_id = writer.array(type_id, length)
    return type_id, size, alignment


def _check_size(size: int, least: int = 0) -> None:
    if not least <= size < MAX_SIZE:
        raise UsageError(f"the declared struct has {size} bytes", remedy="1 byte to 1 MiB")
