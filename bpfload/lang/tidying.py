"""Shortens a whole generated program, and leaves each instruction its reason and its line.

No step adds a path or lengthens one, so what bounds the verifier's work before does so afterwards.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from bpfload.asm import opcodes as op
from bpfload.asm.insn import Insn
from bpfload.asm.refs import Label
from bpfload.lang import flow
from bpfload.lang.coalescing import coalesced
from bpfload.lang.flow import COPY, FRAME_POINTER, GOTO

_LOAD, _STORE = (kind | op.MEM | op.SIZE_CODES[8] for kind in (op.LDX, op.STX))
_SET, _IF_EQUAL, _IF_NOT = op.ALU64 | op.MOV | op.K, op.JMP | op.JEQ, op.JMP | op.JNE
Constants = dict[int, int]  # what some places are known to hold


def tidied(insns: Sequence[Insn], arities: flow.Arities) -> tuple[Insn, ...]:
    code = _without_copies(_Shortcuts(list(_opened(insns))).code, arities)
    again = _Shortcuts(code)  # without the copies, more tests lie right where paths meet
    code = _without_copies(again.code, arities) if again.has_skipped else code
    return tuple(_closed(_with_one_label(_without_idle_jumps([*_rare_last(code)]))))


def _opened(insns: Sequence[Insn]) -> Iterator[Insn]:
    """Give every instruction its line, and make a move to or from the stack a plain copy."""
    line = None
    for insn in insns:
        line = insn.source or line
        if isinstance(insn, flow.StackMove):
            word = FRAME_POINTER - insn.offset // 8
            dst, src = (insn.dst, word) if insn.opcode == _LOAD else (word, insn.src)
            yield Insn(*insn)._replace(opcode=COPY, dst=dst, src=src, offset=0, source=line)
        else:
            yield insn._replace(source=line)


def _closed(insns: Sequence[Insn]) -> Iterator[Insn]:
    line = None
    for opcode, dst, src, offset, imm, ref, labels, source, why, part in insns:
        if dst > FRAME_POINTER:
            opcode, dst, offset = _STORE, FRAME_POINTER, 8 * (FRAME_POINTER - dst)
        elif src > FRAME_POINTER:
            opcode, src, offset = _LOAD, FRAME_POINTER, 8 * (FRAME_POINTER - src)
        start, line = None if source == line else source, source
        yield Insn(opcode, dst, src, offset, imm, ref, labels, start, why, part)


class _Shortcuts:
    """Leads each jump past the tests whose outcome it knows, and drops what is then not reached."""

    def __init__(self, insns: list[Insn]) -> None:
        self._insns, self._targets, self.has_skipped = [*insns], flow.targets_of(insns), False
        self._loops = {target for at, target in self._targets.items() if target <= at}
        self._arriving: dict[int, Constants] = {}
        self.code: list[Insn] = []
        known: Constants | None = {}
        for at in range(len(insns)):
            is_test = self._insns[at].opcode != GOTO
            if at in self._arriving and is_test and known and self._outcome(at, known) is not None:
                self._skip(
                    self._insns[at]._replace(labels=(), source=self.code[-1].source), at, known
                )
                known = None
            if at in self._arriving:
                known = _common(self._arriving[at], known)
            if known is not None:
                known = self._follow(at, {} if at in self._loops else known)

    def _skip(self, test: Insn, at: int, known: Constants) -> None:
        self.has_skipped |= test.opcode != GOTO
        why = test.why if test.opcode == GOTO else "skip a test whose outcome is known here"
        jump = test._replace(opcode=GOTO, dst=0, imm=0, why=why)
        self._jump(jump, self._targets[at] if self._outcome(at, known) else at + 1, known)

    def _follow(self, at: int, known: Constants) -> Constants | None:
        insn = self._insns[at]
        if at not in self._targets:
            self.code.append(insn)
            value = insn.imm if insn.opcode == _SET else None
            value = known.get(insn.src) if insn.opcode == COPY else value
            changed = flow.CLOBBERED if insn.is_call else flow.effect_of(insn, {}).sets
            known = {place: known[place] for place in known if not changed >> place & 1}
            if value is not None:
                known[insn.dst] = value
            return known if flow.goes_on(insn) else None
        if self._targets[at] <= at:
            self.code.append(insn)
            return known
        outcome, equal = self._outcome(at, known), {**known, insn.dst: insn.imm}
        if outcome is None:
            self._jump(insn, self._targets[at], equal if insn.opcode == _IF_EQUAL else known)
            return equal if insn.opcode == _IF_NOT else known
        self._skip(insn, at, known)
        return None

    def _outcome(self, at: int, known: Constants) -> bool | None:
        """Say whether a forward jump is surely taken, or surely not. A loop's start stays whole."""
        insn = self._insns[at]
        if self._targets.get(at, 0) <= at or at in self._loops:
            return None
        if insn.opcode in (_IF_EQUAL, _IF_NOT) and insn.dst in known:
            return (known[insn.dst] == insn.imm) == (insn.opcode == _IF_EQUAL)
        return True if insn.opcode == GOTO else None

    def _jump(self, jump: Insn, to: int, known: Constants) -> None:
        while (outcome := self._outcome(to, known)) is not None:
            to, self.has_skipped = self._targets[to] if outcome else to + 1, True
        if not self._insns[to].labels:
            self._insns[to] = self._insns[to]._replace(labels=(Label("next"),))
        is_same = jump.ref in self._insns[to].labels
        self.code.append(jump if is_same else jump._replace(ref=self._insns[to].labels[-1]))
        self._arriving[to] = _common(known, self._arriving.get(to))


