"""What the programs that serve a session have in common: the scope's trackers, and the keeper's.

They depend on the process that loads a plan, which may be in another pid namespace than the one
that made it. So their owners generate them when they start, and `explain` does the same.
"""

from __future__ import annotations

from typing import cast

from bpfload.asm.builder import R0, Listing
from bpfload.objects.hooks import BtfHook, Point
from bpfload.objects.spec import SectionKind
from bpfload.planner import guard
from bpfload.planner.kernel_types import hook_type
from bpfload.planner.plan import PlannedProgram
from bpfload.planner.program import finish
from bpfload.target import Target
from bpfload.tuples import NamedTuple


class SupportProgram(NamedTuple):
    program: PlannedProgram
    point: Point | None  # None for one that is test-run
    purpose: str


def support_program(
    name: str, purpose: str, target: Target, kind: SectionKind, a: Listing
) -> SupportProgram:
    code = a.function(name)
    program = finish(name, [code], kind.prog_type, kind.attach_type, section="bpfload's support")
    type_id = hook_type(kind.hook, target)[0] if isinstance(kind.hook, BtfHook) else 0
    program = program._replace(attach_btf_id=type_id, is_internal=True)
    return SupportProgram(program, cast("Point | None", kind.hook), purpose)


def returning(a: Listing, kind: SectionKind) -> Listing:
    a.mov(R0, guard.verdict(kind) or 0, why="a result that hides nothing from other tracers")
    a.exit(why="return to the kernel")
    return a
