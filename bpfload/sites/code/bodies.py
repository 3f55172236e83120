"""Follows control from a function's entry to each place where it leaves the function."""

from __future__ import annotations

import re
from collections.abc import Iterator

from bpfload.formats.machine.code import Instruction
from bpfload.sites.code import stubs, switches
from bpfload.sites.code.conditions import ALWAYS, Condition, condition_of
from bpfload.sites.code.text import Extent, ProgramText
from bpfload.tuples import NamedTuple

_RETURNS = ("ret", "retaa", "retab")
_TRAP = b"\xcc"
_LOCK = b"\xf0"  # glibc jumps over this prefix
# What data looks like when it is decoded as x86 instructions.
_DATA = re.compile(r"(in|out|ins[bwd]|outs[bwd]|retf|iret\w*|cli|sti) |add byte ptr \[rax\], al$")
# setcontext, longjmp and the unwinder end on another function's stack.
_OTHER_STACK = {
    # mov rsp, [any base but rsp and rbp]; mov rsp, rcx
    "x86_64": re.compile(rb"[\x48\x49]\x8b[ -#&'`-cfg\xa0-\xa3\xa6\xa7]|\x48\x89\xcc"),
    # mov sp, x0 to x7; add sp, sp, x4
    "arm64": re.compile(rb"[\x1f\x3f\x5f\x7f\x9f\xbf\xdf\xff]\0\0\x91|\xff\x63\x24\x8b"),
}


class Jump(NamedTuple):
    """A way out of a function that leaves the return to another."""

    address: int
    target: int | None = None  # None if a pointer decides
    condition: Condition | None = ALWAYS
    slot: int = 0  # the address of that pointer, if it is a global one such as the GOT's


