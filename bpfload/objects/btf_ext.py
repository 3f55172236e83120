""".BTF.ext: the function, source line and CO-RE relocation that belong to an instruction."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial

from bpfload.asm.insn import COLUMN_BITS, SourceLine
from bpfload.asm.refs import CoreRef
from bpfload.errors import FormatError
from bpfload.formats.btf.table import MAGIC, Btf, byte_order_of
from bpfload.formats.btf.writer import BtfWriter
from bpfload.tuples import NamedTuple

_HEADER_SIZE = 32
_ROW_WORDS = (2, 4, 4)  # of a function, a line and a relocation
# A section of this name marks a listing that was made without its CO-RE relocations.
CORE_OMITTED = ".core.omitted"
_Rows = dict[str, list[tuple[int, ...]]]  # a row's words, and last its own place in the section


class SectionInfo(NamedTuple):
    """Each is keyed by the instruction's byte offset in its section."""

    functions: Mapping[int, int] = {}
    lines: Mapping[int, SourceLine] = {}
    relocations: Mapping[int, CoreRef] = {}


class InstructionOffset(NamedTuple):
    """A word of .BTF.ext that must change if an instruction moves."""

    place: int
    section: str
    offset: int
    is_relocation: bool


def parse_ext(data: bytes, btf: Btf) -> dict[str, SectionInfo]:
    functions, lines, relocations = _tables(data, btf)
    string = cache(partial(btf.string, cut=True))
    return {
        section: SectionInfo(
            {row[0]: row[1] for row in functions.get(section, ())},
            {
                at: SourceLine(string(file), *divmod(place, 1 << COLUMN_BITS), string(text))
                for at, file, text, place, _ in lines.get(section, ())
            },
            {
                at: CoreRef(kind, type_id, string(access))
                for at, type_id, access, kind, _ in relocations.get(section, ())
            },
        )
        for section in {*functions, *lines, *relocations}
    }


def write_ext(
    sections: Mapping[str, Sequence[SectionInfo]], btf: BtfWriter, byte_order: str
) -> bytes:
    """The reverse of `parse_ext`, for sections that come in parts. `btf` gains the strings."""
    order, string = "<" if byte_order == "little" else ">", btf.string
    tables = [bytearray() for _ in _ROW_WORDS]
    for section, parts in sections.items():
        functions = [row for part in parts for row in part.functions.items()]
        lines = [
            (at, string(line.file), string(line.text), line.line_and_column)
            for part in parts
            for at, line in part.lines.items()
        ]
        relocations = [
            (at, ref.type_id, string(ref.access), ref.kind)
            for part in parts
            for at, ref in part.relocations.items()
        ]
        each: Sequence[Sequence[tuple[int, ...]]] = (functions, lines, relocations)
        for table, size, rows in zip(tables, _ROW_WORDS, each, strict=True):
            if rows:
                words = [] if table else [4 * size]
                words += [string(section), len(rows), *(word for row in rows for word in row)]
                table.extend(struct.pack(f"{order}{len(words)}I", *words))
    first, second, third = map(len, tables)
    places = (0, first, first, second, first + second, third)
    return struct.pack(order + "HBB7I", MAGIC, 1, 0, _HEADER_SIZE, *places) + b"".join(tables)


def instruction_offsets(data: bytes, btf: Btf) -> Iterator[InstructionOffset]:
    functions, lines, relocations = _tables(data, btf)
    for table in (functions, lines, relocations):
        for section, rows in table.items():
            for row in rows:
                yield InstructionOffset(row[-1], section, row[0], table is relocations)


def _tables(data: bytes, btf: Btf) -> tuple[_Rows, _Rows, _Rows]:
    order = "<" if byte_order_of(data, ".BTF.ext") == "little" else ">"
    try:
        (header,) = struct.unpack_from(order + "I", data, 4)
        # Older compilers leave the place of the relocations out of the header.
        places = struct.unpack_from(order + "6I", data[:header][:32].ljust(32, b"\0"), 8)
        functions, lines, relocations = (
            _table(data, header + at, size, words, order, btf)
            for at, size, words in zip(places[::2], places[1::2], _ROW_WORDS, strict=True)
        )
    except struct.error:
        raise _damaged("a table ends too soon") from None
    return functions, lines, relocations


def _table(data: bytes, start: int, size: int, words: int, order: str, btf: Btf) -> _Rows:
    if not size:
        return {}
    if start + size > len(data):
        raise _damaged("a table ends beyond the section")
    table, at = data[start : start + size], 4
    (record_size,) = struct.unpack_from(order + "I", table)
    if not 4 * words <= record_size <= 1024:
        raise _damaged(f"its records have {record_size} bytes")
    layout = f"{order}{words}I{record_size - 4 * words}x"
    rows: _Rows = {}
    while at < size:
        name, count = struct.unpack_from(order + "II", table, at)
        end = at + 8 + count * record_size
        if end > size:
            raise _damaged(f"a table cannot hold {count} records")
        records = struct.iter_unpack(layout, table[at + 8 : end])
        places = range(start + at + 8, start + end, record_size)
        rows.setdefault(btf.string(name), []).extend(
            (*record, place) for record, place in zip(records, places, strict=True)
        )
        at = end
    return rows


def _damaged(cause: str) -> FormatError:
    return FormatError(".BTF.ext is truncated or damaged", cause, "rebuild the object")
