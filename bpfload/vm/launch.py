"""Sets the interpreter up for a plan: its maps, its tail calls, and a context for each program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bpfload.asm.printer import renumber_labels
from bpfload.errors import UsageError, suggest
from bpfload.formats.abi.bpf import MapType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.formats.btf.types import COMPOSITES, Type
from bpfload.formats.tracepoints import SYSTEM_CALL_GROUPS
from bpfload.lang.model import Probe, ProbeEvent, Site
from bpfload.objects.hooks import Kprobe, Ksyscall, Tracepoint, Uprobe, UprobeByName
from bpfload.objects.spec import MapSpec, ObjectSpec, ProgramSpec, SectionKind
from bpfload.planner import planner
from bpfload.planner.plan import Options, Plan, PlannedProgram
from bpfload.planner.selection import placements
from bpfload.target import Target
from bpfload.vm import contexts
from bpfload.vm.helpers import Helpers
from bpfload.vm.machine import MASK, LinkedCode, Machine
from bpfload.vm.memory import Fault

# The verifier lets these follow kernel pointers with plain loads.
_TYPED = (ProgType.TRACING, ProgType.LSM, ProgType.EXT, ProgType.STRUCT_OPS)
_READ_ONLY = (
    *_TYPED, ProgType.KPROBE, ProgType.TRACEPOINT, ProgType.RAW_TRACEPOINT, ProgType.PERF_EVENT
)  # fmt: skip
_PACKET = 0x0800_0000  # a context has only 32 bits for its address


def choose(spec: ObjectSpec, name: str | None) -> ProgramSpec:
    """The program of that name, or else the only one that is not a tail call's target."""
    entries = [p for p in spec.programs.values() if not p.kind.tail_call_only]
    if name is None and len(entries) == 1:
        return entries[0]
    if name is None or name not in spec.programs:
        what = f"{spec.path} has no program {name!r}" if name else "name the program to run"
        raise UsageError(what, remedy=suggest(name or "", spec.programs))
    return spec.programs[name]


def for_interpreter(options: Options) -> Options:
    return options._replace(
        scope="all",
        attaching=False,
        count_drops=False,
        fexit=False,
        follow_calls=False,
        for_session=False,
    )