class Body:
    """All the code that a call can run before it returns or makes a tail call, less its callees."""

    def __init__(self, text: ProgramText, start: int) -> None:
        self.text, self.start = text, start
        self.instructions: dict[int, Instruction] = {}
        self.returns: list[int] = []
        self.borrowed: set[int] = set()  # the returns that lie in another function
        self.jumps: list[Jump] = []
        self.loops: list[Jump] = []  # back to the first instruction
        self.targets: set[int] = set()
        self.cases: dict[int, list[int]] = {}  # by the jump of their switch
        self.is_whole = True  # no path ends at bytes that cannot be decoded
        self.has_unread_table = False  # so `targets` may lack some
        self._home = text.extent_of(start)
        self._is_odd = self._home is None or self._home.start != start
        self._pieces: dict[Extent, bool] = {}  # each with whether it is another function's
        self._loaded_cases: dict[Extent, list[int]] = {}
        self._pending = [*text.named_pieces(start), start]
        while self._pending:
            self._visit(self._pending.pop())
            if not self._pending:
                self._pending = [*self._unreached()]

    @property
    def calls(self) -> bool:
        return any(instruction.effect == "call" for instruction in self.instructions.values())

    @property
    def owns_returns(self) -> bool:
        """Whether each of its own returns ends a call of it, though we saw none start.

        Hand-written leaves share their ends, and have no need of this: they never fork or block.
        """
        if self._is_odd or not self.calls:
            return False
        pattern, read = _OTHER_STACK[self.text.arch.name], self.text.image.read
        return not any(
            piece.start + found.start() in self.instructions
            for piece in self._pieces
            for found in pattern.finditer(read(*piece))
        )

    def moves_return_address(self, address: int) -> bool:
        """Whether it has just pushed that address again, as a callee that frees arguments does."""
        before = (self.instructions.get(address - size) for size in (1, 2))
        return any(i and i.end == address and self.text.words(i)[0] == "push" for i in before)

    def _visit(self, address: int) -> None:
        if address in self.instructions:
            return
        instruction = self._decoded(address)
        if instruction is None:
            self.is_whole = False
            return
        self.instructions[address] = instruction
        effect, target = instruction.effect, instruction.target
        if effect == "stop" or self.text.image.read(address, instruction.end) == _TRAP:
            if self.text.words(instruction)[0].rpartition(" ")[2] in _RETURNS:
                self._return(address)
        elif effect == "jump":
            # Code gives no target where that is the next instruction.
            if target is not None or self.text.words(instruction)[1].lstrip("#")[:1].isdigit():
                self._go(instruction, target or instruction.end, ALWAYS)
            else:
                self._computed(instruction)
        elif effect == "branch":
            condition = condition_of(self.text.arch, *self.text.words(instruction))
            if target is not None:
                self._go(instruction, target, condition)
            self._go_on(instruction, condition and condition.inverted())
        else:
            if target and target != self.start and self._is_home(target):
                self._is_odd = True  # a retpoline, or a subroutine with a return of its own
                self._pending.append(target)
            self._go_on(instruction, ALWAYS)

    def _decoded(self, address: int) -> Instruction | None:
        piece = self._piece_of(address)
        if piece is None and (piece := self.text.extent_of(address)):
            self._pieces[piece] = piece != self._home and self.text.is_function(piece.start)
        known = self.text.code(piece).instructions if piece else {}
        return known.get(address) or self.text.instruction(address)

    def _return(self, address: int) -> None:
        self.returns.append(address)
        own = (piece for piece, is_foreign in self._pieces.items() if not is_foreign)
        if self._home and not any(piece.holds(address) for piece in own):
            self.borrowed.add(address)

    def _go(self, source: Instruction, target: int, condition: Condition | None) -> None:
        self.targets.add(target)
        jump = Jump(source.address, target, condition)
        if target == self.start:
            self.loops.append(jump)
        elif self._is_home(target):
            self._pending.append(target)
        elif condition == ALWAYS and stubs.is_return_thunk(self.text, target):
            self._return(source.address)
        elif (slot := stubs.pointer_behind(self.text, target)) is not None:
            self.jumps.append(jump._replace(target=None, slot=slot))
        elif self.text.is_function(target):
            self.jumps.append(jump)
        else:
            self._pending.append(target)

    def _go_on(self, source: Instruction, condition: Condition | None) -> None:
        """To the next instruction. In assembly, that may be the first of another function."""
        piece = self._piece_of(source.address)
        following, known = source.end, self.text.code(piece).instructions if piece else {}
        while following in known and known[following].effect == "none":
            following = known[following].end
        if piece and piece.holds(following):
            self._pending.append(source.end)
        elif source.effect != "call" and (source.effect != "none" or source.address == self.start):
            while (
                not self.text.is_function(following)
                and (nop := self.text.instruction(following))
                and nop.effect == "none"
            ):
                following = nop.end
            if self.text.is_function(following):
                self._go(source, following, condition)
            else:
                self._pending.append(following)
        elif piece is None and not self.text.is_function(following):
            self._pending.append(following)

    def _computed(self, jump: Instruction) -> None:
        """A switch, or a tail call through a pointer. Only with the frame gone can it be that."""
        piece = self._piece_of(jump.address)
        if not (switches.is_switch(self.text, piece, jump) or self.text.has_frame(jump.address)):
            slot = stubs.pointer_behind(self.text, jump.address) or 0
            self.jumps.append(Jump(jump.address, slot=slot))
            if slot:
                return
        cases = self.cases[jump.address] = self._cases(piece, jump) if piece else []
        self.has_unread_table |= not cases
        self.targets.update(cases)
        self._pending += cases

    def _cases(self, piece: Extent, jump: Instruction) -> list[int]:
        if piece not in self._loaded_cases:
            self._loaded_cases[piece] = [*switches.cases_loaded_in(self.text, piece)]
        return [*switches.cases_named_by(self.text, piece, jump)] or self._loaded_cases[piece]

    def _unreached(self) -> Iterator[int]:
        """Exception handlers and the cases of a switch, to which no instruction points."""
        for piece in (piece for piece, is_foreign in self._pieces.items() if not is_foreign):
            rest = [
                instruction
                for at, instruction in self.text.code(piece).instructions.items()
                if at not in self.instructions and instruction.effect != "none"
            ]
            # Go resumes a function that has recovered from a panic at such a place too.
            is_resumed = rest and (
                self.text.is_go or self.text.image.frames.has_handlers(piece.start)
            )
            if rest and (self.cases or is_resumed) and not self._may_hold_data(piece, rest):
                yield from (instruction.address for instruction in rest)

    def _may_hold_data(self, piece: Extent, unreached: list[Instruction]) -> bool:
        """Assembly may keep a table among its instructions, which a breakpoint would change."""
        code = self.text.code(piece)
        strays = (at for at in code.targets if piece.holds(at) and at not in code.instructions)
        return (
            max(instruction.end for instruction in code.instructions.values()) != piece.end
            or any(self.text.image.read(at - 1, at) != _LOCK for at in strays)
            or any(_DATA.match(" ".join(self.text.words(each))) for each in unreached)
        )

    def _piece_of(self, address: int) -> Extent | None:
        return next((piece for piece in self._pieces if piece.holds(address)), None)

    def _is_home(self, address: int) -> bool:
        return bool(self._home and self._home.holds(address))
