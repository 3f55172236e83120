"""Bounds the verifier's work on a program, so that it never gives up on one that we accept."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from bpfload.asm import opcodes as op
from bpfload.asm.insn import Insn
from bpfload.asm.refs import Label

# The verifier stops after 1,000,000 instructions, or with 8,192 branches still to follow. A jump
# reaches 32,767 instructions, and a helper call may be replaced by several.
MOST_ON_ALL_PATHS, MOST_UNROLLED, MOST_BRANCHES, MOST_SLOTS = 100_000, 60_000, 6_000, 20_000


def fits_path_by_path(insns: Sequence[Insn]) -> bool:
    """Say whether it passes even if the verifier follows every path to its end."""
    places, work = _places(insns), [0] * (len(insns) + 1)
    for index in reversed(range(len(insns))):
        insn = insns[index]
        goes_on = not insn.is_exit and insn.opcode != op.JMP | op.JA
        target = places[insn.ref] if isinstance(insn.ref, Label) else len(insns)
        if target <= index:
            return False
        work[index] = 1 + work[target] + (work[index + 1] if goes_on else 0)
    return work[0] <= MOST_ON_ALL_PATHS and excess(insns) is None


def excess(insns: Sequence[Insn]) -> str | None:
    """Say which limit a program passes whose paths all look alike where they meet."""
    places, changes = _places(insns), [1.0] * (len(insns) + 1)
    for index, insn in enumerate(insns):
        if isinstance(insn.ref, Label) and places[insn.ref] <= index:  # `counter < passes`
            changes[places[insn.ref]] *= insn.imm
            changes[index + 1] /= insn.imm
    passes = [round(n) for n in accumulate(changes, float.__mul__)]
    is_branch = (insn.is_jump and insn.opcode != op.JMP | op.JA for insn in insns)
    for count, most, what in (
        (sum(insn.slots for insn in insns), MOST_SLOTS, "instructions"),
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


def _places(insns: Sequence[Insn]) -> dict[Label, int]:
    return {label: index for index, insn in enumerate(insns) for label in insn.labels}
