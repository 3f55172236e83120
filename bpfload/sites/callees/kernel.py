"""The functions of the running kernel, and the calls in their code as it is in memory."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from functools import cached_property

from bpfload.formats.dwarf import lines
from bpfload.formats.kallsyms import Kallsyms, KernelSymbol
from bpfload.formats.machine.code import MAX_FUNCTION, Effect, decode
from bpfload.lang.model import Probe, Site, Where
from bpfload.sites.callees.routine import CallEdge, Routine
from bpfload.sites.functions import without_clone_suffix
from bpfload.sites.providers import dwarf
from bpfload.sites.providers.btf import BtfCandidate
from bpfload.sites.providers.candidate import Candidate, Search
from bpfload.sites.spaces import Space
from bpfload.sites.spots import entries
from bpfload.sites.spots.entries import Spot
from bpfload.target import Target

_THROUGH_POINTER = re.compile(r"__x86_indirect_(its_)?(call_|jump_)?thunk")
_CONSTANT = re.compile(r".*, #?(-?(?:0x[0-9a-f]+|[0-9]))")


class KernelRoutines:
    def __init__(self, target: Target, kallsyms: Kallsyms) -> None:
        self.target, self.kallsyms = target, kallsyms
        self.traceable = frozenset(target.traceable_functions() or ())
        self._known: dict[int, KernelRoutine] = {}
        self._spaces: dict[str | None, Space | None] = {}

    def of_site(self, site: Site) -> KernelRoutine:
        named = self.kallsyms.named(site.symbol or site.function)
        symbol = next(
            (s for s in named if s.is_code and site.kernel_address in (0, s.address)), None
        ) or self.kallsyms.containing(site.kernel_address)
        assert symbol
        return self.at(symbol)

    def at(self, symbol: KernelSymbol) -> KernelRoutine:
        if symbol.address not in self._known:
            self._known[symbol.address] = KernelRoutine(self, symbol)
        return self._known[symbol.address]

    def space(self, module: str | None) -> Space | None:
        """None without debug info."""
        if module not in self._spaces:
            probe = Probe("", Where(), module=module)
            self._spaces[module] = dwarf.open_space(Search(probe, self.target, True, [], []))
        return self._spaces[module]


class KernelRoutine(Routine):
    def __init__(self, routines: KernelRoutines, symbol: KernelSymbol) -> None:
        super().__init__(routines.target, without_clone_suffix(symbol.name), symbol.address)
        self._routines, self._symbol, self._label = routines, symbol, symbol.name

    @cached_property
    def place(self) -> tuple[Space, Spot] | None:
        space = self._routines.space(self._symbol.module)
        for symbol in space.image.symbols.named(self._label) if space else ():
            if space and symbol.name == self._label and symbol.may_be_code:
                site = space.placed(Site(self._label, 0, symbol=self._label), symbol.address)
                if site.kernel_address in (0, self.start):
                    return space, entries.at_start(space.image, symbol.address)
        return None

    def candidate(self, is_return: bool) -> Candidate:
        if self.described:
            return super().candidate(is_return)
        is_unique = len(self._routines.kallsyms.named(self._label)) == 1
        site = Site(
            self._label.partition(".")[0], self.start, is_return=is_return, symbol=self._label
        )
        site = site._replace(module=self._symbol.module)
        return BtfCandidate(
            self.target, site if is_unique else site._replace(kernel_address=self.start)
        )

    def can_be_probed(self) -> bool:
        return not self._routines.traceable or self._label in self._routines.traceable

    def lines_setting(self, errno: int) -> list[str]:
        if not (self.place and self.described):
            return []
        table, start, rows = lines.table_of(self.described.unit), self.place[1].address, set()
        for address, _, _, _, name, operands in self._code:
            found = _CONSTANT.fullmatch(operands) if name.startswith("mov") else None
            if found and int(found[1], 0) in (-errno, (1 << 32) - errno, (1 << 64) - errno):
                row = table.at(start + address - self.start)
                rows |= {(table.file(row.file) or "", row.line)} if row and row.line else set()
        return [f"{posixpath.basename(file)}:{line}" for file, line in sorted(rows)]

    @cached_property
    def _code(self) -> list[tuple[int, int, Effect, int | None, str, str]]:
        following = self._routines.kallsyms.after(self.start)
        size = min(following.address - self.start if following else 0, MAX_FUNCTION)
        code = self.target.kernel_code(self.start, size) or b""
        return list(decode(self.target.arch.name, code, self.start))

    def _decoded_edges(self) -> Iterator[CallEdge]:
        kallsyms, last = self._routines.kallsyms, self._code[-1][1] if self._code else 0
        for _, end, effect, target, _, _ in self._code:
            if effect == "call" and target is None:
                yield CallEdge(end - self.start, None)
            elif target and not self.start <= target < last:
                symbol = kallsyms.containing(target)
                if symbol and _THROUGH_POINTER.match(symbol.name):
                    yield CallEdge(end - self.start, None)
                # With IBT, a direct call may skip the function's first instruction.
                elif symbol and symbol.is_code and target - symbol.address in (0, 4):
                    yield CallEdge(end - self.start, self._routines.at(self._best(symbol)))

    def _best(self, symbol: KernelSymbol) -> KernelSymbol:
        """Of a function's names, the one by which ftrace knows it."""
        aliases = self._routines.kallsyms.starting_at(symbol.address)
        return next((s for s in aliases if s.name in self._routines.traceable), symbol)

    def _named(self, symbol: str) -> Routine | None:
        found = [each for each in self._routines.kallsyms.named(symbol) if each.is_code]
        return self._routines.at(found[0]) if len(found) == 1 else None
