"""USDT probes: their sites, and their arguments in the form that libbpf's usdt.bpf.h reads."""

from __future__ import annotations

import re
import struct
from typing import NamedTuple

from bpfload import text
from bpfload.abi.arch import Arch, by_machine
from bpfload.elf.file import ElfFile
from bpfload.errors import FormatError, ResolveError, UnsupportedError, suggest
from bpfload.spec.hooks import Uprobe, Usdt
from bpfload.spec.model import MapSpec

SPECS_MAP = "__bpf_usdt_specs"
_NT_STAPSDT = 3
_MAX_ARGUMENTS = 12
_CONSTANT, _REGISTER, _MEMORY = range(3)
_ARGUMENT = struct.Struct("<QIh?b")  # value or offset, kind, place in pt_regs, signed, shift
_NUMBER = r"-?(?:0x[0-9a-f]+|\d+)"
_OPERANDS = (
    (_CONSTANT, re.compile(rf"\$?(?P<number>{_NUMBER})")),
    (_REGISTER, re.compile(r"%?(?P<register>[a-z]\w*)")),
    (_MEMORY, re.compile(rf"(?P<number>{_NUMBER})?\(%(?P<register>\w+)\)")),
    (_MEMORY, re.compile(rf"\[(?P<register>\w+)(?:, *#?(?P<number>{_NUMBER}))?\]")),
)
# %eax, %ax and %al are all the low end of ax. %ah is not, and so is refused.
_X86_REGISTER = re.compile(r"[re]?([abcd])[xl]|[re]?([sd]i|[sb]p)l?|(r\d+)[dwb]?")


class _Note(NamedTuple):
    provider: str
    name: str
    address: int
    semaphore: int
    arguments: str


class UsdtSpecs:
    """Numbers each distinct list of arguments. A site's cookie is that number."""

    def __init__(self, specs_map: MapSpec | None) -> None:
        self._map = specs_map
        self._numbers: dict[bytes, int] = {}

    def entries(self) -> dict[str, dict[bytes, bytes]]:
        specs = {struct.pack("=I", number): spec for spec, number in self._numbers.items()}
        return {SPECS_MAP: specs} if specs else {}

    def sites(self, hook: Usdt, path: str) -> list[Uprobe]:
        elf = ElfFile.open(path)
        notes = _notes(elf)
        chosen = [note for note in notes if note[:2] == (hook.provider, hook.name)]
        if not chosen:
            wanted, names = f"{hook.provider}:{hook.name}", [":".join(n[:2]) for n in notes]
            remedy = suggest(wanted, names) or "a build with <sys/sdt.h> probes"
            raise ResolveError(f"{path} has no USDT probe {wanted}", remedy=remedy)
        return [
            Uprobe(
                path,
                _offset(elf, note.address),
                semaphore=_offset(elf, note.semaphore) if note.semaphore else 0,
                cookie=self._number(note.arguments, by_machine(elf.machine)),
            )
            for note in chosen
        ]

    def _number(self, arguments: str, arch: Arch) -> int:
        if self._map is None:
            return 0
        operands = re.findall(r"(-?\d+)(f?)@((?:\[[^]]*\]|\S)+)", arguments)
        if len(operands) > _MAX_ARGUMENTS or len(operands) != arguments.count("@"):
            raise _unreadable(arguments)
        packed = b"".join(_argument(int(size), operand, arch) for size, _, operand in operands)
        spec = packed.ljust(_MAX_ARGUMENTS * _ARGUMENT.size, b"\0")
        spec += struct.pack("<Qh6x", 0, len(operands))
        if len(spec) != self._map.value_size:
            raise UnsupportedError(f"{SPECS_MAP} does not have the layout of libbpf's usdt.bpf.h")
        number = self._numbers.setdefault(spec, len(self._numbers))
        if number >= self._map.max_entries:
            raise ResolveError(f"{SPECS_MAP} is full", remedy="define BPF_USDT_MAX_SPEC_CNT higher")
        return number


def _argument(size: int, operand: str, arch: Arch) -> bytes:
    for kind, pattern in _OPERANDS:
        if (match := pattern.fullmatch(operand)) and abs(size) in (1, 2, 4, 8):
            parts = match.groupdict("0")
            place = 0 if kind == _CONSTANT else arch.pt_regs.get(_whole(parts["register"]))
            number = parts.get("number", "0")
            if place is not None:
                value = int(number, 16 if "x" in number else 10) % (1 << 64)
                return _ARGUMENT.pack(value, kind, place, size < 0, 64 - 8 * abs(size))
    raise _unreadable(f"{size}@{operand}")


def _whole(register: str) -> str:
    if match := _X86_REGISTER.fullmatch(register):
        return f"{match[1]}x" if match[1] else match[2] or match[3]
    return re.sub("^w", "x", register)


def _unreadable(argument: str) -> UnsupportedError:
    return UnsupportedError(
        f"cannot fetch the USDT argument {argument}",
        "usdt.bpf.h reads up to 12 constants, general registers, or offsets from one",
        "a probe definition that names the variable",
    )


def _notes(elf: ElfFile) -> list[_Note]:
    section, base = elf.section(".note.stapsdt"), elf.section(".stapsdt.base")
    if section and not elf.is_64_bit:
        raise UnsupportedError(f"{elf.path} is a 32-bit program", "USDT needs a 64-bit one")
    found = []
    for owner, kind, data in elf.notes(section) if section else ():
        strings = [text.decode(part) for part in data[24:].split(b"\0")]
        if (owner, kind) == ("stapsdt", _NT_STAPSDT) and len(strings) > 3:
            address, noted_base, semaphore = struct.unpack_from(elf.order + "3Q", data)
            # Prelinking moves the code, and leaves the notes as they were.
            moved = base.address - noted_base if base and noted_base else 0
            semaphore += moved if semaphore else 0
            found.append(_Note(strings[0], strings[1], address + moved, semaphore, strings[2]))
    return found


def _offset(elf: ElfFile, address: int) -> int:
    offset = elf.file_offset(address)
    if offset is None:
        raise FormatError(f"a USDT note in {elf.path} names {address:#x}", "no segment holds it")
    return offset
