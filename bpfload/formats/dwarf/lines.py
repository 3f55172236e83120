"""A unit's line table. pyelftools' reader gives no views, and is too slow for a kernel's."""

from __future__ import annotations

import posixpath
import re
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice

from bpfload import text
from bpfload._native import dwarf_lines
from bpfload.formats.dwarf.cursor import Cursor, Data
from bpfload.formats.dwarf.forms import LEB, form_name, read_attribute
from bpfload.formats.dwarf.units import Entry, Unit
from bpfload.formats.elf.file import decoding
from bpfload.tuples import NamedTuple

ROW = struct.Struct("=Q5I4x")  # a LineRow, as the extension packs it
STATEMENT, PROLOGUE_END, END = 1, 2, 4  # a row's flags

_PATH, _FOLDER = 1, 2
_LINE_WORD = 4  # of a packed row
_PATTERNS = {
    "string": rb"[^\0]*\0",
    "udata": LEB,
    "data1": b".",
    "data2": b"..",
    "data16": b".{16}",
}


class LineRow(NamedTuple):
    address: int
    view: int  # how many rows at this address come before it
    file: int
    line: int
    column: int
    flags: int


class _Header(NamedTuple):
    step: int  # the size of the shortest instruction
    flags: int  # at the start of each sequence
    line_base: int
    line_range: int
    first_special: int
    operand_counts: bytes


def table_of(unit: Unit) -> LineTable:
    host = unit.host
    if "lines" not in host.memo:
        with decoding("the line table"):
            host.memo["lines"] = LineTable(host)
    table: LineTable = host.memo["lines"]
    return table


def file_of(entry: Entry, attribute: str = "decl_file") -> str | None:
    holder = entry.holder(attribute)
    return table_of(holder.unit).file(holder.own(attribute) or 0) if holder else None


def may_name(units: Iterable[Unit], base_name: str) -> Iterator[Unit]:
    """The units whose header holds a file name, or a string's offset, that could be this one."""
    needles: list[bytes] = []
    for unit in units:
        dwarf, offset = unit.host.dwarf, unit.host.root.own("stmt_list")
        if not needles:
            needles.append(ending := text.encode(base_name) + b"\0")
            for strings in (bytes(dwarf.section("line_str")), dwarf.strings):
                for hit in re.finditer(re.escape(ending), strings):
                    starts = range(strings.rfind(0, 0, hit.start()) + 1, hit.start() + 1)
                    needles += [start.to_bytes(4, "little") for start in starts]
            pattern = re.compile(b"|".join(map(re.escape, needles)))
        if offset is not None:
            cursor = Cursor(dwarf.section("line"), offset)
            offset_size = cursor.extent()[1]
            cursor.take(2 if cursor.number(2) >= 5 else 0)
            if pattern.search(cursor.take(cursor.number(offset_size))):
                yield unit


