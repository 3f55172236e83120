"""Chooses an object's struct_ops, and fits each to the kernel's struct of that name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from bpfload.asm.insn import Function
from bpfload.errors import BpfError, RelocationError, UnsupportedError, UsageError, suggest, within
from bpfload.formats.abi.bpf import MapType, ProgType
from bpfload.formats.abi.flags import BPF_F_LINK
from bpfload.formats.btf.compare import essential, same_kind
from bpfload.formats.btf.types import BtfMember, Kind, Type
from bpfload.objects.hooks import OpsMember
from bpfload.objects.spec import KernelValue, MapSpec, ProgramSpec
from bpfload.objects.struct_ops import declared_type
from bpfload.planner import selection
from bpfload.planner.contents import named_map
from bpfload.planner.drafts import Draft, DraftPlan
from bpfload.planner.kernel_types import find_in_kernel
from bpfload.planner.plan import Scope

_Functions = dict[str, str]  # member -> program
# Registering one of these changes nothing until a socket or an interface picks it.
_ASKED_FOR_BY_NAME = ("tcp_congestion_ops", "Qdisc_ops")
_PROVIDERS = {
    "sched_ext_ops": "Linux 6.12 or later, with CONFIG_SCHED_CLASS_EXT",
    "hid_bpf_ops": "Linux 6.11 or later, with CONFIG_HID_BPF",
    "Qdisc_ops": "Linux 6.16 or later, with CONFIG_NET_SCH_BPF",
}


class StructOps:
    """It puts the plan's struct_ops maps in their final form, and leaves out those not chosen."""

    def __init__(self, plan: DraftPlan) -> None:
        self._plan, self._spec, self._options = plan, plan.spec, plan.options
        self._programs = {
            name: program
            for name, program in plan.spec.programs.items()
            if program.kind.prog_type == ProgType.STRUCT_OPS
        }
        self._hooks: dict[str, list[OpsMember]] = defaultdict(list)  # by program
        self.failures: dict[str, BpfError] = {}  # with verify_only, by program
        self.is_foreign = False  # is one of them for a part that this kernel lacks?
        maps = [spec for spec in plan.maps.values() if spec.type == MapType.STRUCT_OPS]
        functions = self._functions(maps)
        for spec in maps:
            del plan.maps[spec.name]
            if self._is_chosen(spec):
                self._add(spec, functions[spec.name])

    def chosen(
        self, selected: Iterable[ProgramSpec], tail_called: Iterable[str]
    ) -> list[ProgramSpec]:
        """A program that belongs to a struct_ops is loaded if that is, whatever its own marks."""
        names = {p.name for p in selected if not (p.name in self._programs and p.kind.hook)}
        names = names.union(tail_called) - self.failures.keys() | self._hooks.keys()
        return [program for name, program in self._spec.programs.items() if name in names]

    def drafts(
        self, program: ProgramSpec, functions: Sequence[Function], slots: Sequence[tuple[str, int]]
    ) -> list[Draft]:
        """The verifier checks a program against one member, so it is loaded once for each."""
        if program.name not in self._hooks:
            remedy = f"--attach {program.name}=MAP.MEMBER, or --skip {program.name}"
            raise UsageError("it is a member of no struct_ops that is loaded", remedy=remedy)
        drafts: dict[object, Draft] = {}
        for hook in self._hooks[program.name]:
            draft = Draft(
                program, program.kind._replace(hook=hook), functions, [], is_guarded=False
            )
            key = (hook.type_id, hook.module, hook.member)
            drafts.setdefault(key, draft).points.append((hook, None))
        first, *others = drafts.values()
        return [first._replace(slots=slots), *others]

    def _functions(self, maps: Iterable[MapSpec]) -> dict[str, _Functions]:
        """The object's choice for each member, and then the caller's."""
        options, functions = self._options, dict[str, _Functions]()
        for spec in maps:
            members = declared_type(spec).members
            functions[spec.name] = {
                members[index].name: name
                for index, name in spec.slots.items()
                if name not in options.skip and name not in options.attach
            }
        # Those that the caller has placed come last, and so win.
        for name in sorted(self._programs, key=options.attach.__contains__):
            hooks = [] if name in options.skip else self._named_members(name)
            for hook in hooks:
                functions[hook.map][hook.member] = name
            if hooks and name in options.only and not any(h.map in options.only for h in hooks):
                cause = "the programs of a struct_ops are registered together"
                raise UsageError(f"cannot attach only {name}", cause, f"--only {hooks[0].map}")
        return functions

    def _named_members(self, name: str) -> list[OpsMember]:
        program = self._programs[name]
        hooks = [program.kind.hook]
        if name in self._options.attach:
            hooks = [placed.kind.hook for placed in selection.placements(program, self._options)]
        found = [hook for hook in hooks if isinstance(hook, OpsMember)]
        for hook in found:
            declared = declared_type(named_map(self._spec.maps, hook.map, MapType.STRUCT_OPS))
            known = [member.name for member in declared.members if _is_function(member)]
            if hook.member not in known:
                what = f"{declared} has no function {hook.member!r}"
                raise UsageError(what, remedy=suggest(hook.member, known))
        return found

    def _is_chosen(self, spec: MapSpec) -> bool:
        options = self._options
        if spec.name in options.skip:
            return False
        placed = (self._named_members(name) for name in options.attach if name in self._programs)
        if spec.name in options.only or any(h.map == spec.name for hs in placed for h in hs):
            return True
        return not options.only and (options.verify_only or not spec.optional)

    def _add(self, spec: MapSpec, functions: _Functions) -> None:
        try:
            with within(f"struct_ops {spec.name}"):
                self._plan.maps[spec.name], hooks = self._fitted(spec, functions)
        except BpfError as error:
            programs = self._programs.keys() & functions.values()
            if not (self._options.verify_only and programs):
                raise
            self.failures |= dict.fromkeys(programs, error)
        else:
            for hook in hooks:
                self._hooks[functions[hook.member]].append(hook)

    def _fitted(self, spec: MapSpec, functions: _Functions) -> tuple[MapSpec, list[OpsMember]]:
        target, ours = self._plan.target, declared_type(spec)
        for member, name in functions.items():
            if name not in self._programs:
                remedy = f'put SEC("struct_ops") in front of a function {name}'
                raise UsageError(f"its {member} is {name}, which is no such program", remedy=remedy)
        name = essential(ours.name)
        found = find_in_kernel(target, f"bpf_struct_ops_{name}", Kind.STRUCT)
        # The map's value has the kernel's own fields, and then the struct.
        holder = found and found[0].member("data")
        if not (found and holder):
            if self._options.verify_only:
                raise _absent(spec)
            self.is_foreign = True
            self._plan.notes.assume(f"a kernel with the struct_ops {name}, which this one lacks")
            return spec, [OpsMember(spec.name, member) for member in functions]
        (whole, module), theirs, start = found, holder.type.resolved, holder.bit_offset // 8
        hooks = []
        for member, program in functions.items():
            index = _function_index(theirs, member, program)
            offset = start + theirs.members[index].bit_offset // 8
            hooks.append(OpsMember(spec.name, member, offset, theirs.id, module, index))
        data = (bytes(start) + _converted(spec, theirs)).ljust(whole.size, b"\0")
        # Without a link it would outlive its owner, so it gets one whatever its section says.
        has_links = find_in_kernel(target, "bpf_struct_ops_link", Kind.STRUCT, "vmlinux")
        fitted = spec._replace(
            value_size=whole.size,
            flags=BPF_F_LINK if has_links else 0,
            kernel_value=KernelValue(whole, module, data),
        )
        return fitted, hooks


