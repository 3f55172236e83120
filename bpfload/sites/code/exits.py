"""Decides where to put the probes that see the calls of some functions end.

A call ends at a return of its function, or of one that it reaches by tail calls. After a tail call
through a pointer, it can be seen only where it comes back to a caller in the same file.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from enum import IntEnum

from bpfload.errors import ResolveError
from bpfload.sites.code.bodies import Body, Jump
from bpfload.sites.code.conditions import Condition
from bpfload.sites.code.hazards import hazard_at
from bpfload.sites.code.library import Library, NativeFunction
from bpfload.sites.code.placement import Needs, safe_address
from bpfload.sites.code.text import ProgramText
from bpfload.sites.convention import pushed_by_call
from bpfload.tuples import NamedTuple

MAX_CHAIN = 16  # probed calls that one return can end
MAX_CALLERS = 256  # of one function, at which its return is awaited

GOROUTINE = {"x86_64": "r14", "arm64": "x28"}  # the register that points to Go's `g`
_FREES_STACK = re.compile(r"ld[pr] x(?![01],).*\[sp\], #(\w+)|add sp, sp, #(\w+)")


class Passage(IntEnum):
    """Where a pending call is, as far as its probes have seen."""

    INSIDE = 0  # in a function whose entry it passed
    TAIL_CALL = 1  # on its way to a known function
    LOOP = 2  # on its way back to the same function's first instruction
    IMPORT = 3  # gone through the PLT, probably to a known function
    POINTER = 4  # gone to an unknown one


class Departure(NamedTuple):
    """A probe on a jump."""

    text: ProgramText
    address: int
    condition: Condition
    passage: Passage


class ExitProbe(NamedTuple):
    """A probe at which calls end."""

    function: NativeFunction  # one of those that were asked for, and that can end here
    calls: int  # how many can end here at once
    stack: int = 0  # from the stack pointer here to that on entry
    is_own: bool = False  # it ends a call of `function`, even if that was not seen to start
    is_borrowed: bool = False  # other calls pass it, whose start is not seen
    is_in_caller: bool = False
    ends_tail_calls: bool = False
    is_moved: bool = False  # its stack pointer may not be that on entry, so it finds no call


class ExitProbes:
    """The probes for one set of functions. A probe on an entry may lie a little after it."""

    def __init__(
        self, library: Library, functions: Collection[NativeFunction], abroad: bool
    ) -> None:
        """With `abroad`, tail calls are followed into other files too."""
        self._library, self._abroad = library, abroad
        self.entries: dict[NativeFunction, int] = {}
        self.imported: set[NativeFunction] = set()
        self.departures: list[Departure] = []
        self.exits: dict[NativeFunction, ExitProbe] = {}  # by file and address
        self.returns_to_callers: dict[NativeFunction, ExitProbe] = {}
        self._callees: dict[NativeFunction, list[NativeFunction]] = {}
        self._open: set[NativeFunction] = set()  # those that jump where we may not follow
        self._origins = {function: function for function in functions}
        self._explore(functions)
        self._depths = self._chain_depths(functions)
        self._tail_called = {callee for callees in self._callees.values() for callee in callees}
        for function in self._callees:
            self._add_exits(function)
        for function in functions:
            self._await_callers(function)

    @property
    def longest_chain(self) -> int:
        # A pointer may lead to another of the probed functions.
        spare = 2 if self._open and len(self._origins) > 1 else 0
        return min(max(self._depths.values(), default=1) + spare, MAX_CHAIN)

    def reached_by(self, function: NativeFunction) -> list[NativeFunction]:
        """It, and all that it can reach by tail calls."""
        found = {function: None}
        pending = [function]
        for caller in pending:
            pending += [callee for callee in self._callees[caller] if callee not in found]
            found |= dict.fromkeys(self._callees[caller])
        return list(found)

    def jumped_to_by(self, function: NativeFunction) -> list[NativeFunction]:
        return self._callees[function]

    def is_open(self, function: NativeFunction) -> bool:
        """Whether some of its calls may end where no probe is."""
        return any(reached in self._open for reached in self.reached_by(function))

    def _explore(self, functions: Collection[NativeFunction]) -> None:
        pending = list(functions)
        for function in pending:
            if function in self._callees:
                continue
            body, self._callees[function] = self._library.body(function), []
            self.entries[function] = entry_address(*function) or function.address
            self.departures += loops_of(body)
            for jump in (*body.jumps, *_hidden_returns(body)):
                passage, callees = self._destination(function.text, jump)
                if departure := _departure(body, jump, passage):
                    self.departures.append(departure)
                    self._callees[function] += callees
                if passage != Passage.TAIL_CALL or not departure:
                    self._open.add(function)
            for callee in self._callees[function]:
                self._origins.setdefault(callee, self._origins[function])
                pending.append(callee)

    def _destination(self, text: ProgramText, jump: Jump) -> tuple[Passage, list[NativeFunction]]:
        if jump.target is not None:
            passage, callees = Passage.TAIL_CALL, [NativeFunction(text, jump.target)]
        else:
            passage, callees = Passage.IMPORT, self._library.imported(text, jump.slot, self._abroad)
            self.imported.update(callees)
        callees = [callee for callee in callees if entry_address(*callee)]
        return passage if callees else Passage.POINTER, callees

    def _chain_depths(self, functions: Collection[NativeFunction]) -> dict[NativeFunction, int]:
        """How many of the probed calls each function can be the end of at once."""
        probed, depths = set(functions), dict.fromkeys(functions, 1)
        pending = list(functions)
        while pending:
            caller = pending.pop()
            for callee in self._callees[caller]:
                depth = min(depths[caller] + (callee in probed), MAX_CHAIN)
                if depth > depths.get(callee, 0):
                    depths[callee] = depth
                    pending.append(callee)
        return depths

    def _add_exits(self, function: NativeFunction) -> None:
        body, origin = self._library.body(function), self._origins[function]
        for address in body.returns:
            if (place := _exit_place(function.text, address)) is None:
                continue
            key, is_borrowed = NativeFunction(function.text, place[0]), address in body.borrowed
            is_own = origin == function and not is_borrowed and body.owns_returns
            found = ExitProbe(origin, self._depths[function], place[1], is_own, is_borrowed)
            found = found._replace(
                is_moved=body.moves_return_address(address),
                ends_tail_calls=function in self._tail_called,
            )
            if other := self.exits.get(key):
                found = (other if other.is_own else found)._replace(
                    calls=max(found.calls, other.calls),
                    ends_tail_calls=found.ends_tail_calls or other.ends_tail_calls,
                    is_own=False if is_borrowed or other.is_borrowed else is_own or other.is_own,
                    is_borrowed=is_borrowed and other.is_borrowed,
                )
            self.exits[key] = found

    def _await_callers(self, function: NativeFunction) -> None:
        text, reached = function.text, self.reached_by(function)
        if text.is_go or self._open.isdisjoint(reached):
            return
        calls = 1 + sum(
            self._origins[other] == other for other in reached[1:] if other in self._open
        )
        for call in text.calls_of(function.address)[:MAX_CALLERS]:
            piece = text.extent_of(call.address)
            # After an exception or a longjmp, a jump may lead there without any return.
            is_join = piece and text.code(piece).is_target(call.end) and text.may_unwind
            if not is_join and hazard_at(text, call.end) is None:
                stack = -pushed_by_call(text.arch)
                found = ExitProbe(function, min(calls, MAX_CHAIN), stack, is_in_caller=True)
                self.returns_to_callers[NativeFunction(text, call.end)] = found


def entry_address(text: ProgramText, start: int) -> int | None:
    """Where a probe sees a call start, if anywhere."""
    return _watchable(text, start, {"x30"})


def loops_of(body: Body) -> Iterator[Departure]:
    """The jumps back to the first instruction, after which a probe there sees no new call."""
    return filter(None, (_departure(body, jump, Passage.LOOP) for jump in body.loops))


def _departure(body: Body, jump: Jump, passage: Passage) -> Departure | None:
    if jump.condition is None:
        return None
    address = _watchable(body.text, jump.address, {"flags", "pstate", jump.condition.register})
    return Departure(body.text, address, jump.condition, passage) if address else None


def _watchable(text: ProgramText, address: int, registers: set[str]) -> int | None:
    needs = Needs({text.arch.stack_pointer, GOROUTINE[text.arch.name], *registers})
    try:
        found = safe_address(text, address, needs, kernel=0)
    except ResolveError:
        return None
    return None if hazard_at(text, found) else found


def _exit_place(text: ProgramText, address: int) -> tuple[int, int] | None:
    """Where a probe sees this return and its result, and the bytes of the frame left there.

    The kernel cannot probe arm64's `retaa`. Mostly the instruction before it only frees the frame.
    """
    if hazard_at(text, address) is None:
        return address, 0
    before = text.instruction(address - 4) if text.arch.name == "arm64" else None
    freed = _FREES_STACK.fullmatch(" ".join(text.words(before))) if before else None
    return (address - 4, int(freed[1] or freed[2], 0)) if freed else None


def _hidden_returns(body: Body) -> Iterator[Jump]:
    """Where the result is computed just before a `retaa`, a call leaves as if by a pointer."""
    unprobed = (at for at in body.returns if _exit_place(body.text, at) is None)
    return (Jump(at - 4) for at in unprobed if at - 4 in body.instructions)
