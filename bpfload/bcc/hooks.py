"""What kind of program a bcc function is, from its hooks, its name or its context."""

from __future__ import annotations

import re
from collections.abc import Sequence

from bpfload.bcc import source as rewriting
from bpfload.errors import BpfError, UsageError
from bpfload.lang.definitions import parse_probe
from bpfload.lang.model import Probe
from bpfload.objects.sections import parse_section

# A function's name, and the section that means the same. The first match wins.
CONVENTIONS = (
    (r"kprobe__(?:__x64_|__arm64_)?sys_(\w+)", r"ksyscall/\1"),
    (r"kretprobe__(?:__x64_|__arm64_)?sys_(\w+)", r"kretsyscall/\1"),
    (r"(kprobe|kretprobe|raw_tracepoint|lsm)__(\w+)", r"\1/\2"),
    (r"tracepoint__(\w+?)__(\w+)", r"tracepoint/\1/\2"),
    (r"kfunc__(?!vmlinux__)([a-z]\w*?)__(\w+)", r"fentry/\1:\2"),
    (r"kretfunc__(?!vmlinux__)([a-z]\w*?)__(\w+)", r"fexit/\1:\2"),
    (r"kfunc__(?:vmlinux__)?(\w+)", r"fentry/\1"),
    (r"kretfunc__(?:vmlinux__)?(\w+)", r"fexit/\1"),
    (r"kmod_ret__(\w+)", r"fmod_ret/\1"),
    (r"bpf_iter__(\w+)", r"iter/\1"),
    (r"syscall__\w+", "ksyscall"),
)
_BY_CONTEXT = {"__sk_buff": "socket", "xdp_md": "xdp", "bpf_perf_event_data": "perf_event"}
# Only in functions so named does bcc look for the parameters behind the system call's wrapper.
_UNWRAPPING = ("syscall__", "kprobe____x64_sys_")
_WRAPPED_HOOK = r"ksyscall\b|kprobe/__(?:x64|arm64)_sys_\w+$"


def _is_definition(hook: str) -> bool:
    return bool(re.match(r"\s*(?:perf_bpf_probe:)?\w+\s*=", hook))


def fetching_probe(source: str, function: str, hooks: Sequence[str]) -> Probe | None:
    """The function's probe, if that has arguments for its parameters."""
    probes = [parse_probe(hook) if _is_definition(hook) else None for hook in hooks]
    fetching = [probe for probe in probes if probe and probe.args]
    if not fetching:
        return None
    if len(fetching) != len(hooks):
        raise UsageError(f"either all of {function}'s hooks must name arguments, or none")
    found = rewriting.definitions(source, function)
    if not found:
        raise UsageError(f"cannot find the definition of {function}", remedy="write it out in full")
    for probe in fetching:
        wanted = ["struct args *a"] if probe.args_struct else [f"long {a.name}" for a in probe.args]
        if any(len(definition.parameters) != 2 + len(wanted) for definition in found):
            raise UsageError(
                f"{function}'s parameters do not fit {probe}",
                "a probe passes ctx, an error code, and then its arguments",
                f"int {function}(struct pt_regs *ctx, int err, {', '.join(wanted)})",
            )
    return fetching[0]


def section_of(source: str, function: str, hooks: Sequence[str]) -> str:
    for hook in hooks:
        if _is_definition(hook):
            return "kprobe"
        if re.fullmatch(r"[\w*]+:[\w*]+", hook):
            return "tracepoint"
        if re.match(r"\.{0,2}/.*:", hook):
            return "uprobe"
        if match := re.match(r"([a-z_.]+)/", hook):
            try:
                parse_section(match[1])
            except BpfError:
                continue
            return match[1]
    for pattern, template in CONVENTIONS:
        if match := re.fullmatch(pattern, function):
            return match.expand(template)
    contexts = " ".join(
        p for d in rewriting.definitions(source, function) for p in d.parameters[:1]
    )
    return next((kind for struct, kind in _BY_CONTEXT.items() if struct in contexts), "kprobe")


def needs_unwrapping(source: str, function: str, hooks: Sequence[str]) -> bool:
    """Say whether bcc would take the wrapper's parameters for those of a system call."""
    places = hooks or [section_of(source, function, ())]
    wrapped = [bool(re.match(_WRAPPED_HOOK, place)) for place in places]
    seconds = [
        p for found in rewriting.definitions(source, function) for p in found.parameters[1:2]
    ]
    # One that asks for the wrapper's pt_regs gets just that.
    if not any(wrapped) or function.startswith(_UNWRAPPING) or all("pt_regs" in p for p in seconds):
        return False
    if not all(wrapped):
        cause = "a system call's parameters lie elsewhere than a function's"
        raise UsageError(
            f"{function} cannot serve all its hooks", cause, "a function for each kind"
        )
    return True
