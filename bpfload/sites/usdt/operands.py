"""Turns the arguments of a USDT note, which are assembly text, into values to fetch."""

from __future__ import annotations

import re
import struct
from collections import Counter
from functools import reduce

from bpfload.errors import BpfError
from bpfload.formats.abi.arch import X86_64, by_machine
from bpfload.formats.elf.file import STT_TLS, ElfFile
from bpfload.lang.ir import Choice, Load, Reg, Unknown, Value, binary, const, extend
from bpfload.lang.missing import Reason, Unavailable
from bpfload.lang.model import Fetch
from bpfload.lang.types import SourceType, integer
from bpfload.sites import thread_locals
from bpfload.sites.usdt.symbols import OperandSymbols
from bpfload.target import Target
from bpfload.tuples import NamedTuple

_SIZED = re.compile(r"(?:^|(?<=\s))(-?\d{1,9})(f?)@")
_NUMBER = re.compile(r"0x[0-9a-fA-F]{1,16}|\d{1,20}")
_SYMBOL = re.compile(r"([^\W\d][\w.$]*|\.[\w.$]+)(?:@(\w+))?")
MAX_TERMS = 8
_LOWEST_ADDRESS, _PAGE_MASK = 4096, 0xFFF
# %eax, %ax and %al are all the low end of ax.
_X86_REGISTER = re.compile(r"[re]?([abcd])[xlh]|[re]?([sd]i|[sb]p)l?|(r(?:[89]|1[0-5]))[dwb]?")
_ATT_MEMORY = re.compile(r"([^(]*)(?:\((%\w+)?(?:,(%\w+)(?:,([1248]))?)?\))?")
_ARM64_MEMORY = re.compile(r"\[(\w+)(?:,#?([^,]+)(?:,(lsl|[su]xt[wx])#?(\d)?)?)?\]")


class UsdtArgument(NamedTuple):
    text: str
    size: int
    signed: bool
    value: Value | None  # cut to its size and extended; None if it cannot be had
    reason: str = ""
    is_real: bool = False

    @property
    def type(self) -> SourceType:
        if self.is_real:
            return SourceType("float", "float" if self.size == 4 else "double", self.size)
        return integer(self.size, self.signed)

    @property
    def fetch(self) -> Fetch:
        return Fetch(self.text, self.text, integer(8), self.value)


