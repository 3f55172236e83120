"""Gives both sides of a copy one register where that is possible, so that the copy can go.

The code is right to start with, and each step renames one value to a register that is free for as
long as the value lives. So nothing ever has to be spilled.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from bpfload.asm import opcodes as op
from bpfload.asm.insn import Insn
from bpfload.lang import flow
from bpfload.lang.flow import COPY, FRAME_POINTER, members

_REGISTERS = range(FRAME_POINTER)


class _Web:
    """The assignments and uses of a place that belong together. Sets of webs are bits, too."""

    def __init__(self, number: int, place: int) -> None:
        self.place, self.parts, self.rivals = place, 1 << number, 0
        self.is_fixed = False  # the calling convention says where it is
        self._joined = self

    @property
    def whole(self) -> _Web:
        web = self
        while web._joined is not web:
            web._joined = web._joined._joined
            web = web._joined
        return web

    def join(self, other: _Web) -> None:
        ours, theirs = self.whole, other.whole
        theirs._joined = ours
        ours.parts |= theirs.parts
        ours.rivals |= theirs.rivals
        ours.is_fixed |= theirs.is_fixed


def coalesced(insns: Sequence[Insn], arities: flow.Arities) -> list[Insn]:
    """There must be no instruction that is never reached, or whose result is never used."""
    webs = _Webs(insns, arities)
    for insn, (dst, src) in zip(insns, webs.operands, strict=True):
        if insn.opcode == COPY and dst and src:
            webs.unite(dst.whole, src.whole)
    renamed = []
    for insn, (dst, src) in zip(insns, webs.operands, strict=True):
        places = dst.whole.place if dst else insn.dst, src.whole.place if src else insn.src
        is_same = places == (insn.dst, insn.src)
        renamed.append(insn if is_same else insn._replace(dst=places[0], src=places[1]))
    return renamed


class _Webs:
    """Two webs are rivals if one is set while the other is live, and not as a copy of it."""

    def __init__(self, insns: Sequence[Insn], arities: flow.Arities) -> None:
        self._all: list[_Web] = []
        self._holders = defaultdict[int, int](int)  # the webs in each place
        self.operands: list[tuple[_Web | None, _Web | None]] = []  # those of dst and src
        effects = [flow.effect_of(insn, arities) for insn in insns]
        targets, (before, after) = flow.targets_of(insns), flow.liveness(insns, effects)
        meetings = {at: self._new(before[at]) for at in targets.values()}
        current = self._new(before[0], is_fixed=True)
        for at, insn in enumerate(insns):
            if at in meetings:
                if not at or flow.goes_on(insns[at - 1]):
                    _join(meetings[at], current)
                current = dict(meetings[at])
            self._follow(insn, effects[at], current, after[at])
            if at in targets:
                _join(meetings[targets[at]], current)

    def unite(self, one: _Web, other: _Web) -> None:
        fixed = {web.place for web in (one, other) if web.is_fixed}
        if one is other or one.rivals & other.parts or len(fixed) > 1:
            return
        own = sorted(web.place for web in (one, other) if web.place in _REGISTERS)
        rivals, choices = one.rivals | other.rivals, fixed or (*own, *_REGISTERS)
        place = next((each for each in choices if not rivals & self._holders[each]), None)
        if place is None:
            place = next((each for each in choices if self._vacate(each, rivals)), None)
        if place is not None:
            self._move(one, place)
            self._move(other, place)
            one.join(other)

    def _vacate(self, place: int, rivals: int) -> bool:
        """Move the rivals that are in a register to others, if all of them can go."""
        moves, blocking = [], rivals & self._holders[place]
        while blocking:
            web = self._all[blocking.bit_length() - 1].whole
            free = [r for r in _REGISTERS if r != place and not web.rivals & self._holders[r]]
            if web.is_fixed or not free:
                return False
            moves.append((web, free[0]))
            blocking &= ~web.parts
        for web, register in moves:
            self._move(web, register)
        return True

    def _move(self, web: _Web, place: int) -> None:
        self._holders[web.place] &= ~web.parts
        self._holders[place] |= web.parts
        web.place = place

    def _new(self, places: int, *, is_fixed: bool = False) -> dict[int, _Web]:
        found = {}
        for place in members(places):
            web = found[place] = _Web(len(self._all), place)
            web.is_fixed = is_fixed
            self._all.append(web)
            self._holders[place] |= web.parts
        return found

    def _follow(self, insn: Insn, effect: flow.Effect, current: dict[int, _Web], live: int) -> None:
        kind, (reads, sets, is_pure) = insn.opcode & op.CLASS_MASK, effect
        is_exchange = kind == op.STX and insn.imm == op.CMPXCHG
        implied = reads if insn.is_call or insn.is_exit else int(is_exchange)
        for place in members(implied):
            current[place].whole.is_fixed = True
        has_src = kind in (op.LDX, op.STX) or (kind not in (op.LD, op.ST) and insn.opcode & op.X)
        src = current[insn.src] if has_src and reads >> insn.src & 1 else None
        dst = current[insn.dst] if (reads & ~implied) >> insn.dst & 1 else None
        if kind in (op.LD, op.LDX) or (is_pure and insn.opcode & op.OPERATION_MASK == op.MOV):
            current |= self._new(sets)
            dst = current[insn.dst]
        elif insn.is_call:
            current |= self._new(sets, is_fixed=True)
        self.operands.append((dst, src))
        others = live & ~(reads if insn.opcode == COPY else 0)
        for place in members(sets):
            web = current[place].whole
            for rival in (current[each].whole for each in members(others & ~(1 << place))):
                web.rivals |= rival.parts
                rival.rivals |= web.parts


def _join(meeting: dict[int, _Web], arriving: dict[int, _Web]) -> None:
    for place, web in meeting.items():
        web.join(arriving[place])
