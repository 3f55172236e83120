"""Keeps the stacks and code objects that the walker sends, in the forms of python_state.h."""

from __future__ import annotations

import struct
import time
from functools import cached_property
from typing import Protocol

from bpfload.formats.cpython.lines import InstructionLines
from bpfload.stacks.python_symbols import PythonLine
from bpfload.tuples import NamedTuple

# Of stacks and code objects. With more, the older half is dropped, and sent again if need be.
MOST_KEPT = 1 << 16
NAME_ROOM, FILE_ROOM = 256, 1024
_CODE, _NATIVE, _NO_PLACE = 0, -2, -(1 << 31)
_CODE_HEAD, _STACK_HEAD = struct.Struct("=IiQ" + "8xII" * 3), struct.Struct("=IHHQQQ")
_ENTRY = struct.Struct("=Qii")
_CODECS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}  # by the width of a character
_UNREADABLE, _CUT = "[unknown]", "..."
_PATIENCE_SECONDS = 0.1


class NewsSource(Protocol):
    """The walker's ring, and its memory of what it has sent."""

    def take(self) -> list[bytes]: ...
    def is_empty(self) -> bool: ...
    def start_afresh(self) -> None: ...
    def close(self) -> None: ...


class PythonRun(NamedTuple):
    """The frames that one call of the evaluator runs, innermost first."""

    lines: tuple[PythonLine, ...]
    place: int | None  # a local of that call, in the C stack; None if the walk ended before it


class PythonStack(NamedTuple):
    runs: tuple[PythonRun, ...]
    minor: int  # the version whose layout fitted
    interpreter: int  # an address in its code
    is_cut: bool
    # If they were asked for: return addresses, each with the place just above where it is kept.
    links: tuple[tuple[int, int], ...]


class _CodeObject:
    def __init__(self, record: bytes) -> None:
        _, self._first_line, self.key, *sizes = _CODE_HEAD.unpack_from(record)
        name_size, name_width, file_size, file_width, lines_size, has_lines = sizes
        file_at = _CODE_HEAD.size + NAME_ROOM
        name = _text(record[_CODE_HEAD.size : file_at][:name_size], name_width)
        file = _text(record[file_at : file_at + FILE_ROOM][:file_size], file_width)
        self._name = name + _CUT * (name_size > NAME_ROOM)
        self._file = _CUT * (file_size > FILE_ROOM) + file
        self._table = record[file_at + FILE_ROOM :][: lines_size if has_lines else 0]
        self._minor, self._seen = 0, dict[int, PythonLine]()

    def line_at(self, instruction: int, minor: int) -> PythonLine:
        if instruction not in self._seen:
            self._minor = minor
            self._seen[instruction] = PythonLine(
                self._name, self._file, self._lines.at(instruction)
            )
        return self._seen[instruction]

    @cached_property
    def _lines(self) -> InstructionLines:
        return InstructionLines(self._table, self._first_line, self._minor)


class PythonNews:
    def __init__(self, source: NewsSource) -> None:
        self.source = source
        self._recent: dict[int, _CodeObject | PythonStack] = {}
        self._older: dict[int, _CodeObject | PythonStack] = {}

    def stack(self, number: int) -> PythonStack | None:
        if not self._find(number):
            self.take()
            # Its record may lie behind one that another CPU has yet to finish.
            end = time.monotonic() + _PATIENCE_SECONDS
            while not (self._find(number) or self.source.is_empty() or time.monotonic() > end):
                time.sleep(0)
                self.take()
        found = self._find(number)
        return found if isinstance(found, PythonStack) else None

    def take(self) -> None:
        if 2 * len(self._recent) > MOST_KEPT:
            self._recent, self._older = {}, self._recent
            self.source.start_afresh()
        for record in self.source.take():
            if record[0] == _CODE:
                code = _CodeObject(record)
                self._recent[code.key] = code
            else:
                self._add_stack(record)

    def _find(self, key: int) -> _CodeObject | PythonStack | None:
        return self._recent.get(key) or self._older.get(key)

    def _add_stack(self, record: bytes) -> None:
        _, minor, is_cut, number, base, interpreter = _STACK_HEAD.unpack_from(record)
        runs, lines, links = list[PythonRun](), list[PythonLine](), list[tuple[int, int]]()
        for key, instruction, place in _ENTRY.iter_unpack(record[_STACK_HEAD.size :]):
            if instruction == _NATIVE:
                links.append((key, base + place))
                continue
            if not isinstance(code := self._find(key), _CodeObject):
                return
            lines.append(code.line_at(instruction, minor))
            if place != _NO_PLACE:
                runs.append(PythonRun(tuple(lines), base + place))
                lines.clear()
        runs += [PythonRun(tuple(lines), None)] if lines else []
        self._recent[number] = PythonStack((*runs,), minor, interpreter, bool(is_cut), (*links,))


def _text(characters: bytes, width: int) -> str:
    return characters.decode(_CODECS[width], "replace") if width in _CODECS else _UNREADABLE
