"""Bounds the verifier's work on a program, so that it never gives up on one that we accept."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from bpfload.asm import opcodes as op
from bpfload.asm.insn import Insn
from bpfload.formats.abi.helpers import Helper
from bpfload.lang.flow import goes_on, passes_of, targets_of

# The verifier stops after 1,000,000 instructions, or with 8,192 branches still to follow. A jump
# reaches 32,767 instructions, and a helper call may be replaced by several. In a loop, Linux 6.1
# and 6.12 keep a state only every 100 instructions, so each branch there costs up to about 130.
MOST_ON_ALL_PATHS, MOST_UNROLLED, MOST_BRANCHES, MOST_SLOTS = 100_000, 60_000, 6_000, 20_000
_DROP_COUNTER = 5  # slots, one of them a branch, which the planner puts behind each send


def fits_path_by_path(insns: Sequence[Insn]) -> bool:
    """Say whether it passes even if the verifier follows every path to its end."""
    if excess(insns):
        return False
    targets, work = targets_of(insns), [0] * (len(insns) + 1)
    passes_seen: Counter[int] = Counter()
    ends = {start: end for end, start in targets.items() if start <= end}
    at = len(insns) - 1
    while at >= 0:  # backwards, and through a loop once for each pass, from the last one
        target = targets.get(at, len(insns))
        if target <= at:  # it knows the counter, and so follows only one way
            work[at] = 1 + work[target if passes_seen[at] else at + 1]
            passes_seen[at] += 1
        else:
            work[at] = 1 + work[target] + (work[at + 1] if goes_on(insns[at]) else 0)
        if _sends(insns[at]):
            work[at] = 2 * work[at] + _DROP_COUNTER
        if work[at] > MOST_ON_ALL_PATHS:
            return False
        if at in ends and passes_seen[ends[at]] < insns[ends[at]].imm:
            at = ends[at]
        else:
            passes_seen.pop(ends.get(at, -1), None)
            at -= 1
    return True


def excess(insns: Sequence[Insn]) -> str | None:
    """Say which limit a program passes whose paths all look alike where they meet."""
    passes = passes_of(insns)
    is_branch = ((i.is_jump and i.opcode != op.JMP | op.JA) or _sends(i) for i in insns)
    slots = [insn.slots + _DROP_COUNTER * _sends(insn) for insn in insns]
    for count, most, what in (
        (sum(slots), MOST_SLOTS, "instructions"),
        (sum(passes), MOST_UNROLLED, "instructions with every pass of its loops"),
        (
            sum(n for n, counts in zip(passes, is_branch, strict=False) if counts),
            MOST_BRANCHES,
            "branches with every pass of its loops",
        ),
    ):
        if count > most:
            return f"it has {count} {what}, and the verifier can be trusted with {most}"
    return None


def _sends(insn: Insn) -> bool:
    return insn.is_call and insn.imm in (Helper.ringbuf_output, Helper.ringbuf_reserve)
