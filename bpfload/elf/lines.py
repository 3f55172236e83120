"""A unit's line table. pyelftools' reader gives no views, and is too slow for a kernel's."""

from __future__ import annotations

import io
import posixpath
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

from bpfload import text
from bpfload.elf.cursor import Cursor
from bpfload.elf.file import decoding
from bpfload.elf.units import Attribute, Entry, Unit, form_name

STATEMENT, PROLOGUE_END, END = 1, 2, 4  # flags of a row

_PATH, _FOLDER = 1, 2
_COPY, _ADVANCE_PC, _ADVANCE_LINE, _SET_FILE, _SET_COLUMN, _NEGATE_STATEMENT = range(1, 7)
_CONSTANT_ADD_PC, _FIXED_ADVANCE_PC, _SET_PROLOGUE_END = 8, 9, 10
_END_SEQUENCE, _SET_ADDRESS = 1, 2


class Row(NamedTuple):
    address: int
    view: int  # how many rows at this address come before it
    file: int
    line: int
    column: int
    flags: int


def table_of(unit: Unit) -> LineTable:
    host = unit.host
    if "lines" not in host.memo:
        with decoding("the line table"):
            host.memo["lines"] = LineTable(host)
    table: LineTable = host.memo["lines"]
    return table


def file_of(entry: Entry, attribute: str = "decl_file") -> str | None:
    holder = entry.holder(attribute)
    return holder and table_of(holder.unit).file(holder.own(attribute) or 0)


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
        self._folders: list[Attribute] = []
        self._files: list[tuple[Attribute, int]] = []
        self._program = b""
        offset = unit.root.own("stmt_list")
        if offset is not None:
            self._read_header(Cursor(unit.dwarf.section("line"), offset))

    def file(self, number: int) -> str | None:
        if not 0 <= number < len(self._files):
            return None
        name, folder = self._files[number]
        parts = [self._unit.string(part) for part in (*self._folders[folder : folder + 1], name)]
        return posixpath.normpath(posixpath.join(self._unit.root.string("comp_dir"), *parts))

    def numbers_named(self, base_name: str) -> list[int]:
        names = (self._unit.string(name) for name, _ in self._files)
        return [n for n, name in enumerate(names) if name.rpartition("/")[2] == base_name]

    @cached_property
    def _rows(self) -> list[tuple[int, ...]]:
        with decoding("the line table"):
            rows = list(self._run()) if self._program else []
        # The row that ends one sequence goes before those that start the next.
        rows.sort(key=itemgetter(0, 1))
        return rows

    def between(self, start: int, end: int) -> list[Row]:
        low, high = (bisect_left(self._rows, at, key=itemgetter(0)) for at in (start, end))
        return [Row._make(row) for row in self._rows[low:high] if not row[5] & END]

    def on_line(self, line: int) -> list[Row]:
        return [Row._make(row) for row in self._rows if row[3] == line and not row[5] & END]

    def at(self, address: int) -> Row | None:
        index = bisect_right(self._rows, address, key=itemgetter(0)) - 1
        return (
            Row._make(self._rows[index]) if index >= 0 and not self._rows[index][5] & END else None
        )

    def _read_header(self, cursor: Cursor) -> None:
        end, offset_size = cursor.extent()
        version = cursor.number(2)
        cursor.take(2 if version >= 5 else 0)
        program = cursor.number(offset_size) + cursor.at
        self._program = bytes(cursor.data[program:end])
        self._step = cursor.take(2 if version >= 4 else 1)[0]
        self._initial_flags = STATEMENT if cursor.number(1) else 0
        self._line_base = cursor.number(1, signed=True)
        self._line_range, self._first_special = cursor.take(2)
        self._operand_counts = cursor.take(self._first_special - 1)
        header = bytes(cursor.data[cursor.at : program])
        if version >= 5:
            stream = io.BytesIO(header)
            self._folders = [fields[_PATH] for fields in self._read_list(stream, len(header))]
            self._files = [
                (fields[_PATH], int(fields[_FOLDER].value) if _FOLDER in fields else 0)
                for fields in self._read_list(stream, len(header))
            ]
            return
        cursor, nothing = Cursor(header), Attribute("string", b"")
        self._folders, self._files = [nothing], [(nothing, 0)]
        while name := cursor.take(header.index(0, cursor.at) + 1 - cursor.at)[:-1]:
            self._folders.append(Attribute("string", name))
        while name := cursor.take(header.index(0, cursor.at) + 1 - cursor.at)[:-1]:
            folder, _time, _size = cursor.uleb(), cursor.uleb(), cursor.uleb()
            self._files.append((Attribute("string", name), folder))

    def _read_list(self, stream: io.BytesIO, most: int) -> Iterator[dict[int, Attribute]]:
        read = self._unit.read_value
        layout = [
            (read(stream, "udata").value, form_name(read(stream, "udata").value))
            for _ in range(read(stream, "data1").value)
        ]
        for _ in range(min(read(stream, "udata").value, most)):
            yield {field: read(stream, form) for field, form in layout}

    def _run(self) -> Iterator[tuple[int, ...]]:
        program, first_special, step = self._program, self._first_special, self._step
        advances = [divmod(code - first_special, self._line_range) for code in range(256)]
        specials = [(count * step, self._line_base + lines) for count, lines in advances]
        cursor, at, size = Cursor(program), 0, len(program)
        address, view, file, line, column, flags = 0, 0, 1, 1, 0, self._initial_flags
        while at < size:
            code, distance = program[at], 0
            at += 1
            if code >= first_special or code == _COPY:
                if code != _COPY:
                    distance, lines = specials[code]
                    line += lines
                    if distance:
                        address, view = address + distance, 0
                yield address, view, file, line, column, flags
                view, flags = view + 1, flags & STATEMENT
                continue
            if code == _SET_COLUMN and program[at] < 128:
                column = program[at]
                at += 1
                continue
            if code == _NEGATE_STATEMENT:
                flags ^= STATEMENT
                continue
            cursor.at = at
            if code == _ADVANCE_LINE:
                line += cursor.sleb()
            elif code == _SET_FILE:
                file = cursor.uleb()
            elif code == _SET_COLUMN:
                column = cursor.uleb()
            elif code == _ADVANCE_PC:
                distance = cursor.uleb() * step
            elif code == _CONSTANT_ADD_PC:
                distance = specials[255][0]
            elif code == _FIXED_ADVANCE_PC:
                address += cursor.number(2)  # alone among the advances, it keeps the view
            elif code == _SET_PROLOGUE_END:
                flags |= PROLOGUE_END
            elif code:
                for _ in range(self._operand_counts[code - 1]):
                    cursor.uleb()
            elif (extended := cursor.take(cursor.uleb()))[0] == _SET_ADDRESS:
                address, view = int.from_bytes(extended[1:], "little"), 0
            elif extended[0] == _END_SEQUENCE:
                yield address, -1, file, line, column, END
                address, view, file, line, column, flags = 0, 0, 1, 1, 0, self._initial_flags
            if distance:
                address, view = address + distance, 0
            at = cursor.at
