"""What a probe needs to know of native code: where instructions start, and how control flows."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache, cached_property
from itertools import islice
from typing import Literal

from bpfload.formats.image import Image
from bpfload.formats.machine.disassembler import Disassembler, disassembler
from bpfload.formats.machine.vex import vector_instruction
from bpfload.tuples import NamedTuple

Effect = Literal[
    "none",  # padding, a landing pad, or the hook that ftrace patches
    "plain",
    "spill",  # writes to the stack
    "store",  # writes elsewhere
    "call",
    "branch",  # may jump to its target
    "jump",  # always does; it has no target if that is computed
    "stop",
]

Operand = str | tuple[str, int]  # a register, or the memory at one plus an offset

MAX_FUNCTION = 1 << 20  # bytes that are examined
LONGEST_INSTRUCTION = 15
UNKNOWN_VECTOR = "vector", "[unknown]"  # the text of one that capstone lacks; it may be a store

_X86_JUMPS = re.compile(
    rb"(?=[\x70-\x7f\xe0-\xe3\xeb](.)|(?:\x0f[\x80-\x8f]|\xe9)(....))", re.DOTALL
)
_X86_READS = re.compile(r"cmp$|test|bt$|v?u?comis|i?div|i?mul$|prefetch|fld|fild")
_X86_HIDDEN_STORES = re.compile(r"stos|movs[bwdq]$|xchg|xadd")
_X86_STACK = re.compile(r"\[r[sb]p[] ]")
_ARM64_STORES = re.compile(r"st|cas|swp|ld(add|clr|eor|set|[su]m)")
_ARM64_STACK = re.compile(r"\[(sp|x29)\b")
_TARGET = re.compile(r"(?:^|#)(0x[0-9a-f]+|[0-9]+)$")
_DISTANCE = r"(?:(?:, #| )([-+ ]*(?:0x[0-9a-f]+|[0-9])))?"
_SLOT = re.compile(rf"\[(\w+){_DISTANCE}\](?!!)")
_FRAME_ADDRESS = re.compile(rf"(?:lea|mov|add) (?!r?sp)(\w+), \[?(r[sb]p|sp|x29){_DISTANCE}\]?")
_COPIES = re.compile(r"mov|movzx|(?:ld|st)u?r[bh]?")
_HIGH_BYTE = re.compile(r"\b[abcd]h\b")
_LOW_HALF = re.compile(r"e[a-z]{2}|r[0-9]+d|w[0-9]+")
# By x86's word for a size, or the first letter of arm64's register. The rest have eight bytes.
_STORE_SIZES = {"byte": 1, "word": 2, "dword": 4, "xmmword": 16, "w": 4, "s": 4, "q": 16}
_MOST_PADDING = 63
_MOST_TRACED = 2000  # instructions, in search of what wrote a register
_NOPS = {
    "x86_64": rb"(?:\x66*\x2e?(?:\x90|\x0f\x1f(?:\0|\x40\0|\x44\0\0|\x80\0{4}|\x84\0{5})))+",
    "arm64": rb"(?:\x1f\x20\x03\xd5)+",
}
# From capstone's name for a part of a register to ours for the whole.
_WHOLE_REGISTERS = (
    (r"[re]?([abcd])[xlh]", r"\1x"),
    (r"[rew]?(si|di|bp|sp)l?", r"\1"),
    (r"(r[0-9]+)[dwb]", r"\1"),
    (r"w([0-9]+)", r"x\1"),
    ("fp", "x29"),
    ("lr", "x30"),
)


class Instruction(NamedTuple):
    address: int
    end: int
    effect: Effect
    target: int | None


class FunctionCode:
    """One function, which may lie in several ranges. Decoding stops at an unknown instruction."""

    def __init__(self, image: Image, ranges: Iterable[tuple[int, int]]) -> None:
        self._image, self._ranges = image, list(ranges)
        self._accessed: dict[int, tuple[set[str], set[str]]] = {}

    @cached_property
    def instructions(self) -> dict[int, Instruction]:
        return {i.address: i for start, end in self._ranges for i in self._decode(start, end)}

    @cached_property
    def targets(self) -> set[int]:
        jumps = (i for i in self.instructions.values() if i.effect != "call")
        return {jump.target for jump in jumps if jump.target is not None}

    @cached_property
    def _by_end(self) -> dict[int, Instruction]:
        return {instruction.end: instruction for instruction in self.instructions.values()}

    def callee(self, returns_to: int) -> int | None:
        """What the call before an address calls, if the instruction says."""
        calls = (i for i in self.instructions.values() if i.effect == "call")
        return next((call.target for call in calls if call.end == returns_to), None)

    def within(self, spans: Iterable[tuple[int, int]]) -> Iterator[Instruction]:
        for address, end in spans:
            while address < end and (instruction := self.instructions.get(address)):
                yield instruction
                address = instruction.end

    def text(self, instruction: Instruction) -> tuple[str, str]:
        """Its mnemonic and its operands."""
        code = self._image.read(instruction.address, instruction.end)
        return next(_disassemble(self._image.arch.name, code, instruction.address))[2:]

    def destination(self, instruction: Instruction) -> int | str:
        """What a call calls or a store writes to: an address, or else as the instruction has it."""
        if instruction.target is not None:
            return instruction.target
        operands = self.text(instruction)[1]
        slot = _SLOT.search(operands)
        if slot and slot[1] == "rip":
            return instruction.end + _number(slot[2])
        return operands[operands.find("[") + 1 :].partition("]")[0]

    def written_by(self, instruction: Instruction) -> set[str]:
        """The registers that it changes."""
        return self._registers(instruction)[1]

    def read_by(self, instruction: Instruction) -> set[str]:
        return self._registers(instruction)[0]

    def last_writers(self, address: int, register: str) -> list[Instruction]:
        """The instructions whose result a register may hold at an address."""
        found, pending, seen = [], [address], set()
        for at in islice(pending, _MOST_TRACED):
            for before in self.predecessors(at):
                if before not in seen:
                    seen.add(before)
                    if register in self.written_by(before):
                        found.append(before)
                    else:
                        pending.append(before.address)
        return found

    def predecessors(self, address: int) -> list[Instruction]:
        return self._predecessors.get(address, [])

    @cached_property
    def _predecessors(self) -> dict[int, list[Instruction]]:
        found: dict[int, list[Instruction]] = {}
        for address, instruction in self.instructions.items():
            for following in self.successors(address):
                found.setdefault(following, []).append(instruction)
        return found

    def computes_low_half(self, instruction: Instruction, register: str) -> bool:
        """Whether it puts a 32-bit result, other than a constant, in a register."""
        name, operands = self.text(instruction)
        first, _, rest = operands.partition(", ")
        if not _LOW_HALF.fullmatch(first) or _whole_register(first) != register:
            return False
        is_constant = (name == "mov" and _TARGET.search(rest)) or (name == "xor" and rest == first)
        is_extended = name.startswith(("movzx", "ldrb", "ldrh")) or rest == "wzr"
        return not (is_constant or is_extended) and register in self.written_by(instruction)

    def copy(self, instruction: Instruction) -> tuple[Operand, Operand, int] | None:
        """Where a plain move, load or store puts how many bytes, and where it takes them from."""
        name, operands = self.text(instruction)
        if not _COPIES.fullmatch(name) or _HIGH_BYTE.search(operands):
            return None
        first, _, second = operands.partition(", ")
        size = {"b": 1, "h": 2}.get(name[-1]) or min(_size(first), _size(second))
        target, source = _operand(first), _operand(second)
        return (source, target, size) if name.startswith("st") else (target, source, size)

    def accesses(self, instruction: Instruction, register: str | None, offset: int) -> bool:
        """Whether it reads or writes the byte at a register, or at any, plus an offset."""
        name, operands = self.text(instruction)
        slot = _SLOT.search(operands)
        if not slot or register not in (None, _whole_register(slot[1])) or name == "lea":
            return False
        sized = re.search(r"(\w+) ptr ", operands)
        size = _STORE_SIZES.get(sized[1] if sized else operands[0], 8)
        size = {"strb": 1, "sturb": 1, "strh": 2, "sturh": 2, "stp": 2 * size}.get(name, size)
        return 0 <= offset - _number(slot[2]) < size

    @cached_property
    def frame_pointers(self) -> list[tuple[str, str, int]]:
        """Each register that is ever set to a place in the frame, with its base and offset."""
        texts = (" ".join(self.text(i)) for i in self.instructions.values() if i.effect == "plain")
        found = filter(None, map(_FRAME_ADDRESS.fullmatch, texts))
        return [(_whole_register(m[1]), _whole_register(m[2]), _number(m[3])) for m in found]

    def straight_before(self, address: int) -> Iterator[Instruction]:
        """The instructions that have run whenever `address` is reached, the last one first."""
        before = self._by_end
        while address not in self.targets and address in before:
            yield before[address]
            address = before[address].address

    def straight_from(self, address: int) -> Iterator[Instruction]:
        """The instructions after each of which a probe fires just as often as one at `address`."""
        while (instruction := self.instructions.get(address)) is not None:
            address = instruction.end
            if instruction.effect in ("call", "branch", "jump", "stop") or address in self.targets:
                return
            if address in self.instructions:
                yield instruction

    def run_from(self, address: int) -> Iterator[Instruction]:
        """The instructions that run once whenever the one at `address` does, past calls too."""
        while instruction := self.instructions.get(address):
            yield instruction
            address = instruction.end
            if instruction.effect in ("branch", "jump", "stop") or address in self.targets:
                return

    def is_target(self, address: int) -> bool:
        return self._may_be_target(address) and address in self.targets

    def is_join(self, address: int) -> bool:
        """Whether a jump leads to an address that control also reaches without one."""
        if not self.is_target(address):
            return False
        before = self._by_end
        while address in before and before[address].effect == "none":
            address = before[address].address
            if address in self.targets:
                return True
        return address not in before or before[address].effect not in ("jump", "stop")

    def is_inside_instruction(self, address: int) -> bool:
        if len(self._ranges) == 1 and address == self._ranges[0][0]:
            return False  # which needs no decoding
        known = self.instructions
        starts = range(address - LONGEST_INSTRUCTION, address)
        return any(start in known and address < known[start].end for start in starts)

    def _registers(self, instruction: Instruction) -> tuple[set[str], set[str]]:
        """Those that it reads, and those that it writes."""
        if instruction.address not in self._accessed:
            code = self._image.read(instruction.address, instruction.end)
            names = _decoder(self._image.arch.name).registers(code)
            read, written = (set(map(_whole_register, each)) for each in names)
            self._accessed[instruction.address] = read, written
        return self._accessed[instruction.address]

    def _may_be_target(self, address: int) -> bool:
        """Looks for bytes that would be such a jump, as decoding hundreds of functions is slow."""
        if "instructions" in vars(self) or self._image.arch.name != "x86_64":
            return True
        return any(
            start
            + jump.end(jump.lastindex or 0)
            + int.from_bytes(jump[1] or jump[2], "little", signed=True)
            == address
            for start, end in self._ranges
            for jump in _X86_JUMPS.finditer(self._image.read(start, min(end, start + MAX_FUNCTION)))
        )

    def past_padding(self, address: int) -> int:
        """The head of a loop, if nothing but its alignment lies from `address` to there."""
        at = address
        while (
            at not in self.targets and (nop := self.instructions.get(at)) and nop.effect == "none"
        ):
            at = nop.end
        return at if at in self.targets else address

    def reached(self, starts: Iterable[int], barriers: Collection[int]) -> set[int]:
        """The barriers that control can reach from `starts` without passing another."""
        seen: set[int] = set()
        pending = list(starts)
        while pending:
            address = pending.pop()
            if address in seen or address not in self.instructions:
                continue
            seen.add(address)
            if address not in barriers:
                pending += self.successors(address)
        return seen.intersection(barriers)

    def successors(self, address: int) -> list[int]:
        _, end, effect, target = self.instructions[address]
        following = [] if effect in ("jump", "stop") else [end]
        return following if target is None or effect == "call" else [*following, target]

    def _decode(self, start: int, limit: int) -> Iterator[Instruction]:
        code = self._image.read(start, min(limit, start + MAX_FUNCTION))
        if not code:
            return
        is_first = True
        for address, end, effect, target, _, _ in decode(self._image.arch.name, code, start):
            if effect == "call" and is_first and self._is_ftrace_hook(target, end):
                effect = "none"
            is_first &= effect == "none"
            # In a module, a jump that awaits relocation seems to go to the next instruction.
            is_known = effect != "none" and target != end
            yield Instruction(address, end, effect, target if is_known else None)

    def _is_ftrace_hook(self, target: int | None, following: int) -> bool:
        if self._image.is_relocatable:
            return target == following and bool(self._image.symbols.named("__fentry__"))
        names = self._image.symbols.starting_at(target) if target else []
        return any(symbol.name == "__fentry__" for symbol in names)


def decode(
    arch: str, code: bytes, start: int
) -> Iterator[tuple[int, int, Effect, int | None, str, str]]:
    """Give the fields of each Instruction, and then its mnemonic and its operands."""
    classify = _CLASSIFIERS[arch]
    for address, size, mnemonic, operands in _disassemble(arch, code, start):
        effect = classify(mnemonic, operands)
        found = _TARGET.search(operands) if effect in ("branch", "jump", "call") else None
        yield (
            address,
            address + size,
            effect,
            int(found[1], 0) if found else None,
            mnemonic,
            operands,
        )


def padding_around(image: Image, address: int, starts: Iterable[int]) -> tuple[int, int] | None:
    """NOPs that align a label, if they start at one of `starts`, and start or end at `address`."""
    for start in sorted(s for s in starts if 0 <= address - s <= _MOST_PADDING):
        nops = re.match(_NOPS[image.arch.name], image.read(start, start + _MOST_PADDING))
        if nops and (end := start + nops.end()) % 8 == 0 and address in (start, end):
            return start, end
    return None


def _disassemble(arch: str, code: bytes, start: int) -> Iterator[tuple[int, int, str, str]]:
    at = 0
    while at < len(code):
        for decoded in _decoder(arch).decode(code[at:], start + at):
            at += decoded[1]
            yield decoded
        unknown = vector_instruction(code[at : at + LONGEST_INSTRUCTION])
        if arch != "x86_64" or not unknown or at + unknown.size > len(code):
            return
        yield start + at, unknown.size, *UNKNOWN_VECTOR
        at += unknown.size


def _size(operand: str) -> int:
    """In bytes; eight unless the operand says otherwise."""
    if " ptr " in operand or _LOW_HALF.fullmatch(operand):
        return _STORE_SIZES.get(operand.partition(" ")[0], 8) if " " in operand else 4
    if re.fullmatch(r"[a-z]{1,2}l|r[0-9]+b", operand):
        return 1
    return 2 if re.fullmatch(r"[abcd]x|[sd]i|bp|r[0-9]+w", operand) else 8


def _operand(text: str) -> Operand:
    slot = _SLOT.search(text)
    return (_whole_register(slot[1]), _number(slot[2])) if slot else _whole_register(text)


def _number(text: str | None) -> int:
    return int((text or "0").replace(" ", ""), 0)


@cache
def _whole_register(name: str) -> str:
    found = ((re.fullmatch(part, name), whole) for part, whole in _WHOLE_REGISTERS)
    return next((match.expand(whole) for match, whole in found if match), name)


def _x86_effect(mnemonic: str, operands: str) -> Effect:
    name = mnemonic.rpartition(" ")[2]
    if name in ("nop", "endbr64"):
        return "none"
    if name.startswith(("j", "loop", "xbegin")):
        return "jump" if name == "jmp" else "branch"
    if name in ("call", "syscall") or name.startswith("int"):
        return "call"
    if name.startswith(("ret", "ud", "hlt", "iret", "sysret")):
        return "stop"
    written = operands if _X86_HIDDEN_STORES.match(name) else operands.partition(",")[0]
    if name == "push" or "[" not in written or _X86_READS.match(name):
        return "plain"
    return "spill" if _X86_STACK.search(written) else "store"


def _arm64_effect(name: str, operands: str) -> Effect:
    if name in ("nop", "bti"):
        return "none"
    if name.startswith(("b.", "cbz", "cbnz", "tbz", "tbnz")):
        return "branch"
    if name in ("b", "br") or name.startswith("bra"):
        return "jump"
    if name in ("bl", "svc", ".byte") or name.startswith("blr"):
        return "call"
    if name.startswith(("ret", "eret", "brk", "udf")):
        return "stop"
    if _ARM64_STORES.match(name):
        return "spill" if _ARM64_STACK.search(operands) else "store"
    return "plain"


_CLASSIFIERS = {"x86_64": _x86_effect, "arm64": _arm64_effect}


def _decoder(arch: str) -> Disassembler:
    # On arm64 every instruction has four bytes, so an unknown one can be stepped over.
    return disassembler(arch, skips_data=arch == "arm64")
