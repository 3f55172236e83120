"""The hooks that only newer kernels have: refusing them by name, and the globs of fentry.multi."""

from __future__ import annotations

from collections import Counter
from fnmatch import fnmatchcase

from bpfload.errors import ResolveError, UnsupportedError
from bpfload.formats.abi.bpf import AttachType, ProgType
from bpfload.formats.btf.types import COMPOSITES, Kind, Type
from bpfload.objects.hooks import BtfHook, Point
from bpfload.objects.spec import BPF_F_SLEEPABLE, SectionKind
from bpfload.planner.kernel_types import NO_BTF
from bpfload.target import Target

# Each one's section name, and what serves on a kernel without it.
_NEWER: dict[AttachType | None, tuple[str, str]] = {
    AttachType.LSM_CGROUP: ("lsm_cgroup", "lsm"),
    AttachType.NETFILTER: ("netfilter", "tc"),
    AttachType.TRACE_UPROBE_SESSION: ("uprobe.session", "uprobe and uretprobe"),
    AttachType.TRACE_FSESSION: ("fsession", "fentry and fexit"),
    AttachType.TRACE_FENTRY_MULTI: ("fentry.multi", "kprobe.multi or fentry"),
    AttachType.TRACE_FEXIT_MULTI: ("fexit.multi", "kretprobe.multi or fexit"),
    AttachType.TRACE_FSESSION_MULTI: ("fsession.multi", "kprobe.session"),
}
_MOST_ARGUMENTS, _LARGEST_ARGUMENT = 12, 16  # that a trampoline passes on


def check_supported(kind: SectionKind, target: Target) -> None:
    """The kernel itself would only say EINVAL, or load the program and refuse the link."""
    if kind.attach_type in _NEWER and kind.attach_type and _lacks(target, kind.attach_type):
        name, other = _NEWER[kind.attach_type]
        cause = f"its BTF does not list BPF_{kind.attach_type.name}"
        remedy = f"a newer kernel, {other}, or --skip PROG"
        raise UnsupportedError(f"this kernel has no {name} programs", cause, remedy)
    is_tracepoint = kind.prog_type in (ProgType.TRACEPOINT, ProgType.RAW_TRACEPOINT)
    is_tracepoint |= kind.attach_type == AttachType.TRACE_RAW_TP
    sleeps = is_tracepoint and kind.flags & BPF_F_SLEEPABLE
    if sleeps and target.has("sleepable_tracepoints") is False:
        remedy = "a newer kernel, the section without .s, or --skip PROG"
        raise UnsupportedError("this kernel has no sleepable tracepoint programs", remedy=remedy)


def _lacks(target: Target, attach_type: AttachType) -> bool:
    known = (btf := target.hook_btf()) and btf.first("bpf_attach_type", Kind.ENUM)
    return bool(known and f"BPF_{attach_type.name}" not in dict(known.enumerators))


def matching_functions(hook: BtfHook, target: Target) -> list[Point]:
    """Those that fit the glob, and that a trampoline can serve."""
    what = f"cannot find {hook}"
    btf = target.module_btf(hook.module) if hook.module else target.hook_btf()
    if btf is None:
        cause = f"module {hook.module} is not loaded, or has no BTF" if hook.module else NO_BTF
        raise ResolveError(what, cause, "kprobe.multi")
    named = [found for found in btf.of_kind(Kind.FUNC) if fnmatchcase(found.name, hook.name)]
    hooked = frozenset(target.traceable_functions() or (found.name for found in named))
    uses = Counter(found.name for found in named)  # the kernel finds each by its name
    points: list[Point] = [
        hook._replace(name=found.name, type_id=found.id)
        for found in named
        if uses[found.name] == 1 and found.name in hooked and _fits_trampoline(found.target)
    ]
    if not points:
        cause = "a trampoline can hook none of the functions" if named else "no function matches"
        raise ResolveError(what, cause, "another glob, or MODULE:GLOB")
    return points


def _fits_trampoline(prototype: Type) -> bool:
    sizes = [parameter.type.size for parameter in prototype.parameters]  # 0 for "..."
    fit = len(sizes) <= _MOST_ARGUMENTS and all(0 < size <= _LARGEST_ARGUMENT for size in sizes)
    return fit and prototype.target.resolved.kind not in COMPOSITES
