"""Which programs to load, where each goes, and which sit in a PROG_ARRAY."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from bpfload.errors import UsageError, suggest, within
from bpfload.formats.abi.arch import Arch
from bpfload.formats.abi.bpf import MapType
from bpfload.lang.model import Site
from bpfload.objects.hooks import Hook, Tracepoint
from bpfload.objects.sections import lacks_cgroup, parse_attach
from bpfload.objects.spec import MapSpec, ObjectSpec, ProgramSpec, SectionKind
from bpfload.planner.contents import named_map
from bpfload.planner.notes import Notes
from bpfload.planner.plan import HookAtSite, Options
from bpfload.tuples import NamedTuple

Slots = dict[tuple[str, int], str]
_AUGMENTER = re.compile(r"(sys_enter|sys_exit)_(\w+)")


class Placed(NamedTuple):
    """How a program is loaded for one hook, and that hook's site if the caller gave one."""

    kind: SectionKind
    site: Site | None = None


def tail_slots(
    spec: ObjectSpec, maps: Mapping[str, MapSpec], options: Options, arch: Arch, notes: Notes
) -> Slots:
    """perf's convention, then the object's initialisers, then the caller's: the last wins."""
    slots = _by_convention(spec, maps, arch, notes)
    for array in maps.values():
        if array.type == MapType.PROG_ARRAY:
            slots |= {(array.name, index): name for index, name in array.slots.items()}
    slots = {slot: name for slot, name in slots.items() if name not in options.skip}
    slots |= options.tail_calls
    for (array_name, index), name in slots.items():
        with within(f"{array_name}[{index}]={name}"):
            size = named_map(maps, array_name, MapType.PROG_ARRAY).max_entries
            _named(spec, name)
            if not 0 <= index < size:
                raise UsageError("the index is out of range", f"the array has {size} entries")
            if name in options.skip:
                raise UsageError(f"{name} is also to be skipped")
    return slots


def _by_convention(
    spec: ObjectSpec, maps: Mapping[str, MapSpec], arch: Arch, notes: Notes
) -> Slots:
    slots: Slots = {}
    for name, _, kind in spec.programs.values():
        hook = kind.hook
        if not (kind.tail_call_only and isinstance(hook, Tracepoint) and hook.group == "syscalls"):
            continue
        match = _AUGMENTER.fullmatch(hook.event)
        array = maps.get(f"syscalls_{match[1]}") if match else None
        if match and array and array.type == MapType.PROG_ARRAY:
            from bpfload.formats.abi import syscalls

            number = syscalls.number(arch, match[2])
            if number is None:
                notes.warn(f"{name} is not used: {arch.name} has no system call {match[2]}")
            else:
                slots[array.name, number] = name
    return slots


def selected(spec: ObjectSpec, options: Options, slots: Slots) -> list[ProgramSpec]:
    """`only` narrows what is attached; programs that others may tail-call stay unless skipped."""
    struct_ops = [name for name, found in spec.maps.items() if found.type == MapType.STRUCT_OPS]
    for name in (*options.only, *options.skip):
        if name not in struct_ops:
            _named(spec, name, struct_ops)
    for name in options.attach:
        _named(spec, name)
    called = set(slots.values())
    return [
        program
        for program in spec.programs.values()
        if program.name not in options.skip and (program.name in called or wanted(program, options))
    ]


def wanted(program: ProgramSpec, options: Options) -> bool:
    if program.name in options.only or program.name in options.attach:
        return True
    if program.kind.optional and not options.verify_only:
        return False
    return not options.only or (program.kind.tail_call_only and not options.verify_only)


def placements(program: ProgramSpec, options: Options) -> list[Placed]:
    """One for each hook. The caller's hooks replace the section's."""
    kind, hooks = program.kind, options.attach.get(program.name)
    if kind.refusal:
        raise kind.refusal
    if hooks and kind.tail_call_only:
        raise UsageError("a ! program is never attached", remedy="remove the ! from its section")
    if hooks:
        return [_placed(program, hook) for hook in hooks]
    is_attached = kind.hook and not kind.tail_call_only and wanted(program, options)
    return [Placed(kind)] if is_attached and not lacks_cgroup(kind) else []


def _placed(program: ProgramSpec, hook: str | Hook | HookAtSite) -> Placed:
    if isinstance(hook, str):
        return Placed(parse_attach(program, hook))
    if isinstance(hook, HookAtSite):
        return Placed(program.kind._replace(hook=hook.hook), hook.site)
    return Placed(program.kind._replace(hook=hook))


def _named(spec: ObjectSpec, name: str, others: Collection[str] = ()) -> ProgramSpec:
    if name not in spec.programs:
        remedy = suggest(name, [*spec.programs, *others])
        raise UsageError(f"there is no program {name!r}", remedy=remedy)
    return spec.programs[name]
