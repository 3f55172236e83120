"""A program on its way into a plan: its code and its points, as yet without a guard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bpfload.asm.insn import Function
from bpfload.objects.spec import ProgramSpec, SectionKind
from bpfload.planner.points import Located


class Draft(NamedTuple):
    program: ProgramSpec
    kind: SectionKind
    functions: Sequence[Function]  # the first one has its prologue
    points: list[Located]
    is_internal: bool = False  # these two are as in PlannedProgram
    function_slot: int = 0
