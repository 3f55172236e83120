"""The kernel's functions for each system call, at which the call can be hooked alone."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from bpfload.formats.abi import syscalls
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Kind
from bpfload.trace.rules import ABI_SLOTS
from bpfload.trace.tables import slots
from bpfload.tuples import NamedTuple

MOST_FUNCTIONS = 16  # each takes two programs, which are slow to load, to attach and to remove
_PREFIXES = {"x86_64": "__x64_", "i386": "__ia32_", "arm64": "__arm64_"}
_NEVER_RETURNING = ("exit", "exit_group")  # the kernel allows no fexit program there
# The function that asks seccomp, by age, and the low byte of its result when a call is not made.
_SECCOMP_REFUSALS = {"__seccomp_permit_syscall": 0, "__secure_computing": 0xFF}


class CallFunction(NamedTuple):
    name: str
    type_id: int
    returns: bool = True


class CallFunctions(NamedTuple):
    by_slot: Mapping[int, tuple[CallFunction, ...]] = {}  # without calls whose way is in doubt
    seccomp: CallFunction | None = None

    @property
    def seccomp_refusal(self) -> int:
        return _SECCOMP_REFUSALS[self.seccomp.name] if self.seccomp else 0

    def of(self, selected: Collection[int]) -> list[CallFunction]:
        """Those that every selected call passes. None, if some call has none or they are many."""
        if not all(slot in self.by_slot for slot in selected):
            return []
        found = {function for slot in selected for function in self.by_slot[slot]}
        return sorted(found) if len(found) <= MOST_FUNCTIONS else []


def call_functions(abis: tuple[str, ...], btf: Btf) -> CallFunctions:
    from bpfload.trace.descriptions import descriptions

    ids = {
        found.name: found.id
        for part in ("_sys_", "__sec")
        for name in btf.names_containing(part, 1 << 16)
        if (found := btf.first(name, Kind.FUNC))
    }
    seccomp = next((CallFunction(n, ids[n]) for n in _SECCOMP_REFUSALS if n in ids), None)
    if not seccomp and "__seccomp_filter" in ids:  # the calls that it refuses would go unseen
        return CallFunctions()

    def function_for(abi: str, call: str, entry: str) -> str | None:
        # A call without arguments has one function under every ABI's name, and BTF knows any one.
        signature = descriptions().signature(abi, call)
        is_shared = signature and not signature.arguments
        prefixes = ("__do_", *_PREFIXES.values()) if is_shared else [_PREFIXES[abi]]
        return next((prefix + entry for prefix in prefixes if prefix + entry in ids), None)

    by_slot: dict[int, tuple[CallFunction, ...]] = {}
    for slot, call in slots(abis):
        abi = abis[slot // ABI_SLOTS]
        entry = syscalls.entry_point(abi, call)
        if abi == "i386" and "__ia32_sys_read" not in ids:
            by_slot[slot] = ()  # this kernel runs no such calls
        elif entry and (name := function_for(abi, call, entry)):
            # Another release may have a 32-bit version of what ours shares with 64-bit calls.
            other = function_for(abi, call, f"compat_{entry}") if abi == "i386" else None
            returns = call not in _NEVER_RETURNING
            by_slot[slot] = tuple(CallFunction(n, ids[n], returns) for n in (name, other) if n)
    return CallFunctions(by_slot, seccomp)
