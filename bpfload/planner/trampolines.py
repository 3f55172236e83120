"""Decides whether a BPF trampoline, and so fentry or fexit, can stand for a kernel probe."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import count
from typing import Any

from bpfload.formats.btf.types import COMPOSITES, ENUMS, Kind, Type
from bpfload.formats.kallsyms import Kallsyms, KernelSymbol
from bpfload.lang import ir
from bpfload.objects.hooks import BtfHook, Kprobe
from bpfload.planner.context import Read
from bpfload.target import Target
from bpfload.tuples import NamedTuple

# Trampolines, helpers and maps call these. The kernel holds back a kprobe's program there, but an
# fexit one would count our own calls, take a lock twice, or recurse until the stack overflows.
_USED_BY_BPF = re.compile(
    r"_*(raw_(spin|res_spin|read|write)_|(native_|pv_|resilient_)?queued_|rcu_read_|preempt_"
    r"|migrate_(en|dis)able|bpf_(?!check$|prog_load$)|htab_|trie_|pcpu_freelist_|irq_work_"
    r"|lookup_(nulls_)?elem_raw|switch_to$)|.*_nofault"
)
# The kernel cannot free a trampoline that a call has entered and never left.
_NEVER_RETURNS = re.compile(
    r"do_(group_)?exit|.*_sys_exit(_group)?|.*kthread_(complete_and_)?exit|(make|do)_task_dead"
)
_WORDS = (Kind.INT, Kind.PTR, *ENUMS)
# The first releases whose trampolines pass a small struct by value.
_STRUCTS_SINCE = {"x86_64": 0x060100, "arm64": 0x060500}


class Trampoline(NamedTuple):
    hook: BtfHook
    # For each register that the verifier lets a program read, from its offset in pt_regs to ctx's.
    offsets: Mapping[int, int]
    narrow: Mapping[str, int]  # the registers of which it saves only so many bits


class NoTrampoline(NamedTuple):
    reason: str


_NOT_FIRST = NoTrampoline("the probe is not at the function's first instruction")


class Trampolines:
    def __init__(self, target: Target) -> None:
        self.target = target

    def at(
        self, point: Kprobe, values: Any, reads: Iterable[Read] = ()
    ) -> Trampoline | NoTrampoline:
        """`values` are the probe's trees of the IR, and `reads` its program's parts of pt_regs."""
        found = self._named(point)
        if isinstance(found, NoTrampoline):
            return found
        used = _bits_used(values)
        taken = {at & -8 for read in reads for at in range(read.offset, read.offset + read.size)}
        taken |= {self.target.arch.pt_regs[name] for name in used}
        names = {offset: f"%{name}" for name, offset in self.target.arch.pt_regs.items()}
        if lacking := [names.get(at, "that") for at in taken - found.offsets.keys()]:
            return NoTrampoline(f"{found.hook.kind} cannot read {min(lacking)}")
        if cut := [name for name, bits in used.items() if bits > found.narrow.get(name, 64)]:
            return NoTrampoline(f"{found.hook.kind} has only a part of %{min(cut)}")
        return found

    def _named(self, point: Kprobe) -> Trampoline | NoTrampoline:
        if point.offset:
            return _NOT_FIRST
        kind = "fexit" if point.is_return else "fentry"
        if self.target.fexit_frames() is None or (kallsyms := self.target.kallsyms()) is None:
            return NoTrampoline(f"the kernel refuses {kind} programs, or only root may try one")
        module, _, name = point.symbol.rpartition(":")
        if "." in name:
            return NoTrampoline("it is a clone, which BTF does not describe")
        symbols = [symbol for symbol in kallsyms.named(name) if symbol.is_code]
        if len(symbols) != 1 or module not in ("", symbols[0].module):
            return NoTrampoline(f"{kind} goes by name, and several functions have that one")
        if point.address not in (0, symbols[0].address):
            return _NOT_FIRST
        if _USED_BY_BPF.match(name):
            return NoTrampoline("BPF programs call it themselves")
        if point.is_return and _NEVER_RETURNS.fullmatch(name):
            return NoTrampoline("it never returns")
        return self._described(symbols[0], kallsyms, point.is_return)

    def _described(
        self, symbol: KernelSymbol, kallsyms: Kallsyms, is_return: bool
    ) -> Trampoline | NoTrampoline:
        target, names = self.target, [symbol.name]
        btf = target.module_btf(symbol.module) if symbol.module else target.hook_btf()
        if btf and not (btf.find(symbol.name, Kind.FUNC) and self._is_hooked(names)):
            # BTF and ftrace each know a function under only one of its names.
            names += _aliases(symbol, kallsyms)
        found = next(filter(None, (btf.find(name, Kind.FUNC) for name in names)), []) if btf else []
        if len(found) != 1:
            return NoTrampoline("the kernel's BTF does not describe it")
        if not self._is_hooked(names):
            return NoTrampoline("ftrace cannot hook it")
        prototype = found[0].target
        types = [parameter.type.resolved for parameter in prototype.parameters]
        sizes = list(map(self._words, types))
        if not all(sizes) or sum(sizes) > len(target.arch.arguments):
            return NoTrampoline("its arguments are variable, or not all in integer registers")
        result = prototype.target.resolved
        if result.id and (result.kind not in _WORDS or result.size > 8):
            return NoTrampoline(f"it returns {prototype.target}")
        # ctx has a word for each register of the arguments, and then the result.
        words = [type_ for type_, size in zip(types, sizes, strict=True) for _ in range(size)]
        held = [(target.arch.result, len(words), result)]
        if not is_return:
            held = list(zip(target.arch.arguments, count(), words, strict=False))
        offsets = {target.arch.pt_regs[name]: 8 * n for name, n, t in held if _is_readable(t)}
        hook = BtfHook("fexit" if is_return else "fentry", found[0].name, symbol.module)
        narrow = {name: 8 * t.size for name, _, t in held if t.kind != Kind.PTR and t.size < 8}
        return Trampoline(hook, offsets, {} if is_return else narrow)

    def _words(self, argument: Type) -> int:
        """How many registers it takes, or 0 if a trampoline cannot pass it on."""
        if argument.kind in _WORDS and argument.size <= 8:
            return 1
        takes_structs = self.target.version() >= _STRUCTS_SINCE[self.target.arch.name]
        is_small_struct = argument.kind == Kind.STRUCT and argument.size <= 16
        return -(-argument.size // 8) if is_small_struct and takes_structs else 0

    def _is_hooked(self, names: list[str]) -> bool:
        return not self._traceable or not self._traceable.isdisjoint(names)

    @cached_property
    def _traceable(self) -> frozenset[str]:
        return frozenset(self.target.traceable_functions() or ())


def _bits_used(values: Any) -> dict[str, int]:
    """For each register in some trees of the IR, how many of its low bits matter."""
    parts = list(ir.nodes(values))
    whole = Counter(part.name for part in parts if isinstance(part, ir.Reg))
    used: dict[str, int] = {}
    for part in parts:
        if isinstance(part, ir.Extend) and isinstance(part.value, ir.Reg):
            name = part.value.name
            whole[name] -= 1
            used[name] = max(part.bits, used.get(name, 0))
    return used | dict.fromkeys(+whole, 64)


def _aliases(symbol: KernelSymbol, kallsyms: Kallsyms) -> list[str]:
    """The function's other names that no other function has."""
    names = [other.name for other in kallsyms.starting_at(symbol.address)] if symbol.address else []
    return [name for name in names if name != symbol.name and len(kallsyms.named(name)) == 1]


def _is_readable(word: Type) -> bool:
    if word.kind != Kind.PTR:
        return word.kind in (*_WORDS, Kind.STRUCT)
    pointee = word.target.resolved
    return not pointee.id or pointee.kind in (Kind.INT, *COMPOSITES)
