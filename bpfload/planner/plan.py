"""A plan: everything decided, nothing yet asked of the kernel."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

from bpfload.asm import opcodes as op
from bpfload.asm.encoding import encode
from bpfload.asm.insn import Function, Insn, Part
from bpfload.asm.refs import KernelRef, MapRef, MapValueRef
from bpfload.errors import BpfError
from bpfload.formats.abi.bpf import AttachType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.lang.model import Site
from bpfload.objects.hooks import Hook, Point, Uprobe
from bpfload.objects.spec import MapSpec, ObjectSpec
from bpfload.target import Target
from bpfload.tuples import NamedTuple

# Who the guard lets in: marked processes, one cgroup, or (with no guard) everybody.
Scope = Literal["process", "cgroup", "all"]
# See calls/tables.py.
CALL_MAPS = tuple(
    f"bpfload.{name}"
    for name in ("watches", "pending", "callers", "kept", "shelf", "shelved", "frames")
)
# See python_walker.py.
PYTHON_MAPS = tuple(f"bpfload.py_{name}" for name in ("news", "known", "scratch", "layouts"))
PYTHON_NEWS, PYTHON_KNOWN = PYTHON_MAPS[:2]
METER = "bpfload.meter"  # see meter.py
UNTESTED = "bpfload.unknown"  # counts the hits whose section's condition was neither true nor false


class HookAtSite(NamedTuple):
    """A hook that the caller has resolved and checked, with the site by which the user knows it."""

    hook: Hook
    site: Site


class Options(NamedTuple):
    """The caller's choices. `bpfload.plan` documents each."""

    scope: Scope = "process"
    constants: Mapping[str, object] = {}
    only: Collection[str] = ()
    skip: Collection[str] = ()
    attach: Mapping[str, Collection[str | Hook | HookAtSite]] = {}
    tail_calls: Mapping[tuple[str, int], str] = {}
    map_sizes: Mapping[str, int] = {}
    terms: str = ""  # perf's "map:NAME.value[0]=1,..."
    multi: bool = True  # may sites that share a program share a multi link?
    may_sleep: bool = True  # may a uprobe's program become sleepable, to wait for pages?
    for_session: bool = True  # add the programs that a session needs? Never with verify_only
    fexit: bool = True  # may a program at a kernel function's return become an fexit one?
    attaching: bool = True  # otherwise debug info of another build is only warned about
    count_drops: bool = True  # count what finds no room in a ring? Never with verify_only
    follow_calls: bool = True  # see returns at exits, and ignore loops? Never with verify_only
    moves_probes: bool = True  # may a uprobe go to a cheaper instruction? See moves.py
    prefers_exits: bool = False  # even where the kernel's return probe would do no harm?
    in_shifts: bool = False  # may the session take some of the uprobes away? See shifts.py
    reports_unreturned: bool = True  # are the followed calls that have no return among the gaps?
    stacks: Literal["fp", "dwarf"] | None = None  # how user stacks are taken, beside helpers
    unguarding: str = "use --no-guard if the program filters for itself"  # advice, for a warning
    verify_only: bool = False  # programs need no place to attach, unless it decides their code
    # For a script: what its handlers' results are for, and where to look for their functions.
    results: Literal["unused", "hits", "values"] = "unused"
    sums: bool = False  # do its Histograms add up their values too?
    find_files: Callable[[], Sequence[str]] | None = None
    max_overhead: float | None = None  # percent of a CPU. Programs then get meters
    extensions: Sequence[Callable[[Any], None]] = ()  # each gets the DraftPlan, in this order