class LineTable:
    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        # A file's or folder's record stays undecoded until it is needed.
        self._folders: list[bytes] = []
        self._files: list[bytes] = []
        self._folder_layout = self._file_layout = [(_PATH, "string")]
        self._program: tuple[Data, _Header] | None = None
        self._paths: dict[int, str] = {}
        offset = unit.root.own("stmt_list")
        if offset is not None:
            self._read_header(Cursor(unit.dwarf.section("line"), offset))

    def file(self, number: int) -> str | None:
        if number not in self._paths and 0 <= number < len(self._files):
            name, folder = self._decode(self._files[number], self._file_layout)
            folders = [self._decode(f, self._folder_layout)[0] for f in self._folders[folder:][:1]]
            # Folder 0 is the compiler's own, which the others count from.
            home = self._unit.root.string("comp_dir")
            path = posixpath.join(
                *folders if folder == 0 and any(folders) else [home, *folders], name
            )
            self._paths[number] = posixpath.normpath(path)
        return self._paths.get(number)

    def numbers_named(self, base_name: str) -> list[int]:
        names = (self._decode(file, self._file_layout)[0] for file in self._files)
        return [n for n, name in enumerate(names) if name.rpartition("/")[2] == base_name]

    def between(self, start: int, end: int) -> list[LineRow]:
        low, high = (bisect_left(self._addresses, at) * ROW.size for at in (start, end))
        return [
            LineRow._make(row) for row in ROW.iter_unpack(self._rows[low:high]) if not row[5] & END
        ]

    def on_line(self, line: int, start: int = 0, end: int = 1 << 64) -> list[LineRow]:
        low, high = (bisect_left(self._addresses, at) for at in (start, end))
        lines = memoryview(self._rows).cast("I")[_LINE_WORD :: ROW.size // 4][low:high]
        rows = (self._row(index) for index, found in enumerate(lines, low) if found == line)
        return [row for row in rows if not row.flags & END]

    def at(self, address: int) -> LineRow | None:
        index = bisect_right(self._addresses, address) - 1
        return None if index < 0 or self._row(index).flags & END else self._row(index)

    def _row(self, index: int) -> LineRow:
        return LineRow._make(ROW.unpack_from(self._rows, index * ROW.size))

    @cached_property
    def _rows(self) -> bytes:
        """Packed rows, by address. One that ends a sequence goes before those that start the next.

        A sequence that starts within 2 of address 0 was discarded by the linker, and is left out.
        """
        with decoding("the line table"):
            return dwarf_lines(bytes(self._program[0]), self._program[1]) if self._program else b""

    @cached_property
    def _addresses(self) -> memoryview:
        return memoryview(self._rows).cast("Q")[:: ROW.size // 8]

    def _decode(self, record: bytes, layout: list[tuple[int, str]]) -> tuple[str, int]:
        """A path, and the number of its folder."""
        cursor, sizes = Cursor(record), self._unit.sizes._replace(offset=self._offset_size)
        with decoding("the line table"):
            fields = {field: read_attribute(cursor, form, sizes) for field, form in layout}
            folder = int(fields[_FOLDER].value) if _FOLDER in fields else 0
            return self._unit.string(fields[_PATH]), folder

    def _read_header(self, cursor: Cursor) -> None:
        end, offset_size = cursor.extent()
        self._offset_size = offset_size
        version = cursor.number(2)
        cursor.take(2 if version >= 5 else 0)
        program = cursor.number(offset_size) + cursor.at
        step = cursor.take(2 if version >= 4 else 1)[0]
        flags = STATEMENT if cursor.number(1) else 0
        line_base, (line_range, first_special) = cursor.number(1, signed=True), cursor.take(2)
        counts = cursor.take(first_special - 1)
        header = _Header(step, flags, line_base, line_range, first_special, counts)
        self._program = cursor.data[program:end], header
        cursor = Cursor(cursor.take(program - cursor.at))
        if version >= 5:
            self._folder_layout, self._folders = _read_list(cursor, offset_size)
            self._file_layout, self._files = _read_list(cursor, offset_size)
        else:
            self._file_layout = [(_PATH, "string"), (_FOLDER, "udata")]
            self._folders = [b"\0", *_records(cursor, rb"[^\0]+\0")]
            cursor.take(1)
            self._files = [b"\0\0", *_records(cursor, rb"[^\0]+\0" + 3 * LEB)]


def _read_list(cursor: Cursor, offset_size: int) -> tuple[list[tuple[int, str]], list[bytes]]:
    layout = [(cursor.uleb(), form_name(cursor.uleb())) for _ in range(cursor.number(1))]
    patterns = _PATTERNS | dict.fromkeys(("strp", "line_strp", "GNU_strp_alt"), b"." * offset_size)
    count = min(cursor.uleb(), len(cursor.data))
    return layout, list(
        islice(_records(cursor, b"".join(patterns[form] for _, form in layout)), count)
    )


def _records(cursor: Cursor, pattern: bytes) -> Iterator[bytes]:
    match = re.compile(pattern, re.DOTALL).match
    while (found := match(cursor.data, cursor.at)) and found[0]:
        cursor.at = found.end()
        yield found[0]