def check_loadable(spec: MapSpec, scope: Scope) -> None:
    """Refuse a struct_ops that could be planned and explained, but is not to be loaded."""
    if not spec.kernel_value:
        raise _absent(spec)
    if scope != "all" and essential(declared_type(spec).name) not in _ASKED_FOR_BY_NAME:
        raise UsageError(
            f"struct_ops {spec.name} cannot be limited to one process",
            "it changes what the kernel does for all of them",
            "-a or --no-guard (system_wide=True)",
        )


def _absent(spec: MapSpec) -> UnsupportedError:
    name = essential(declared_type(spec).name)
    return UnsupportedError(
        f"this kernel has no struct_ops of type {name}",
        f"neither its BTF nor that of a loaded module has bpf_struct_ops_{name}",
        _PROVIDERS.get(name, "modprobe for the module that has it") + f"; or --skip {spec.name}",
    )


def _is_function(member: BtfMember) -> bool:
    pointer = member.type.resolved
    return pointer.kind == Kind.PTR and pointer.target.resolved.kind == Kind.FUNC_PROTO


def _function_index(theirs: Type, member: str, program: str) -> int:
    known = {m.name: index for index, m in enumerate(theirs.members) if _is_function(m)}
    if member not in known:
        what = f"this kernel's {theirs} has no function {member}"
        raise RelocationError(what, remedy=f"--skip {program}")
    return known[member]


def _converted(spec: MapSpec, theirs: Type) -> bytes:
    """The data members, where the kernel has them. One that is zero need not exist there."""
    data, value = spec.data or b"", bytearray(theirs.size)
    counterparts: Mapping[str, BtfMember] = {m.name: m for m in theirs.members if m.name}
    for ours in declared_type(spec).members:
        start, size = ours.bit_offset // 8, ours.type.size
        mask = (1 << (ours.bit_size or 8 * size)) - 1 << ours.bit_offset % 8
        if not int.from_bytes(data[start : start + size + 1], "little") & mask:
            continue
        other = counterparts.get(ours.name)
        if cause := _mismatch(ours, other, theirs):
            what = f"cannot set its {ours.name or 'anonymous member'}"
            raise RelocationError(what, cause, "leave it zero, or declare it as the kernel does")
        assert other
        at = other.bit_offset // 8
        value[at : at + size] = data[start : start + size]
    return bytes(value)


def _mismatch(ours: BtfMember, other: BtfMember | None, theirs: Type) -> str:
    if other is None:
        return f"this kernel's {theirs} has no such member"
    if ours.bit_size or other.bit_size:
        return "it is a bitfield"
    if ours.type.size != other.type.size or not same_kind(ours.type.resolved, other.type.resolved):
        return f"it is {other.type} in this kernel, and {ours.type} in the object"
    return ""
