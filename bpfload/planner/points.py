"""From a hook, with its names and globs, to the exact points that it stands for."""

from __future__ import annotations

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, cast

from bpfload.errors import ResolveError, UnsupportedError, suggest
from bpfload.lang.model import Probe, Site
from bpfload.objects.hooks import (
    BtfHook,
    Hook,
    Kprobe,
    Ksyscall,
    PerfEvent,
    Point,
    RawTracepoint,
    Tracepoint,
    Uprobe,
    UprobeByName,
    Usdt,
)
from bpfload.objects.spec import ObjectSpec
from bpfload.planner.notes import Notes
from bpfload.target import Target

if TYPE_CHECKING:
    from bpfload.formats.kallsyms import Kallsyms
    from bpfload.planner.usdt.sites import UsdtSites

Located = tuple[Point, Site | None]
_NO_ENTRY = re.compile(r"^__(pfx|cfi|ftrace_invalid_address)_|\.cold")


class Locator:
    """Its imports are late, as a plain tracepoint needs none of them."""

    def __init__(self, spec: ObjectSpec, target: Target, notes: Notes, attaching: bool) -> None:
        self._attaching = attaching
        self._spec, self._target, self._notes = spec, target, notes
        self._binary = cache(self._find_binary)  # a glob's sites all ask for the same one
        self._finders: dict[type, Callable[[Any], Sequence[Point]]] = {
            Tracepoint: self._tracepoints,
            Kprobe: self._kprobes,
            BtfHook: self._by_btf,
            Ksyscall: self._syscall,
            UprobeByName: self._uprobes,
            Uprobe: lambda hook: [hook._replace(path=self._binary(hook.path))],
            Usdt: lambda hook: self._usdt.sites(hook, self._binary(hook.binary)),
        }

    def locate(self, hook: Hook) -> list[Located]:
        if isinstance(hook, Probe):
            return self._probe(hook)
        if finder := self._finders.get(type(hook)):
            return [(point, None) for point in finder(hook)]
        return [(cast("Point", hook), None)]

    @property
    def usdt(self) -> UsdtSites | None:
        """The USDT sites found so far, if there are any."""
        return self._usdt if "_usdt" in vars(self) else None

    def _probe(self, probe: Probe) -> list[Located]:
        from bpfload.sites.resolve import resolve

        resolution = resolve(probe, self._target, attaching=self._attaching)
        for warning in resolution.warnings:
            self._notes.warn(warning)
        for assumption in resolution.assumptions:
            self._notes.assume(assumption)
        return [(point_of(site), site) for site in resolution.sites]

    def _tracepoints(self, hook: Tracepoint) -> list[Point]:
        found = self._target.tracepoints(*hook)
        if found is None:
            self._notes.assume(f"tracepoint {hook} exists: tracefs cannot be read")
            return [hook]
        if not found:
            from bpfload.sites.providers.tracepoint import no_such_tracepoint

            raise no_such_tracepoint(self._target, *hook)
        return [Tracepoint(*pair) for pair in found]

    def _by_btf(self, hook: BtfHook) -> list[Point]:
        if not hook.kind.endswith(".multi"):
            return [hook]
        from bpfload.planner.newer_hooks import matching_functions

        return matching_functions(hook, self._target)

    def _kprobes(self, hook: Kprobe) -> list[Point]:
        if hook.address:
            return [hook]
        kallsyms = self._target.kallsyms()
        if kallsyms is None:
            self._notes.assume(f"the kernel has {hook.symbol}: its symbols cannot be read")
            return [hook]
        if any(character in hook.symbol for character in "*?["):
            known = self._target.traceable_functions() or self._function_names()
            # These name padding or a function's cold half, not its entry.
            uses = Counter(n for n in fnmatch.filter(known, hook.symbol) if not _NO_ENTRY.search(n))
            points: list[Point] = []
            for name, count in sorted(uses.items()):
                match = hook._replace(symbol=name)
                points += [match] if count == 1 else self._namesakes(match, kallsyms)
            if points:
                return points
        return self._namesakes(hook, kallsyms)

    def _namesakes(self, hook: Kprobe, kallsyms: Kallsyms) -> list[Point]:
        """By a name that is not unique, the kernel takes none of the functions, or the first."""
        module, _, name = hook.symbol.rpartition(":")
        found = [s for s in kallsyms.named(name) if s.is_code and module in ("", s.module)]
        if not found:
            raise self._no_function(name)
        if len(found) == 1:
            return [hook]
        if not found[0].address:
            self._notes.warn(
                f"{len(found)} functions are named {name}, and at most one can be probed, as"
                " /proc/kallsyms hides their addresses; try root, and kernel.kptr_restrict < 2"
            )
            return [hook]
        return [hook._replace(address=symbol.address + hook.offset) for symbol in found]

    def _function_names(self) -> list[str]:
        kallsyms = self._target.kallsyms()
        return [symbol.name for symbol in kallsyms.symbols if symbol.is_code] if kallsyms else []

    def _no_function(self, name: str) -> ResolveError:
        what, halves = f"the kernel has no function {name}", len(name) // 2
        similar = [n for n in self._function_names() if name[:halves] in n or name[halves:] in n]
        cause = "it is misspelt, inlined, or in a module that is not loaded"
        if clones := [other for other in similar if other.startswith(name + ".")]:
            cause = f"the compiler turned it into {clones[0]}, which may take other arguments"
            return ResolveError(what, cause, f'SEC("NAME={name} ARG..."), which reads debug info')
        return ResolveError(what, cause, suggest(name, similar, "a name from /proc/kallsyms"))

    def _syscall(self, hook: Ksyscall) -> list[Point]:
        wrapped = self._target.has("syscall_wrapper") is not False
        prefix = self._target.arch.syscall_prefix if wrapped else "__se_sys_"
        return self._kprobes(Kprobe(prefix + hook.name, is_return=hook.is_return))

    def _uprobes(self, hook: UprobeByName) -> list[Point]:
        from bpfload.sites.functions import function_offsets

        path = self._binary(hook.binary)
        found = function_offsets(path, hook.symbol)
        offsets = dict.fromkeys(offset for _, offset in found)
        return [Uprobe(path, at + hook.offset, hook.is_return, force=hook.force) for at in offsets]

    def _find_binary(self, name: str) -> str:
        from bpfload.sites.binaries import find_binary

        return find_binary(name, self._target)

    @cached_property
    def _usdt(self) -> UsdtSites:
        from bpfload.planner.usdt.sites import UsdtSites

        if self._target.has("bpf_cookie") is False:
            raise UnsupportedError("USDT needs BPF cookies", remedy="Linux 5.15 or later")
        return UsdtSites(self._spec, self._target, self._notes)


def in_user_code(located: Sequence[Located]) -> bool:
    return bool(located) and isinstance(located[0][0], Uprobe)


def point_of(site: Site) -> Point:
    if site.event and site.event.kind == "tracepoint":
        return Tracepoint(site.event.group, site.event.name)
    if site.event and site.event.kind == "raw_tp":
        return RawTracepoint(site.event.name)
    if site.event and site.event.kind == "timer":
        return PerfEvent("cpu-clock", period=site.event.period_ns)
    if site.binary:
        place = site.binary, site.file_offset, site.is_return, site.semaphore
        return Uprobe(*place, function=site.function, force=site.force, loop_head=site.loop_head)
    symbol = site.symbol or site.function
    return Kprobe(symbol, site.symbol_offset, site.is_return, site.kernel_address)
