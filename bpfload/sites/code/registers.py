"""What a function's machine code, and that of its callers, proves about its registers.

LLVM drops a result, or half of one, that no caller of a private function uses. Optimised code
computes nothing in vain, so a value that only the caller can be meant for is a result.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from bpfload.formats.machine.code import FunctionCode, Instruction
from bpfload.sites.code.text import ProgramText

_MOST_CALLERS = 32
_MOST_WRITERS = 200  # of one register that are examined, from the function's end
_FLAGS = {"rflags", "nzcv"}
# They name a register, but do not depend on what it holds. A push may only align the stack.
_BLIND = re.compile(r"(?:xor|sub|sbb) (\w+), \1|or \w+, (?:-1|0xf{8,16})|and \w+, 0|push .*")
# Their register is a by-product, or the operand of empty inline assembly, as in `black_box`.
_BY_PRODUCT = re.compile(
    r"(?:pop|lock|xchg|ldx|ldax|stx|stlx|mrs|rd|ld(?:add|clr|set|eor)|swp|cas).*"
    r"|lea .*\[r[sb]p.*|(?:mov|add|sub) \w+, (?:rsp|sp|x29)\b.*"
)


class RegisterEvidence:
    """Each answer is a proof if it is true, and says nothing if it is false."""

    def __init__(self, text: ProgramText, start: int) -> None:
        self._text, self._start = text, start
        self._code = self._code_at(start)

    def is_returned(self, register: str) -> bool:
        """Whether the function hands a value to its caller in this register."""
        instructions = reversed(self._code.instructions.values())
        writers = (i for i in instructions if register in self._code.written_by(i))
        if any(self._is_for_caller(i, register) for i in islice(writers, _MOST_WRITERS)):
            return True
        return self._may_set(register) and any(
            _is_used(code, call.end, register, call) for code, call in self._calls
        )

    def is_received(self, register: str) -> bool:
        """Whether the function reads what the register held on entry."""
        return _is_used(self._code, self._start, register, None)

    @cached_property
    def is_unoptimised(self) -> bool:
        """No optimiser leaves a jump to the next instruction.

        The callers of a private function were compiled with it, so they may show that too.
        """
        return any(
            i.effect == "jump" and i.target is None and code.text(i)[1].lstrip("#")[:1].isdigit()
            for code in (self._code, *(code for code, _ in self._calls))
            for i in code.instructions.values()
        )

    @cached_property
    def _calls(self) -> list[tuple[FunctionCode, Instruction]]:
        calls = self._text.calls_of(self._start)[:_MOST_CALLERS]
        return [(self._code_at(call.address), call) for call in calls]

    def _code_at(self, address: int) -> FunctionCode:
        extent = self._text.extent_of(address)
        return self._text.code(extent) if extent else FunctionCode(self._text.image, ())

    def _may_set(self, register: str) -> bool:
        code = self._code
        return register in self._text.arch.arguments or any(
            i.effect in ("call", "jump") or register in code.written_by(i)
            for i in code.instructions.values()
        )

    def _is_for_caller(self, writer: Instruction, register: str) -> bool:
        """Whether the value that it writes reaches a return, and nothing else has a use for it."""
        code, spelt = self._code, " ".join(self._code.text(writer))
        written = code.written_by(writer)
        is_alone = written - _FLAGS == {register} or (spelt.startswith("ldp") and "sp" not in spelt)
        if writer.effect != "plain" or not is_alone or _BY_PRODUCT.fullmatch(spelt):
            return False
        for flags in written & _FLAGS:
            if any(flags in code.read_by(i) for i in _reach(code, writer.end, flags)):
                return False
        reached = list(_reach(code, writer.end, register))
        is_argument = register in self._text.arch.arguments
        for instruction in reached:
            is_jump = instruction.effect == "jump" or instruction.effect == "branch"
            # A jump may be a tail call, or lead to the cases of a switch.
            leaves = is_jump and not all(at in code.instructions for at in _next(code, instruction))
            is_passed = is_argument and instruction.effect == "call"
            if leaves or is_passed or _reads(code, instruction, register):
                return False
        return any(i.effect == "stop" and code.text(i)[0].startswith("ret") for i in reached)


def _next(code: FunctionCode, instruction: Instruction) -> list[int]:
    """Where control goes on. After a jump through a register, that is the unknown address 0."""
    if instruction.effect == "jump" and instruction.target is None:
        return [instruction.end if code.text(instruction)[1].lstrip("#")[:1].isdigit() else 0]
    return code.successors(instruction.address)


def _reads(code: FunctionCode, instruction: Instruction, register: str) -> bool:
    if instruction.effect == "none" or register not in code.read_by(instruction):
        return False
    return not _BLIND.fullmatch(" ".join(code.text(instruction)))


def _keeps(code: FunctionCode, instruction: Instruction, register: str) -> bool:
    return instruction.effect != "call" and register not in code.written_by(instruction)


def _reach(code: FunctionCode, start: int, register: str) -> Iterator[Instruction]:
    """The instructions at which a register may still hold what it held at `start`."""
    pending, seen = [start], {start}
    for address in pending:
        if instruction := code.instructions.get(address):
            yield instruction
            if _keeps(code, instruction, register):
                fresh = {*_next(code, instruction)} - seen
                pending += fresh
                seen |= fresh


def _is_used(code: FunctionCode, start: int, register: str, source: Instruction | None) -> bool:
    """Whether an instruction reads a register that can only hold what it held at `start`.

    Where paths meet, a register may be read although one of them left it undefined.
    """
    reached = list(_reach(code, start, register))
    carriers = {source, *(i for i in reached if _keeps(code, i, register))}
    joins = (i for i in reached if not carriers.issuperset(code.predecessors(i.address)))
    mixed: set[Instruction] = set()
    for join in joins:
        if join not in mixed:
            mixed.update(_reach(code, join.address, register))
    return any(i not in mixed and _reads(code, i, register) for i in reached)