class OperandReader:
    """Reads the operands of one file: AT&T's and Intel's syntax on x86-64, and arm64's."""

    def __init__(self, elf: ElfFile, root: str, target: Target) -> None:
        self._elf, self._arch, self._target = elf, by_machine(elf.machine), target
        self._symbols = OperandSymbols(elf, root)
        self._site, self._note = 0, ""

    def arguments(self, note: str, site: int) -> tuple[UsdtArgument, ...]:
        """Return the arguments of the probe at address `site`."""
        self._site, self._note = site, note
        unsized, *parts = _SIZED.split(note)
        # The oldest sdt.h gave no sizes.
        found = [UsdtArgument(word, 8, False, None, "it has no size") for word in unsized.split()]
        for number, real, operand in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            size, signed = abs(int(number)), number.startswith("-") and not real
            text = f"{number}{real}@{operand.strip()}"
            try:
                value = extend(self._operand(operand.strip(), size, bool(real)), 8 * size, signed)
            except Unavailable as error:
                found.append(UsdtArgument(text, size, signed, None, str(error)))
            except BpfError as error:  # such as damaged debug info
                found.append(UsdtArgument(text, size, signed, None, error.what))
            else:
                found.append(UsdtArgument(text, size, signed, value, is_real=bool(real)))
        return tuple(found)

    def _operand(self, text: str, size: int, is_real: bool) -> Value:
        if not 1 <= size <= 8:
            raise Unavailable(Reason.UNSUPPORTED, f"{size} bytes do not fit in a long")
        if is_real and size in (2, 4, 8) and re.fullmatch(r"#?-?\d+\.\d+(e[-+]\d+)?", text):
            return _real(float(text.lstrip("#")), size)
        if self._arch is not X86_64:
            return self._arm64(text.replace(" ", ""), size)
        if re.search(r"%|@\$", self._note):
            return self._att(text.replace(" ", ""), size)
        return self._intel(text, size)

    def _att(self, text: str, size: int) -> Value:
        if text.startswith("$"):
            return self._sum(text[1:])
        if re.fullmatch(r"%\w+", text):
            return self._register(text[1:])
        segment, _, text = text.rpartition(":")
        if not (match := _ATT_MEMORY.fullmatch(text)):
            raise _unknown_form()
        offset, base, index, scale = match.groups("")
        terms = [offset, base, index and f"{index}*{scale or 1}"]
        return self._x86_memory(segment.lstrip("%"), "+".join(filter(None, terms)), size)

    def _intel(self, text: str, size: int) -> Value:
        is_memory = bool(re.search(r"(?i)\[|\bptr ", text))
        text, is_address = re.subn(r"(?i)^offset (flat:)?", "", text)
        text = re.sub(r"(?i)^\w+ ptr |[] ]", "", text)
        if is_memory:
            segment, _, text = text.replace("[", "+").rpartition(":")
            marked = re.sub(r"(?<![\w.$@])(rip|r[abcd]x|r[sd]i|r[sb]p|r\d+)\b", r"%\1", text)
            return self._x86_memory(segment, marked, size)
        if text[:1].isalpha() and not is_address:
            return self._register(text)
        # AT&T writes the memory at a fixed address as a bare number too.
        is_intel = re.search(r"(?i)\[|@[a-z]", self._note)
        if not is_intel and text.isdecimal() and int(text[:20]) >= _LOWEST_ADDRESS:
            raise Unavailable(Reason.UNCERTAIN, "it may be a number or an address")
        return self._sum(text)

    def _x86_memory(self, segment: str, address: str, size: int) -> Value:
        if segment not in ("", "ds", "fs"):
            raise Unavailable(Reason.OUT_OF_REACH, f"the base of segment {segment} is not known")
        # sym(%rip) is only a way to spell the address of sym.
        address, is_relative = re.subn(r"\+?%rip\b", "", address)
        if is_relative and not _SYMBOL.search(re.sub(r"0x\w+", "", address)):
            raise _unknown_form()
        place = self._sum(address)
        if segment == "fs":
            place = binary("+", thread_locals.thread_pointer(self._target), place)
        return Load(place, size, True)

    def _arm64(self, text: str, size: int) -> Value:
        if re.fullmatch(r"[xwvqdshb]\d+|[xw]zr|sp", text):
            return self._register(text)
        if not (match := _ARM64_MEMORY.fullmatch(text)):
            return self._sum(text.lstrip("#"))
        base, (_, offset, widening, shift) = self._register(match[1]), match.groups("")
        if anchored := re.fullmatch(r":lo12:\.LANCHOR\d+([-+].+)?", offset):
            return self._anchored(base, self._sum(anchored[1] or "0"), size)
        if offset.startswith(":lo12:"):
            distance = binary("&", self._sum(offset.removeprefix(":lo12:")), _PAGE_MASK)
        elif offset[:1] in ("x", "w"):
            distance = self._register(offset)
            if offset[0] == "w":
                distance = extend(distance, 32, widening == "sxtw")
            distance = binary("<<", distance, int(shift or 0))
        else:
            distance = self._sum(offset or "0")
        return Load(binary("+", base, distance), size, True)

    def _anchored(self, page: Value, addend: Value, size: int) -> Value:
        """Read at the anchor in the page that a register holds, if that page has only one."""
        # Variables that need no alignment may have no mark, and another's must not be taken.
        anchors = self._symbols.anchors(self._site) if size > 1 else []
        in_page = Counter(anchor & ~_PAGE_MASK for anchor in anchors)
        alone = [anchor for anchor in anchors if in_page[anchor & ~_PAGE_MASK] == 1]
        if not alone or addend != const(0):
            raise Unavailable(Reason.OPTIMISED_OUT, "the linker kept no symbol for that label")
        address: Value = Unknown()
        for anchor in alone[:MAX_TERMS]:
            is_there = binary("==", page, self._loaded(anchor & ~_PAGE_MASK))
            address = Choice(is_there, self._loaded(anchor), address)
        return Load(address, size, True)

    def _sum(self, text: str) -> Value:
        terms = re.findall(r"([-+]*)([^-+]+)", text)
        if not 0 < len(terms) <= MAX_TERMS:
            raise _unknown_form()
        total: Value = const(0)
        for signs, term in terms:
            total = binary("+-"[signs.count("-") % 2], total, self._product(term))
        return total

    def _product(self, text: str) -> Value:
        factors = [self._factor(factor) for factor in text.split("*", 1) if factor != "1"]
        return reduce(lambda left, right: binary("*", left, right), factors or [const(1)])

    def _factor(self, text: str) -> Value:
        if _NUMBER.fullmatch(text):
            return const(int(text, 16 if "x" in text else 10))
        if re.fullmatch(r"%r([a-z]{2}|\d+)", text):
            return self._register(text[1:])
        if match := _SYMBOL.fullmatch(text):
            return self._symbol(match[1], (match[2] or "").lower())
        raise _unknown_form()

    def _symbol(self, name: str, modifier: str) -> Value:
        if modifier == "gotpcrel":
            return self._loaded(self._got_slot(name))
        symbol = self._symbols.named(name, self._site)
        if symbol.type != STT_TLS and not modifier:
            return self._loaded(symbol.value)
        if symbol.type != STT_TLS and modifier == "gotoff":
            table = self._symbols.named("_GLOBAL_OFFSET_TABLE_", self._site)
            return const(symbol.value - table.value)
        if symbol.type == STT_TLS and modifier in ("tpoff", "dtpoff"):
            # In a program, the linker makes a dtpoff count from the thread pointer too.
            start = thread_locals.program_block_offset(self._elf)
            if start is not None or modifier == "dtpoff":
                return const((start or 0) + symbol.value)
        raise _unknown_form()

    def _got_slot(self, name: str) -> int:
        elf = self._elf
        numbers = [n for n, symbol in enumerate(elf.symbols("SHT_DYNSYM")) if symbol.name == name]
        for slot in elf.relocations(elf.section_at(0)):
            if slot.type == X86_64.glob_dat and [slot.symbol] == numbers:
                return slot.offset
        raise Unavailable(Reason.OPTIMISED_OUT, f"the linker made no GOT slot for {name}")

    def _loaded(self, address: int) -> Value:
        """Return where an address of the file lies in the process."""
        if self._elf.type == "ET_EXEC":
            return const(address)
        return binary("+", Reg(self._arch.instruction_pointer), address - self._site)

    def _register(self, name: str) -> Value:
        if self._arch is X86_64:
            if match := _X86_REGISTER.fullmatch(name):
                whole = Reg(f"{match[1]}x" if match[1] else match[2] or match[3])
                return binary(">>", whole, 8) if name.endswith("h") else whole
        elif name in ("xzr", "wzr"):
            return const(0)
        elif (wide := re.sub("^w", "x", name)) in self._arch.pt_regs:
            return Reg(wide)
        raise Unavailable(
            Reason.OUT_OF_REACH, "the kernel saves only the general registers for a probe"
        )


def _real(number: float, size: int) -> Value:
    try:
        packed = struct.pack("<" + {2: "e", 4: "f", 8: "d"}[size], number)
    except OverflowError:
        raise _unknown_form() from None
    return const(int.from_bytes(packed, "little"))


def _unknown_form() -> Unavailable:
    return Unavailable(Reason.UNSUPPORTED, "bpfload does not know this form of operand")
