"""Lets a session take some uprobes away while it runs, and miss no hit of the others.

The kernel removes the sites of a link only all together, and a link for each of hundreds would take
minutes to close. So a copy of each program is attached to the sites that stay, and one write to a
map then hands the work over to those copies.
"""

from __future__ import annotations

from bpfload.asm.builder import R0, U64, Listing
from bpfload.asm.refs import Label, MapValueRef
from bpfload.formats.abi.bpf import MapType
from bpfload.objects.spec import MapSpec
from bpfload.planner.drafts import DraftPlan
from bpfload.planner.plan import PlannedProgram
from bpfload.planner.points import in_user_code
from bpfload.planner.program import prepend

SHIFT = MapSpec("bpfload.shift", MapType.ARRAY, 4, 8, 1)
_NUMBER = MapValueRef(SHIFT.name)


def add_shifts(plan: DraftPlan) -> None:
    """An extension. The programs as planned have the first shift, whose number is 0."""
    plan.add_maps(SHIFT)
    for index, draft in enumerate(plan.drafts):
        if in_user_code(draft.points):
            entry, *callees = draft.functions
            plan.drafts[index] = draft._replace(functions=(prepend(entry, _if_on_duty()), *callees))


def in_shift(planned: PlannedProgram, number: int) -> PlannedProgram:
    """Give the copy that is on duty while the map holds this number."""
    insns = list(planned.insns)
    for index in (index + 2 for index, insn in enumerate(planned.insns) if insn.ref == _NUMBER):
        insns[index] = insns[index]._replace(imm=number)
    return planned._replace(insns=tuple(insns))


def _if_on_duty() -> Listing:
    a, on_duty = Listing("guard"), Label("on_duty")
    a.load_wide(R0, _NUMBER, why="the number of the shift that is on duty")
    a.load(U64, R0, R0[0], why="read that number")
    a.jeq(R0, 0, on_duty, why="is this copy of the program in that shift?")
    a.mov(R0, 0, why="another copy handles this hit")
    a.exit(why="off duty")
    a.place(on_duty)
    return a
