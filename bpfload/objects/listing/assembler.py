"""Assembles a listing: labels, directives and instructions, then the references between them."""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Callable, Mapping
from functools import partial

from bpfload import text
from bpfload.asm import opcodes as op
from bpfload.asm.encoding import ByteOrder, encode, signed
from bpfload.errors import UsageError, suggest
from bpfload.formats.abi.helpers import Helper
from bpfload.formats.elf import file as elf
from bpfload.objects.listing import maps, tokens, unit
from bpfload.objects.listing.parser import Parsed, parse_insn
from bpfload.objects.listing.tokens import AssemblyError, SymbolicValue, Token, TokenCursor
from bpfload.objects.listing.unit import Assembled, AssembledSection, AssembledSymbol
from bpfload.tuples import NamedTuple

MAX_TEXT = 1 << 26
MAX_BYTES = 1 << 28
MAX_SECTIONS = 30_000
SECTION_FLAGS = {"a": elf.SHF_ALLOC, "w": elf.SHF_WRITE, "x": elf.SHF_EXECINSTR}
_CODE = elf.SHF_ALLOC | elf.SHF_EXECINSTR
_INTEGERS = {
    1: (".byte",), 2: (".short", ".2byte", ".half"), 4: (".long", ".4byte", ".int", ".word"),
    8: (".quad", ".8byte", ".dword"),
}  # fmt: skip
_IGNORED = re.compile(r"\.(file|ident|loc|addrsig|addrsig_sym|cfi_\w+)")
_TYPES = {"function": elf.STT_FUNC, "object": elf.STT_OBJECT, "notype": elf.STT_NOTYPE}


class _Place(NamedTuple):
    section: AssembledSection
    offset: int


def listing_name(path: str) -> str:
    return "<stdin>" if path == "-" else path


def read_listing(path: str) -> str:
    data = (
        sys.stdin.buffer.read(MAX_TEXT + 1) if path == "-" else elf.read_file(path)[: MAX_TEXT + 1]
    )
    if data.startswith(elf.MAGIC):
        remedy = f"bpfload disasm {shlex.quote(path)}"
        raise UsageError(f"{path} is an object, not a listing", remedy=remedy)
    if len(data) > MAX_TEXT:
        raise UsageError(f"{path} is too long for a listing", f"the limit is {MAX_TEXT} bytes")
    return text.decode_file(data)


def assemble_unit(
    source: str, name: str = "listing", byte_order: ByteOrder = "little"
) -> Assembled:
    source = source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    assembler = _Assembler(byte_order)
    try:
        for statement in tokens.statements(source):
            assembler.statement(TokenCursor(statement, assembler.constants))
        return assembler.finish()
    except AssemblyError as error:
        line = source.split("\n")[error.line - 1].replace("\t", " ")
        before = text.printable(line[: error.column - 1])[-80:]
        after = text.printable(line[error.column - 1 :][:80])
        error.excerpt = f"{before}{after}\n{' ' * len(before)}^"
        error.where.append(f"{name}:{error.line}:{error.column}")
        raise


