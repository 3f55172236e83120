"""Decodes the entries of .eh_frame and .debug_frame into rows of rules.

pyelftools takes 30 ms to import, stops at GNU_args_size, and misreads def_cfa_sf.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from bpfload.formats.dwarf.cursor import Cursor, damaged
from bpfload.tuples import NamedTuple

RuleKind = Literal[
    "register",  # the value is register + offset
    "offset",  # it is saved at CFA + offset
    "val_offset",  # it is CFA + offset
    "expression",  # it is saved where the expression says
    "val_expression",  # it is what the expression says
    "undefined",
    "same",
]

# A pointer's encoding has its format in the low four bits, and its base above those.
_ULEB, _SLEB, _IS_SIGNED, _PC_RELATIVE = 1, 9, 8, 0x10
_POINTER_SIZES = {2: 2, 3: 4, 4: 8, 10: 2, 11: 4, 12: 8}
# The first three hold an operand in their low six bits.
_ADVANCE, _OFFSET, _RESTORE = 0x40, 0x80, 0xC0
(
    _NOP, _SET_LOC, _ADVANCE_1, _ADVANCE_2, _ADVANCE_4, _OFFSET_EXTENDED, _RESTORE_EXTENDED,
    _UNDEFINED, _SAME_VALUE, _REGISTER, _REMEMBER_STATE, _RESTORE_STATE, _DEF_CFA,
    _DEF_CFA_REGISTER, _DEF_CFA_OFFSET, _DEF_CFA_EXPRESSION, _EXPRESSION, _OFFSET_EXTENDED_SF,
    _DEF_CFA_SF, _DEF_CFA_OFFSET_SF, _VAL_OFFSET, _VAL_OFFSET_SF, _VAL_EXPRESSION,
) = range(0x17)  # fmt: skip
_ARGS_SIZE, _NEGATIVE_OFFSET = 0x2E, 0x2F
_WITHOUT_EFFECT = (_NOP, 0x2C, 0x2D)  # on arm64 these two say whether an address is signed
_ADVANCE_SIZES = {_ADVANCE_1: 1, _ADVANCE_2: 2, _ADVANCE_4: 4}
_OF_CFA = (*range(_DEF_CFA, _EXPRESSION), _DEF_CFA_SF, _DEF_CFA_OFFSET_SF)


class UnwindRule(NamedTuple):
    kind: RuleKind
    register: int = 0
    offset: int = 0
    expression: bytes = b""


class UnwindRow(NamedTuple):
    start: int
    end: int
    cfa: UnwindRule  # the stack pointer as it was before the call
    registers: dict[int, UnwindRule]  # by DWARF number
    return_register: int
    is_signal: bool

    def without_caller(self) -> UnwindRow:
        return self._replace(registers={self.return_register: UnwindRule("undefined")})


class CommonEntry(NamedTuple):
    """What the entries of many functions share. DWARF calls it a CIE."""

    augmentation: bytes
    code_unit: int
    data_unit: int
    return_register: int
    encoding: int  # of the functions' addresses
    instructions: range  # of offsets in the section


class FunctionEntry(NamedTuple):
    """DWARF calls it an FDE."""

    start: int
    end: int
    common: CommonEntry
    instructions: range


class FrameSection:
    """`address` is where `data` is loaded."""

    def __init__(self, data: bytes, address: int, *, is_eh: bool, pointer_size: int) -> None:
        self._data, self._address = data, address
        self._is_eh, self._pointer_size = is_eh, pointer_size
        self._commons: dict[int, CommonEntry] = {}

    def functions(self) -> Iterator[tuple[int, int]]:
        """Give the address of each function, and the offset of its entry."""
        offset = 0
        while offset + 8 <= len(self._data):
            cursor, end, common = self._head(offset)
            if common is not None:
                yield self._pointer(cursor, self._common_at(common).encoding), offset
            offset = end

    def function_at(self, offset: int) -> FunctionEntry:
        cursor, end, common_offset = self._head(offset)
        if common_offset is None:
            raise damaged("a frame's entry is missing")
        common = self._common_at(common_offset)
        start = self._pointer(cursor, common.encoding)
        size = self._pointer(cursor, common.encoding & 15)
        if common.augmentation.startswith(b"z"):
            cursor.take(cursor.uleb())
        return FunctionEntry(start, start + size, common, range(cursor.at, end))

    def rows(self, entry: FunctionEntry) -> Iterator[UnwindRow]:
        common, at, cfa = entry.common, entry.start, UnwindRule("undefined")
        facts = common.return_register, b"S" in common.augmentation
        registers: dict[int, UnwindRule] = {}
        remembered = []
        for instructions in (common.instructions, entry.instructions):
            initial, cursor = dict(registers), Cursor(self._data, instructions.start)
            while cursor.at < instructions.stop:
                byte = cursor.number(1)
                code, low = byte & 0xC0 or byte, byte & 0x3F
                if code in (_ADVANCE, _SET_LOC, *_ADVANCE_SIZES):
                    start, at = at, self._next_address(cursor, byte, at, common)
                    if start < at:
                        yield UnwindRow(start, at, cfa, dict(registers), *facts)
                elif code in _OF_CFA:
                    cfa = _cfa_rule(cursor, code, cfa, common.data_unit)
                elif code == _REMEMBER_STATE:
                    remembered.append((cfa, dict(registers)))
                elif code == _RESTORE_STATE:
                    if not remembered:
                        raise damaged("a frame's entry restores a state that it has not kept")
                    cfa, registers = remembered.pop()
                elif code in (_RESTORE, _RESTORE_EXTENDED):
                    registers.pop(number := low if code == _RESTORE else cursor.uleb(), None)
                    if number in initial:
                        registers[number] = initial[number]
                elif code == _ARGS_SIZE:
                    cursor.uleb()
                elif code not in _WITHOUT_EFFECT:
                    number = low if code == _OFFSET else cursor.uleb()
                    registers[number] = _register_rule(cursor, code, common.data_unit)
        if at < entry.end:
            yield UnwindRow(at, entry.end, cfa, registers, *facts)

    def _head(self, offset: int) -> tuple[Cursor, int, int | None]:
        """Give what follows an entry's id, its end, and for a function's its common entry."""
        cursor = Cursor(self._data, offset)
        end, size = cursor.extent()
        if end == cursor.at:  # the mark of a table's end
            return cursor, end, None
        place, number = cursor.at, cursor.number(size)
        if self._is_eh:
            return cursor, end, place - number if number else None
        return cursor, end, None if number & 0xFFFF_FFFF == 0xFFFF_FFFF else number

    def _common_at(self, offset: int) -> CommonEntry:
        if offset not in self._commons:
            cursor, end, other = self._head(offset)
            if other is not None:
                raise damaged("a frame's common entry is missing")
            version, augmentation = cursor.number(1), cursor.raw_string()
            cursor.take(2 if version >= 4 else 0)  # the sizes of an address and of a segment
            units = cursor.uleb(), cursor.sleb()
            register = cursor.number(1) if version == 1 else cursor.uleb()
            encoding = self._encoding(cursor, augmentation) if augmentation[:1] == b"z" else 0
            self._commons[offset] = CommonEntry(
                augmentation, *units, register, encoding, range(cursor.at, end)
            )
        return self._commons[offset]

    def _encoding(self, cursor: Cursor, augmentation: bytes) -> int:
        """Read the data that the letters stand for."""
        data, encoding = Cursor(cursor.take(cursor.uleb())), 0
        for letter in augmentation.decode("latin-1"):
            if letter == "R":
                encoding = data.number(1)
            elif letter == "P":
                self._pointer(data, data.number(1))
            elif letter == "L":
                data.take(1)
        return encoding

    def _pointer(self, cursor: Cursor, encoding: int) -> int:
        base, form = self._address + cursor.at if encoding & _PC_RELATIVE else 0, encoding & 15
        if form in (_ULEB, _SLEB):
            return base + (cursor.uleb() if form == _ULEB else cursor.sleb())
        if not (size := _POINTER_SIZES.get(form) if form else self._pointer_size):
            raise damaged(f"a frame's address has the unknown encoding {encoding:#x}")
        return base + cursor.number(size, bool(form & _IS_SIGNED))

    def _next_address(self, cursor: Cursor, byte: int, at: int, common: CommonEntry) -> int:
        if byte == _SET_LOC:
            return self._pointer(cursor, common.encoding)
        units = cursor.number(_ADVANCE_SIZES[byte]) if byte < _ADVANCE else byte - _ADVANCE
        return at + units * common.code_unit


def _cfa_rule(cursor: Cursor, code: int, old: UnwindRule, unit: int) -> UnwindRule:
    if code == _DEF_CFA:
        return UnwindRule("register", cursor.uleb(), cursor.uleb())
    if code == _DEF_CFA_SF:
        return UnwindRule("register", cursor.uleb(), cursor.sleb() * unit)
    if code == _DEF_CFA_REGISTER:
        return UnwindRule("register", cursor.uleb(), old.offset)
    if code == _DEF_CFA_EXPRESSION:
        return UnwindRule("val_expression", 0, old.offset, cursor.take(cursor.uleb()))
    return old._replace(offset=cursor.uleb() if code == _DEF_CFA_OFFSET else cursor.sleb() * unit)


def _register_rule(cursor: Cursor, code: int, unit: int) -> UnwindRule:
    if code in (_OFFSET, _OFFSET_EXTENDED, _NEGATIVE_OFFSET):
        return UnwindRule(
            "offset", 0, cursor.uleb() * (-unit if code == _NEGATIVE_OFFSET else unit)
        )
    if code == _OFFSET_EXTENDED_SF:
        return UnwindRule("offset", 0, cursor.sleb() * unit)
    if code in (_VAL_OFFSET, _VAL_OFFSET_SF):
        count = cursor.uleb() if code == _VAL_OFFSET else cursor.sleb()
        return UnwindRule("val_offset", 0, count * unit)
    if code == _EXPRESSION:
        return UnwindRule("expression", expression=cursor.take(cursor.uleb()))
    if code == _VAL_EXPRESSION:
        return UnwindRule("val_expression", expression=cursor.take(cursor.uleb()))
    if code == _REGISTER:
        return UnwindRule("register", cursor.uleb())
    if code in (_UNDEFINED, _SAME_VALUE):
        return UnwindRule("undefined" if code == _UNDEFINED else "same")
    raise damaged(f"a frame's entry has the unknown instruction {code:#x}")