class Launcher:
    """Holds every program bare. A probe's place is looked up only if its prologue is asked for."""

    def __init__(self, spec: ObjectSpec, target: Target, options: Options) -> None:
        if target.btf() is None and not target.debug_file() and not spec.script:
            target = Target(target.arch, btf=spec.btf)  # so CO-RE leaves each member where it is
        self._options = for_interpreter(options)
        self.spec = spec = planner.compiled(spec, target, self._options)
        self.target = target
        self.plan = plan = planner.plan(_unhooked(spec), target, self._options._replace(attach={}))
        self.helpers = Helpers(target)
        self.machine = Machine(self.helpers.table(), plan.maps)
        self._plans: dict[str, Plan] = {}
        self._codes: dict[int, LinkedCode] = {}  # by the id of a program that a plan keeps alive
        for slot, index in plan.tail_calls.items():
            self.machine.tail_calls[slot] = self._code(plan.programs[index])
        for name, entries in plan.entries.items():
            for key, value in entries.items():
                self.machine.maps[name].update(key, value)

    def kind(self, name: str) -> SectionKind:
        """With the hook that the options give it, or else its section's."""
        program = self.spec.programs[name]
        if self.spec.script:  # it was compiled with the options' hooks
            return program.kind
        return next((kind for kind, _ in placements(program, self._options)), program.kind)

    def bare(self, name: str) -> PlannedProgram:
        return next(program for program in self.plan.programs if program.name == name)

    def sites(self, name: str) -> list[tuple[Site, PlannedProgram]]:
        if name not in self._plans:
            attach = {name: self._options.attach[name]} if name in self._options.attach else {}
            options = self._options._replace(only=[name], attach=attach, multi=False)
            self._plans[name] = planner.plan(self.spec, self.target, options)
        plan = self._plans[name]
        found = [(a.site, plan.programs[a.program]) for a in plan.attachments if a.site]
        found.sort(key=lambda pair: pair[0].address)
        return [(site, program) for site, program in found if program.name == name]

    def runnable(self, name: str, site: int = 0) -> PlannedProgram:
        """A probe with the prologue of one of its sites; any other program as it is."""
        kind = self.kind(name)
        if kind.tail_call_only or not isinstance(kind.hook, Probe):
            return self.bare(name)
        sites = self.sites(name)
        if not 0 <= site < len(sites):
            remedy = f"a number from 0 to {len(sites) - 1}"
            raise UsageError(f"{name} has no site {site}", remedy=remedy)
        return sites[site][1]

    def event_type(self, map_name: str) -> Type | None:
        spec = self.plan.maps[map_name]
        is_perf = spec.type == MapType.PERF_EVENT_ARRAY
        # A perf event array's values are fds, unless it declares a struct.
        known = spec.value_type and (not is_perf or spec.value_type.resolved.kind in COMPOSITES)
        return spec.value_type if known else None

    def put(self, data: bytes, at: int | None = None) -> int:
        """Make up memory of the traced code."""
        memory = self.machine.memory
        region = memory.allocate("", data) if at is None else memory.place("", at, data)
        region.writable = False
        return region.start

    def registers(self, values: Mapping[str, int]) -> bytes:
        return contexts.pt_regs(self.target.arch, values)

    def context(self, name: str, arguments: Sequence[int]) -> bytes:
        """The context in which the kernel would pass `arguments` to this program."""
        program, arch = self.spec.programs[name], self.target.arch
        kind = self.kind(name)
        is_return = _is_return(kind) if kind.hook else "retprobe" in program.section
        registers = (arch.result,) if is_return else arch.arguments
        limit = len(registers) if kind.prog_type == ProgType.KPROBE else contexts.MAX_WORDS
        if len(arguments) > limit:
            raise UsageError(f"{name} can take {limit} arguments, not {len(arguments)}")
        if isinstance(kind.hook, Ksyscall) and not is_return:
            arguments = [self.put(contexts.syscall_pt_regs(arch, arguments))]
        if kind.prog_type == ProgType.KPROBE:
            return self.registers(dict(zip(registers, arguments, strict=False)))
        if kind.prog_type != ProgType.TRACEPOINT:
            return contexts.words(arguments)
        if arguments and not _is_system_call(kind):
            cause = "only a system call's tracepoint has a plain list of them"
            raise UsageError(f"cannot pass arguments to {name}", cause, "give it a context")
        return contexts.words(arguments, contexts.SYSCALL_HEADER)

    def start(
        self,
        program: PlannedProgram,
        context: bytes,
        arguments: Sequence[int] = (),
        packet: bytes | None = None,
    ) -> None:
        """`arguments` go in r2 and up."""
        machine, kind = self.machine, self.spec.programs[program.name].kind
        self.helpers.reserved.clear()
        machine.memory.free_retired()
        machine.packet = packet or b""
        if packet is not None:
            data = machine.memory.place("packet", _PACKET, packet)
            machine.memory.free_later(data)
            make = contexts.xdp_md if kind.prog_type == ProgType.XDP else contexts.sk_buff
            context = context or make(data)
        region = machine.memory.allocate("ctx", context)
        machine.memory.free_later(region)
        region.writable = kind.prog_type not in _READ_ONLY
        machine.memory.typed = kind.prog_type in _TYPED or any(
            insn.is_call and insn.imm == Helper.get_current_task_btf for insn in program.insns
        )
        words = [value & MASK for value in arguments]
        machine.start(self._code(program), region.start, *words)

    def finish(self) -> None:
        """Check a run that has ended, as the verifier would."""
        for ring, _ in self.helpers.reserved.values():
            what = f"a record of {ring.spec.name} is still reserved at the end"
            raise Fault(what, remedy="bpf_ringbuf_submit or bpf_ringbuf_discard on every path")

    def lend(self, name: str, data: bytes) -> int:
        """Memory that the program may use directly."""
        return self.machine.memory.allocate(name, data).start

    def _code(self, program: PlannedProgram) -> LinkedCode:
        if id(program) not in self._codes:
            self._codes[id(program)] = LinkedCode(program.name, renumber_labels(program.insns))
        return self._codes[id(program)]


def _is_return(kind: SectionKind) -> bool:
    if isinstance(kind.hook, Probe):
        return kind.hook.point.is_return
    return isinstance(kind.hook, Kprobe | Ksyscall | Uprobe | UprobeByName) and kind.hook.is_return


def _is_system_call(kind: SectionKind) -> bool:
    named = kind.hook.point.event if isinstance(kind.hook, Probe) else kind.hook
    return isinstance(named, Tracepoint | ProbeEvent) and named.group in SYSTEM_CALL_GROUPS


def _unhooked(spec: ObjectSpec) -> ObjectSpec:
    def unhook(kind: SectionKind) -> SectionKind:
        if kind.tail_call_only and kind.prog_type == ProgType.TRACEPOINT:
            return kind  # its hook may decide its slot in a PROG_ARRAY
        return SectionKind(ProgType.RAW_TRACEPOINT if kind.prog_type in _TYPED else kind.prog_type)

    def as_data(found: MapSpec) -> MapSpec:
        """Of an arena or a struct_ops, the interpreter has only the variables."""
        if found.type not in (MapType.ARENA, MapType.STRUCT_OPS):
            return found
        return MapSpec(found.name, MapType.ARRAY, 4, len(found.data or b""), 1, data=found.data)

    maps = {name: as_data(found) for name, found in spec.maps.items()}
    programs = {name: p._replace(kind=unhook(p.kind)) for name, p in spec.programs.items()}
    return spec._replace(programs=programs, maps=maps, variants={})