class PlannedProgram(NamedTuple):
    """One program to load. A user's function gives one for each distinct prologue."""

    name: str
    section: str
    prog_type: ProgType
    attach_type: AttachType | None  # a MULTI type asks for multi links
    flags: int
    functions: tuple[Function, ...]  # the entry first, with its guard and prologue
    insns: tuple[Insn, ...]  # the same, laid out: only fds are missing
    func_info: bytes = b""  # 8-byte records
    line_info: bytes = b""  # 16-byte records
    attach_btf_id: int = 0
    attach_module: str | None = None
    attach_program_id: int = 0
    member_index: int = 0  # of a struct_ops program: which member of its struct it is
    tail_call_only: bool = False
    is_internal: bool = False  # it is bpfload's own, and no function of the object
    probe: str = ""  # if it is metered: whose cost it adds to, and its slot in the meter
    slot: int = 0

    @property
    def kfunc_modules(self) -> list[str]:
        """The modules whose BTF fds make up fd_array, from index 1 on."""
        calls = (i.ref for i in self.insns if i.ref and isinstance(i.ref, KernelRef) and i.is_call)
        return list(dict.fromkeys(ref.module for ref in calls if ref.module))

    def without(self, part: Part) -> PlannedProgram:
        """That part's slots do nothing instead, so that all function and line info stays right."""
        nothing = Insn(op.JMP | op.JA)
        slots = ([nothing] * insn.slots if insn.part == part else [insn] for insn in self.insns)
        return self._replace(insns=tuple(insn for each in slots for insn in each))

    def asking_for_cookies(self) -> PlannedProgram:
        """The program with bpf_get_attach_cookie, in place of reading its sites' definitions."""
        insns = (
            insn._replace(imm=Helper.get_attach_cookie, part="body")
            if insn.part == "cookie" and insn.helper == Helper.get_current_task
            else insn
            for insn in self.insns
        )
        return self._replace(insns=tuple(insns)).without("cookie")

    def code(self, map_fd: Callable[[str], int], module_fd: Callable[[str], int]) -> bytes:
        """The bytes for the kernel, given the fd of each map and of each module's BTF."""

        def bind(insn: Insn) -> Insn:
            ref = insn.ref
            if isinstance(ref, MapRef):
                return insn._replace(src=op.PSEUDO_MAP_FD, imm=map_fd(ref.name))
            if isinstance(ref, MapValueRef):
                return insn._replace(
                    src=op.PSEUDO_MAP_VALUE, imm=ref.offset << 32 | map_fd(ref.map)
                )
            if isinstance(ref, KernelRef) and insn.is_call:
                slot = self.kfunc_modules.index(ref.module) + 1 if ref.module else 0
                return insn._replace(src=op.PSEUDO_KFUNC_CALL, imm=ref.btf_id or 0, offset=slot)
            if isinstance(ref, KernelRef):
                owner = module_fd(ref.module) if ref.module else 0
                return insn._replace(src=op.PSEUDO_BTF_ID, imm=owner << 32 | (ref.btf_id or 0))
            return insn

        return encode([bind(insn) if insn.ref else insn for insn in self.insns])


class Attachment(NamedTuple):
    program: int  # an index into Plan.programs
    point: Point
    site: Site | None = None  # for a probe definition, or a HookAtSite


class Plan(NamedTuple):
    spec: ObjectSpec
    target: Target
    scope: Scope
    maps: Mapping[str, MapSpec]  # final sizes and contents, with the guard's map if one is used
    programs: tuple[PlannedProgram, ...]
    attachments: tuple[Attachment, ...]
    btf: bytes = b""  # the object's, made fit for the kernel; type ids are unchanged
    tail_calls: Mapping[tuple[str, int], int] = {}  # (PROG_ARRAY, index) -> program
    entries: Mapping[str, Mapping[bytes, bytes]] = {}  # to store before anything is attached
    event_maps: Mapping[str, str] = {}  # perf's "map:NAME.event=EVENT"
    unattached: Mapping[str, str] = {}  # program -> how to name its hook
    followed: Mapping[int, str] = {}  # the functions whose calls are followed, by their table row
    failures: Mapping[str, BpfError] = {}  # with verify_only: programs that could not be planned
    warnings: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()  # what the target could not tell; such a plan may not load
    named_files: Collection[str] = ()  # those that hooks name; tail calls may lead to others
    binaries: Collection[str] = ()  # the user's names for them, which hold in any container
    lent_maps: Mapping[str, MapSpec] = {}  # those that their owner creates, and lends to the loader
    defines_uprobes: bool = False  # in tracefs, with a keeper; otherwise they are plain links
    semaphores: tuple[Uprobe, ...] = ()  # the USDT probes whose semaphores the session raises
    max_overhead: float | None = None
    replan: Callable[[Target], Plan] | None = None  # makes it anew, once a probed file has changed