class _Assembler:
    def __init__(self, byte_order: ByteOrder) -> None:
        self.constants: dict[str, int] = {}
        self._unit, self._size = Assembled(byte_order), 0
        self._enter(".text")
        self._maps: list[tuple[AssembledSymbol, Mapping[str, int]]] = []
        self._later: list[Callable[[], None]] = []  # what needs symbols that may yet be defined
        self._directives: dict[str, Callable[[TokenCursor], None]] = {
            **{name: partial(self._enter_by, name) for name in (".text", ".data", ".bss")},
            **{n: partial(self._integers, size) for size, ns in _INTEGERS.items() for n in ns},
            **dict.fromkeys((".globl", ".global"), partial(self._mark, "binding", elf.STB_GLOBAL)),
            **dict.fromkeys((".asciz", ".string"), partial(self._strings, b"\0")),
            **dict.fromkeys((".zero", ".space", ".skip"), self._fill),
            **dict.fromkeys((".set", ".equ"), self._constant),
            **dict.fromkeys((".align", ".balign"), partial(self._align, False)),
            ".p2align": partial(self._align, True),
            ".ascii": partial(self._strings, b""),
            ".weak": partial(self._mark, "binding", elf.STB_WEAK),
            ".local": partial(self._mark, "binding", elf.STB_LOCAL),
            ".hidden": partial(self._mark, "visibility", elf.STV_HIDDEN),
            ".section": self._section_directive,
            ".type": self._type,
            ".size": self._size_directive,
            ".comm": self._common,
            ".uleb128": partial(self._leb128, False),
            ".sleb128": partial(self._leb128, True),
            ".map": self._map,
        }

    def statement(self, cursor: TokenCursor) -> None:
        while cursor.next.text and cursor.tokens[cursor.at + 1].text == ":":
            self._define(cursor)
            cursor.take()
        token = cursor.next
        if not token.text or _IGNORED.fullmatch(token.text):
            return
        if token.text in self._directives:
            cursor.take()
            self._directives[token.text](cursor)
            cursor.expect("")
        elif token.text.startswith("."):
            close = suggest(token.text, self._directives)
            raise token.error(f"expected a directive, found {token.text!r}", close)
        else:
            self._instruction(token, parse_insn(cursor))

    def finish(self) -> Assembled:
        for step in self._later:
            step()
        for symbol in self._unit.symbols.values():
            symbol.binding = symbol.binding or (elf.STB_LOCAL if symbol.section else elf.STB_GLOBAL)
        homes: dict[AssembledSection | None, list[AssembledSymbol]] = {}
        for symbol in sorted(self._unit.symbols.values(), key=lambda symbol: symbol.offset):
            homes.setdefault(symbol.section, []).append(symbol)
        for section in list(self._unit.sections.values()):
            if section.flags & elf.SHF_ALLOC:
                self._complete_symbols(section, homes.get(section, []))
        if self._maps:
            btf = maps.describe(self._maps, self._unit.byte_order)
            self._unit.sections[".BTF"] = AssembledSection(".BTF", data=bytearray(btf))
        return self._unit

    def _complete_symbols(self, section: AssembledSection, symbols: list[AssembledSymbol]) -> None:
        """Loaders go by each symbol's type and size, so supply those that the listing left out."""
        kind = elf.STT_FUNC if section.is_code else elf.STT_OBJECT
        for symbol in symbols:
            if symbol.binding or not (section.is_code or symbol.name.startswith(".L")):
                symbol.type = symbol.type or kind
        typed = [symbol for symbol in symbols if symbol.type]
        if section.is_code and section.data and not (typed and typed[0].offset == 0):
            if symbols and symbols[0].offset == 0 and not symbols[0].name.startswith(".L"):
                entry = symbols[0]
            else:
                names = (
                    "main" + (f"_{n}" if n else "") for n in range(len(self._unit.symbols) + 1)
                )
                entry = self._symbol(next(n for n in names if n not in self._unit.symbols))
            entry.section, entry.type = section, kind
            entry.binding = elf.STB_LOCAL if section.name == ".text" else elf.STB_GLOBAL
            typed.insert(0, entry)
        end = limit = len(section.data)
        for symbol in reversed(typed):
            limit, end = (end, symbol.offset) if symbol.offset < end else (limit, end)
            if symbol.size is None:
                symbol.size = limit - symbol.offset

    def _symbol(self, name: str) -> AssembledSymbol:
        return self._unit.symbols.setdefault(name, AssembledSymbol(name))

    def _define(self, cursor: TokenCursor) -> AssembledSymbol:
        token, symbol = cursor.next, self._symbol(cursor.name("a label"))
        if symbol.section or symbol.name in self.constants:
            raise token.error(f"expected a new name, but {symbol.name!r} is already defined")
        symbol.section, symbol.offset = self._here()
        return symbol

    def _here(self) -> _Place:
        return _Place(self._section, len(self._section.data))

    def _append(self, token: Token, data: bytes) -> None:
        self._size += len(data)
        if self._size > MAX_BYTES:
            raise token.error(f"expected at most {MAX_BYTES} bytes in all")
        if self._section.zero_filled and data.strip(b"\0"):
            raise token.error(f"expected only zeros in {self._section.name}", "use .data")
        self._section.data += data

    def _instruction(self, token: Token, parsed: Parsed) -> None:
        if len(self._section.data) % op.SLOT:
            raise token.error("expected an instruction to start at a multiple of 8", ".p2align 3")
        self._section.flags = self._section.flags & ~elf.SHF_WRITE | _CODE
        if parsed.token:
            self._later.append(partial(self._link, self._here(), parsed, parsed.token))
        self._append(token, encode([parsed.insn], self._unit.byte_order))

    def _link(self, place: _Place, parsed: Parsed, token: Token) -> None:
        insn, (addend, name, _) = parsed.insn, parsed.value
        symbol = self._unit.symbols.get(name)
        if (
            parsed.use == "callee"
            and not symbol
            and name.removeprefix("bpf_") in Helper.__members__
        ):
            insn = insn._replace(imm=Helper[name.removeprefix("bpf_")] + addend)
        elif parsed.use == "wide":
            insn = insn._replace(imm=self._refer(place, unit.R_BPF_64_64, parsed.value, token))
        elif parsed.use == "callee":
            symbol = self._find(name, token)
            symbol.type = elf.STT_FUNC if symbol.section else symbol.type
            if symbol.section is place.section and not symbol.binding:
                target = symbol.offset + addend - place.offset
            else:
                target = self._refer(place, unit.R_BPF_64_32, parsed.value, token)
            insn = insn._replace(src=op.PSEUDO_CALL, imm=target // op.SLOT - 1)
        else:
            symbol = self._find(name, token)
            if symbol.section is not place.section:
                raise token.error(f"expected a label in this section, but {name!r} is elsewhere")
            distance = (symbol.offset + addend - place.offset) // op.SLOT - 1
            if parsed.use == "jump" and signed(distance, 16) != distance:
                raise token.error(f"expected a nearer label: {distance} is too far", "gotol")
            short = parsed.use == "jump"
            insn = insn._replace(offset=distance) if short else insn._replace(imm=distance)
        if parsed.use != "wide" and signed(insn.imm, 32) != insn.imm:
            raise token.error("expected a target within 32 bits")
        code = encode([insn], self._unit.byte_order)
        place.section.data[place.offset : place.offset + len(code)] = code

    def _find(self, name: str, token: Token) -> AssembledSymbol:
        symbol = self._unit.symbols.get(name)
        # With BTF of its own, a listing can describe externs, and clang does not declare those.
        if symbol is None and ".BTF" in self._unit.sections and not name.startswith(".L"):
            symbol = self._symbol(name)
            symbol.binding = elf.STB_GLOBAL
        if symbol is None or not (symbol.section or symbol.binding):
            known = [*self._unit.symbols, *(f"bpf_{helper}" for helper in Helper.__members__)]
            remedy = suggest(name, known, "define it, or declare it with .globl")
            raise token.error(f"expected a defined name, found {name!r}", remedy)
        return symbol

    def _refer(self, place: _Place, kind: int, value: SymbolicValue, token: Token) -> int:
        """Record a relocation as LLVM does, and give the number that goes in its place."""
        symbol = self._find(value.symbol, token)
        if symbol.section and not symbol.binding:
            place.section.relocations.append((place.offset, kind, symbol.section))
            return symbol.offset + value.number
        place.section.relocations.append((place.offset, kind, symbol))
        return value.number

    def _distance(self, value: SymbolicValue, here: _Place, token: Token) -> int:
        """The number that an expression such as `END - START` or `. - START` comes to."""
        if not value.symbol:
            return value.number
        if not value.base:
            raise token.unexpected("a number, or the difference of two labels")
        dot = AssembledSymbol(".", here.section, here.offset)
        end, start = (dot if name == "." else self._find(name, token) for name in value[1:])
        if end.section is not start.section or not end.section:
            raise token.error("expected two labels in one section")
        return end.offset - start.offset + value.number

    def _enter(self, name: str, flags: int | None = None, zero_filled: bool = False) -> None:
        if flags is None:
            writable = elf.SHF_ALLOC | (0 if name.startswith(".rodata") else elf.SHF_WRITE)
            flags = _CODE if name == ".text" else 0 if name.startswith(".BTF") else writable
        section = AssembledSection(name, flags, zero_filled or name.startswith(".bss"))
        self._section = self._unit.sections.setdefault(name, section)

    def _enter_by(self, name: str, cursor: TokenCursor) -> None:
        self._enter(name)

    def _section_directive(self, cursor: TokenCursor) -> None:
        start, flags, zero_filled = cursor.next, None, False
        if start.text[:1] == '"' or start.text in ("", ","):
            name = cursor.name("a section name")
        else:
            name = cursor.take().text
            while cursor.next.text not in ("", ",") and cursor.next.column == start.column + len(
                name
            ):
                name += cursor.take().text
        if cursor.accept(","):
            flags = sum({SECTION_FLAGS.get(chr(letter), 0) for letter in cursor.string()})
            while cursor.next.text:
                zero_filled |= cursor.take().text == "nobits"
        if len(self._unit.sections) >= MAX_SECTIONS:
            raise start.error(f"expected at most {MAX_SECTIONS} sections")
        self._enter(name, flags, zero_filled)

    def _integers(self, size: int, cursor: TokenCursor) -> None:
        while True:
            token, place, value = cursor.next, self._here(), cursor.value("a number or a symbol")
            self._append(token, bytes(size))
            self._later.append(partial(self._store, place, size, value, token))
            if not cursor.accept(","):
                return

    def _store(self, place: _Place, size: int, value: SymbolicValue, token: Token) -> None:
        if value.symbol in self._unit.sections and value.symbol not in self._unit.symbols:
            self._symbol(value.symbol).section = self._unit.sections[value.symbol]
        if value.symbol and not value.base and size >= 4:
            kind = unit.R_BPF_64_ABS64 if size == 8 else unit.R_BPF_64_ABS32
            number = self._refer(place, kind, value, token)
        else:
            number = self._distance(value, place, token)
        if not -(1 << 8 * size - 1) <= number < 1 << 8 * size:
            raise token.error(f"expected a number that fits in {8 * size} bits, found {number}")
        if number and place.section.zero_filled:
            raise token.error(f"expected only zeros in {place.section.name}", "use .data")
        data = (number % (1 << 8 * size)).to_bytes(size, self._unit.byte_order)
        place.section.data[place.offset : place.offset + size] = data

    def _leb128(self, is_signed: bool, cursor: TokenCursor) -> None:
        token = cursor.next
        number = self._distance(cursor.value("a number"), self._here(), token)
        bits = (~number if number < 0 else number).bit_length() + is_signed
        groups = [number >> shift & 0x7F for shift in range(0, bits or 1, 7)]
        self._append(token, bytes([group | 0x80 for group in groups[:-1]] + groups[-1:]))

    def _strings(self, terminator: bytes, cursor: TokenCursor) -> None:
        self._append(cursor.next, cursor.string() + terminator)
        while cursor.accept(","):
            self._append(cursor.next, cursor.string() + terminator)

    def _fill(self, cursor: TokenCursor) -> None:
        token, count = cursor.next, cursor.number(0, MAX_BYTES, "a size")
        filler = cursor.number(0, 255) if cursor.accept(",") else 0
        self._append(token, bytes([filler]) * count)

    def _align(self, power: bool, cursor: TokenCursor) -> None:
        token = cursor.next
        boundary = 1 << cursor.number(0, 16) if power else cursor.number(1, 1 << 16)
        filler = cursor.number(0, 255) if cursor.accept(",") else 0
        self._append(token, bytes([filler]) * (-len(self._section.data) % boundary))

    def _constant(self, cursor: TokenCursor) -> None:
        name = cursor.name()
        cursor.expect(",")
        token = cursor.next
        self.constants[name] = self._distance(cursor.value("a number"), self._here(), token)

    def _mark(self, attribute: str, value: int, cursor: TokenCursor) -> None:
        setattr(self._symbol(cursor.name()), attribute, value)
        while cursor.accept(","):
            setattr(self._symbol(cursor.name()), attribute, value)

    def _type(self, cursor: TokenCursor) -> None:
        symbol = self._symbol(cursor.name())
        cursor.expect(",")
        if not (cursor.accept("@") or cursor.accept("%")) or cursor.next.text not in _TYPES:
            raise cursor.next.unexpected("'@function' or '@object'")
        symbol.type = _TYPES[cursor.take().text]

    def _size_directive(self, cursor: TokenCursor) -> None:
        symbol = self._symbol(cursor.name())
        cursor.expect(",")
        token, value, here = cursor.next, cursor.value("a size"), self._here()

        def set_size() -> None:
            symbol.size = self._distance(value, here, token)
            if not 0 <= symbol.size <= MAX_BYTES:
                raise token.error(f"expected a size from 0 to {MAX_BYTES}, found {symbol.size}")

        self._later.append(set_size)

    def _reserve(self, section: str, cursor: TokenCursor) -> AssembledSymbol:
        """Define the name that comes next, at the aligned end of `section`, which is entered."""
        self._enter(section)
        self._append(cursor.next, bytes(-len(self._section.data) % 8))
        symbol = self._define(cursor)
        cursor.expect(",")
        return symbol

    def _common(self, cursor: TokenCursor) -> None:
        outer, symbol = self._section, self._reserve(".bss", cursor)
        symbol.size = cursor.number(0, MAX_BYTES, "a size")
        if cursor.accept(","):
            cursor.number(1, 1 << 16, "an alignment")
        self._append(cursor.next, bytes(symbol.size))
        self._section = outer

    def _map(self, cursor: TokenCursor) -> None:
        token, outer, symbol = cursor.next, self._section, self._reserve(".maps", cursor)
        symbol.binding = elf.STB_GLOBAL
        self._maps.append((symbol, maps.parse_definition(cursor)))
        self._append(token, bytes(maps.DEFINITION_SIZE))
        self._section = outer

        def insist_on_our_btf() -> None:
            if ".BTF" in self._unit.sections:
                raise token.error("expected either .map or a .BTF section, not both")

        self._later.append(insist_on_our_btf)