def _common(ours: Constants, theirs: Constants | None) -> Constants:
    return ours if theirs is None else dict(ours.items() & theirs.items())


def _without_copies(insns: list[Insn], arities: flow.Arities) -> list[Insn]:
    code = coalesced(_without_waste(insns, arities), arities)
    idle = {at for at, insn in enumerate(code) if insn.opcode == COPY and insn.dst == insn.src}
    return _without(code, idle)


def _without_waste(insns: list[Insn], arities: flow.Arities) -> list[Insn]:
    """Drop what sets a place that nothing reads."""
    insns = _without_idle_jumps(insns)
    effects = [flow.effect_of(insn, arities) for insn in insns]
    _, live = flow.liveness(insns, effects)
    waste = {at for at, (_, sets, is_pure) in enumerate(effects) if is_pure and not sets & live[at]}
    return _without(insns, waste)


def _without_idle_jumps(insns: list[Insn]) -> list[Insn]:
    """Drop the jumps to what would come next anyway."""
    targets, idle = flow.targets_of(insns), set[int]()
    following = len(insns)  # the next instruction that stays
    for at in reversed(range(len(insns))):
        if at < targets.get(at, 0) <= following:
            idle.add(at)
        else:
            following = at
    return _without(insns, idle)


def _without(insns: list[Insn], dropped: Container[int]) -> list[Insn]:
    code, labels = [], tuple[Label, ...]()
    for at, insn in enumerate(insns):
        if at in dropped:
            labels += insn.labels
        else:
            code.append(insn._replace(labels=labels + insn.labels) if labels else insn)
            labels = ()
    return code


def _rare_last(insns: list[Insn]) -> Iterator[Insn]:
    """Move out of the way what seldom runs, if only jumps lead to it."""
    used, rare, is_rare = {insn.ref for insn in insns}, list[Insn](), False
    for previous, insn in zip([insns[0], *insns], insns, strict=False):
        if is_rare and (labels := [label for label in insn.labels if label in used]):
            is_rare = False
            if flow.goes_on(previous):
                why = "go on, now that it is counted"
                rare.append(Insn(GOTO, ref=labels[0], source=previous.source, why=why))
        is_rare = is_rare or (isinstance(insn, flow.RareStart) and not flow.goes_on(previous))
        if is_rare:
            rare.append(insn)
        else:
            yield insn
    yield from rare


def _with_one_label(insns: list[Insn]) -> list[Insn]:
    """Of the labels that are used at an instruction, the last one ends the largest construct."""
    used = {insn.ref for insn in insns}
    kept = [[label for label in insn.labels if label in used][-1:] for insn in insns]
    targets = flow.targets_of(insns)
    return [
        insn._replace(
            labels=tuple(kept[at]), ref=kept[targets[at]][0] if at in targets else insn.ref
        )
        if insn.labels or at in targets
        else insn
        for at, insn in enumerate(insns)
    ]
