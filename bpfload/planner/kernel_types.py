"""Looks names up in the BTF of the kernel and its modules."""

from __future__ import annotations

from collections.abc import Iterator

from bpfload.errors import ResolveError, suggest
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Kind, Type
from bpfload.objects.hooks import BtfHook
from bpfload.target import Target

NO_BTF = "this kernel has no BTF (CONFIG_DEBUG_INFO_BTF)"
# How the kernel names the type that stands for a hook.
_HOOK_TYPES = {
    "tp_btf": ("btf_trace_", Kind.TYPEDEF),
    "lsm": ("bpf_lsm_", Kind.FUNC),
    "lsm_cgroup": ("bpf_lsm_", Kind.FUNC),
    "iter": ("bpf_iter_", Kind.FUNC),
}


def module_tables(target: Target) -> Iterator[tuple[str, Btf]]:
    for module in target.modules():
        if btf := target.module_btf(module):
            yield module, btf


def find_in_kernel(
    target: Target, name: str, kind: Kind, module: str | None = None
) -> tuple[Type, str | None] | None:
    """The type, and the module that has it."""
    kernel = target.hook_btf()
    if kernel and module in (None, "vmlinux") and (found := kernel.find(name, kind)):
        return found[0], None
    for owner, btf in module_tables(target):
        if module in (None, owner) and (found := btf.find(name, kind)):
            return found[0], owner
    return None


def hook_type(hook: BtfHook, target: Target) -> tuple[int, str | None]:
    """The id that a program for this hook is loaded with, and the module that has it."""
    if hook.kind.endswith(".multi"):  # its link names the functions
        return 0, None if hook.module == "vmlinux" else hook.module
    prefix, kind = _HOOK_TYPES.get(hook.kind, ("", Kind.FUNC))
    if hook.program_id:
        btf = target.program_btf(hook.program_id)
        if btf and (function := btf.first(hook.name, Kind.FUNC)):
            return function.id, None
        owner = f"BPF program {hook.program_id}"
        if btf is None:
            raise ResolveError(f"cannot find {hook}", f"{owner} is not loaded, or has no BTF")
    elif hook.kind == "freplace":
        raise ResolveError(
            f"{hook} does not say which program to patch",
            remedy=f"--attach PROG=PROGRAM_ID:{hook.name}",
        )
    elif found := find_in_kernel(target, prefix + hook.name, kind, hook.module):
        return found[0].id, found[1]
    else:
        btf, owner = target.hook_btf(), "the kernel"
        if btf is None:
            raise ResolveError(f"cannot find {hook}", NO_BTF, "a kprobe or a tracepoint")
    raise ResolveError(
        f"cannot find {hook}",
        f"the BTF of {owner} has no {prefix}{hook.name}",
        suggest(hook.name, _similar(btf, prefix, hook.name, kind), "another hook, or --skip PROG"),
    )


def _similar(btf: Btf, prefix: str, name: str, kind: Kind) -> list[str]:
    """Names that share a beginning or an end with `name`; comparing all of them takes seconds."""
    parts = {prefix + name[: len(name) // 2], name[len(name) // 2 :]}
    names = {found for part in parts for found in btf.names_containing(part, limit=100)}
    return [n.removeprefix(prefix) for n in names if n.startswith(prefix) and btf.find(n, kind)]


def member_offset(btf: Btf, name: str) -> int | None:
    """The offset in bytes of a member such as "task_struct.pid"."""
    owner, member = name.split(".")
    found = (struct := btf.first(owner, Kind.STRUCT)) and struct.member(member)
    return found.bit_offset // 8 if found else None
