"""A plan in the making, which extensions may change before it is finished.

An extension is a function that takes the DraftPlan. It wraps programs by replacing their drafts,
and adds programs and maps of its own. The planner then guards, numbers and lays out them all.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from bpfload.asm.insn import Function
from bpfload.formats.btf.writer import BtfWriter
from bpfload.lang.model import Site
from bpfload.objects.hooks import Point, Uprobe
from bpfload.objects.spec import MapSpec, ObjectSpec, ProgramSpec, SectionKind
from bpfload.planner.kernel_btf import kernel_btf
from bpfload.planner.notes import Notes
from bpfload.planner.plan import Options
from bpfload.target import Target
from bpfload.tuples import NamedTuple


class Draft(NamedTuple):
    """A program on its way into a plan: its code and its points, as yet without a guard."""

    program: ProgramSpec
    kind: SectionKind  # how it is loaded, which may differ from what its section says
    functions: Sequence[Function]  # the first one has its prologue
    points: list[tuple[Point, Site | None]]
    is_internal: bool = False  # it is bpfload's own, and no function of the object
    is_guarded: bool = True  # does it get the scope's guard, if its kind can have one?
    slots: Sequence[tuple[str, int]] = ()  # the entries of PROG_ARRAYs that hold it
    probe: str = ""  # as in PlannedProgram
    slot: int = 0


def own_draft(
    function: Function,
    purpose: str,
    kind: SectionKind,
    points: list[tuple[Point, Site | None]],
    *callees: Function,
) -> Draft:
    """A program of bpfload's own. `explain` shows `purpose` in place of a section."""
    program = ProgramSpec(function.name, purpose, kind)
    return Draft(program, kind, (function, *callees), points, is_internal=True)


class DraftPlan:
    """What has been decided so far. The attributes that Plan has too go into it as they are."""

    def __init__(self, spec: ObjectSpec, target: Target, options: Options) -> None:
        self.spec, self.target, self.options = spec, target, options
        self.drafts: list[Draft] = []  # at one address, programs run in this order
        self.maps: dict[str, MapSpec] = {}
        self.entries: dict[str, Mapping[bytes, bytes]] = {}
        self.event_maps: dict[str, str] = {}
        self.lent_maps: dict[str, MapSpec] = {}
        self.defines_uprobes = False
        self.semaphores: list[Uprobe] = []
        self.followed: dict[int, str] = {}
        self.btf: BtfWriter | None = kernel_btf(spec)
        self.notes = Notes()

    def add_maps(self, *specs: MapSpec) -> None:
        self.maps |= {spec.name: spec for spec in specs}

    def wrap(self, wrapper: Callable[[Draft], Draft]) -> None:
        """Replace each of the object's programs by what `wrapper` makes of it."""
        self.drafts = [draft if draft.is_internal else wrapper(draft) for draft in self.drafts]
